"""What a base's config says about whether its caches can be joined, and within how many positions."""

import inspect
from typing import Any

from transformers import MODEL_FOR_CAUSAL_LM_MAPPING
from transformers.cache_utils import get_layer_types_and_kwargs

from raykiln.errors import InputError
from raykiln.kinds.llm.base import context_of

FULL, SLIDING = "full_attention", "sliding_attention"


def cannot_join(config: Any, cause: str) -> InputError:
    advice = "Use a base with rotary or learned positions, such as Llama, Qwen, Mistral, Gemma, Phi or GPT-2."
    return InputError.at("base", f"is a {config.model_type} model, which {cause}. {advice}")


def require_joinable(config: Any) -> None:
    if others := set(get_layer_types_and_kwargs(config)[0]) - {FULL, SLIDING, "dummy"}:
        raise cannot_join(config, f"has {min(others)} layers, whose states cannot be joined as keys and values can")
    if len(set(sliding_windows(config)) - {None}) > 1:
        raise cannot_join(config, "has sliding windows of several lengths, and takes just one mask for them")
    known = MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    takes_positions = known is None or "position_ids" in inspect.signature(known.forward).parameters
    # ALiBi's biases and GPT-Neo's local attention count the cache's entries, whatever their positions.
    if not takes_positions or getattr(config, "alibi", False) or "local" in getattr(config, "attention_layers", ()):
        raise cannot_join(config, "cannot be told its tokens' positions, so chunks cannot share them")


def sliding_windows(config: Any) -> list[int | None]:
    """For each layer, how far back it looks, if that is limited."""
    return [each.get("sliding_window") for each in get_layer_types_and_kwargs(config)[1]]


def usable_positions(config: Any) -> int:
    """LongRoPE changes its frequencies once a text passes the original length, and earlier keys then no longer fit."""
    rope = getattr(config, "rope_parameters", None) or {}
    context, is_long = context_of(config), rope.get("rope_type") == "longrope"
    return min(context, rope.get("original_max_position_embeddings", context)) if is_long else context

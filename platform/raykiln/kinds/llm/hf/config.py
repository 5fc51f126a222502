"""A shape as Hugging Face's `config.json`, and back."""

import math
from collections.abc import Mapping
from typing import Any

from raykiln.errors import InputError
from raykiln.kinds.llm.hf.conventions import CONFIG_FILE
from raykiln.kinds.llm.hf.screening import read_config
from raykiln.kinds.llm.model.shape import LARGEST, Shape
from raykiln.storage.store import Store

_KEYS = {
    "llama": {
        "vocab": "vocab_size",
        "layers": "num_hidden_layers",
        "heads": "num_attention_heads",
        "kv_heads": "num_key_value_heads",
        "width": "hidden_size",
        "ffn": "intermediate_size",
        "context": "max_position_embeddings",
        "tie_embeddings": "tie_word_embeddings",
        "norm_eps": "rms_norm_eps",
        "rope_base": "rope_theta",
    },
    "gpt2": {
        "vocab": "vocab_size",
        "layers": "n_layer",
        "heads": "n_head",
        "width": "n_embd",
        "ffn": "n_inner",
        "context": "n_positions",
        "tie_embeddings": "tie_word_embeddings",
        "norm_eps": "layer_norm_epsilon",
    },
}
_FIXED: dict[str, dict[str, tuple[Any, ...]]] = {
    "llama": {"hidden_act": ("silu",), "attention_bias": (False,), "mlp_bias": (False,)},
    "gpt2": {
        "activation_function": ("gelu_new", "gelu_pytorch_tanh"),
        "scale_attn_weights": (True,),
        "scale_attn_by_inverse_layer_idx": (False,),
        "add_cross_attention": (False,),
    },
}
_UNSET = ("per_layer_config", "pruned_heads", "attention_chunk_size", "num_kv_shared_layers")
"""Keys that change what `transformers` computes for any family."""
_ROPE_RULES = {
    "linear": ("factor",),
    "dynamic": ("factor",),
    "llama3": ("factor", "original_max_position_embeddings", "low_freq_factor", "high_freq_factor"),
    "yarn": ("factor", "original_max_position_embeddings"),
}
"""The numbers that each needs."""
_YARN_OPTIONS = ("attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim")


def config_of(shape: Shape) -> dict[str, Any]:
    family = shape.family
    config: dict[str, Any] = {
        "architectures": ["LlamaForCausalLM" if family == "llama" else "GPT2LMHeadModel"],
        "model_type": family,
    }
    config |= {theirs: getattr(shape, ours) for ours, theirs in _KEYS[family].items()}
    config |= {key: values[0] for key, values in _FIXED[family].items()}
    dropouts = dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop") if family == "gpt2" else (), 0.0)
    # Versions 4 and 5 of `transformers` both read this spelling.
    scaling = {"rope_scaling": shape.rope_scaling} if shape.rope_scaling else {}
    return {**config, **dropouts, **scaling, "dtype": "float32"}


class _NotOurs(Exception):
    """The config may be right, and our own model would compute something else."""


def own_shape(folder: Store) -> Shape | None:
    """None unless our own GPT-2 or LLaMA computes exactly what `transformers` would."""
    config = read_config(folder)
    try:
        return _shape_of(config)
    except _NotOurs:
        return None
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        found = error if type(error) is ValueError else "is damaged or incomplete"
        raise InputError(f"{folder / CONFIG_FILE} {found}. Correct it, or fetch it again.") from None


def _shape_of(config: Mapping[str, Any]) -> Shape:
    if (family := config["model_type"]) not in _KEYS or not _is_plain(config, family):
        raise _NotOurs
    rope = (config.get("rope_scaling") or config.get("rope_parameters") or {}) if family == "llama" else {}
    given: dict[str, Any] = {ours: {**config, **rope}.get(theirs) for ours, theirs in _KEYS[family].items()}
    # GPT-2's sizes may also go by LLaMA's names, which then win.
    given |= {key: config.get(_KEYS["llama"][key], given[key]) for key in ("layers", "heads", "width", "context")}
    usual = (
        {"tie_embeddings": True, "bias": True, "ffn": 4 * given["width"]} if family == "gpt2" else {"norm_eps": 1e-6}
    )
    found = {"kv_heads": given["heads"], **usual} | {key: value for key, value in given.items() if value is not None}
    for key, value in found.items():
        wanted = {"tie_embeddings": (bool,), "bias": (bool,), "norm_eps": (float, int), "rope_base": (float, int)}
        if type(value) not in wanted.get(key, (int,)) or (type(value) is not bool and not 0 < value < math.inf):
            raise ValueError(f"sets {_KEYS[family].get(key, key)} to {value!r}")
        if value > LARGEST.get(key, math.inf):
            raise ValueError(f"sets {_KEYS[family].get(key, key)} to {value:,}, above the limit of {LARGEST[key]:,}")
    shape = Shape(family, **found, rope_scaling=_rope_scaling(config, rope))
    if (config.get("sliding_window") or math.inf) < shape.context or config.get("head_dim") not in (
        None,
        shape.head_width,
    ):
        raise _NotOurs
    if family == "llama" and shape.head_width % 2:
        raise ValueError(f"has heads of width {shape.head_width}, and RoPE needs an even one")
    if shape.width % shape.heads or shape.heads % shape.kv_heads:
        raise ValueError("has a number of heads that does not divide its width")
    return shape


def _is_plain(config: Mapping[str, Any], family: str) -> bool:
    allowed = _FIXED[family] | {"is_causal": (True, None), "partial_rotary_factor": (1, None)}
    changed = [key for key, values in allowed.items() if config.get(key, values[0]) not in values]
    changed += [key for key in _UNSET if config.get(key)]
    own_class = "AutoModelForCausalLM" in (config.get("auto_map") or ())
    return not (changed or own_class or set(config.get("layer_types") or ()) - {"full_attention"})


def _rope_scaling(config: Mapping[str, Any], rope: Mapping[str, Any]) -> dict[str, Any] | None:
    rope = {key: value for key, value in rope.items() if value is not None}
    for key, value in rope.items():
        if isinstance(value, dict) or (key == "partial_rotary_factor" and value != 1):
            raise _NotOurs
    if (name := rope.get("rope_type", rope.get("type", "default"))) == "default":
        return None
    if name not in _ROPE_RULES:
        raise _NotOurs
    context, original = config["max_position_embeddings"], "original_max_position_embeddings"
    rope[original] = config.get(original) or rope.get(original, context)
    if name == "yarn":
        rope.setdefault("factor", context / (rope[original] or 1))
    options = [key for key in _YARN_OPTIONS if name == "yarn" and rope.get(key)]
    rule = {key: rope.get(key) for key in (*_ROPE_RULES[name], *options)}
    for key, value in rule.items():
        if not (isinstance(value, int | float) and 0 < value < math.inf):
            raise ValueError(f"scales RoPE by the rule {name!r}, whose {key} is {value!r} and not a positive number")
    if name == "llama3" and rope["high_freq_factor"] <= rope["low_freq_factor"]:
        raise ValueError("scales RoPE with a high_freq_factor that is not above its low_freq_factor")
    return {"rope_type": name, **rule, **({"truncate": rope["truncate"]} if "truncate" in rope else {})}

"""What a compressed cache costs and saves. One forward pass would see only exact values, so text is scored in steps."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache

from raykiln.kinds.llm.kv_compress.cache import CompressedCache, Scheme
from raykiln.kinds.llm.kv_compress.codec import Predictor, Stage
from raykiln.kinds.llm.kv_compress.layout import Layout, unsuited
from raykiln.kinds.llm.kv_compress.quantizer import Lossless

EXACT = "exact"
_LARGEST_LOSS = 80
"""In nats. Some models rule tokens out with logits of minus infinity."""
_CPU_ROWS = 2
_TRIAL_TOKENS, _TRIAL_STEP = 16, 4
_LARGEST_TRIAL_KL = {torch.float32: 1e-5, torch.bfloat16: 1e-2}

Scores = dict[str, np.ndarray]
"""By cache: each scored token's KL divergence from the exact cache, and its loss, as [2, tokens]."""


@torch.no_grad()
def score_window(network: Any, schemes: Mapping[str, Scheme], ids: Tensor) -> Scores:
    """Those tokens are scored that follow the first compression.

    A step of `recent_tokens` compresses at the same places as steps of one token do, and so it gives their numbers.
    """
    caches = {EXACT: DynamicCache(config=network.config)}
    caches |= {name: CompressedCache(network.config, scheme) for name, scheme in schemes.items()}
    [step] = {each.recent_tokens for each in schemes.values()}
    scores: dict[str, list[Tensor]] = {name: [] for name in caches}
    for cache in caches.values():
        network(input_ids=ids[None, :step], cache=cache, use_cache=True, logits_to_keep=1)
    for inputs, targets in zip(ids[step:-1].split(step), ids[step + 1 :].split(step), strict=True):
        for name, cache in caches.items():
            logits = network(input_ids=inputs[None], cache=cache, use_cache=True).logits[0]
            if name == EXACT:
                exact = logits
            # A few rows at a time stay in a CPU's own memory, which is several times as fast.
            parts = (each.split(_CPU_ROWS if logits.is_cpu else step) for each in (logits, exact, targets))
            scores[name] += map(_divergence_and_loss, *parts)
    return {name: torch.cat(parts, dim=1).cpu().numpy() for name, parts in scores.items()}


def _divergence_and_loss(logits: Tensor, exact_logits: Tensor, targets: Tensor) -> Tensor:
    own, exact = (each.float().log_softmax(dim=1).clamp_min_(-_LARGEST_LOSS) for each in (logits, exact_logits))
    return torch.stack([torch.linalg.vecdot(exact.exp(), exact - own), -own.gather(1, targets[:, None])[:, 0]])


def summary(windows: Sequence[Scores], name: str) -> dict[str, float]:
    kl, loss = np.concatenate([each[name] for each in windows], axis=1).mean(axis=1, dtype=np.float64).tolist()
    return {"kl": kl, "perplexity": math.exp(loss)}


def require_faithful(network: Any, layout: Layout, ids: Tensor) -> None:
    """With nothing quantised, the cache must leave the model's answers alone, whatever that does with a cache."""
    stages = [Stage(Predictor.constant(torch.zeros(width)), Lossless()) for width in layout.widths]
    scheme = Scheme(layout, stages, first_tokens=1, recent_tokens=_TRIAL_STEP)
    kl = summary([score_window(network, {"lossless": scheme}, ids[:_TRIAL_TOKENS])], "lossless")["kl"]
    if not kl < _LARGEST_TRIAL_KL[network.dtype]:
        raise unsuited(network.config, f"even with nothing quantised, its answers move by a KL of {kl:.2g}")


@torch.no_grad()
def held_bytes(network: Any, scheme: Scheme, tokens: int, dtype: torch.dtype) -> tuple[int, int]:
    """The bytes of a compressed cache of this length when it holds the most exact tokens, and of a 16-bit cache.

    Their sizes do not depend on the values, so both are filled with one token's keys and values, over and over. A
    recurrent layer's state is left out of both.
    """
    one, plain = DynamicCache(config=network.config), DynamicCache(config=network.config)
    network(input_ids=torch.zeros(1, 1, dtype=torch.int64, device=network.device), cache=one, use_cache=True)
    layers = {index: each for index, each in enumerate(one.layers) if getattr(each, "keys", None) is not None}
    compressed, recent = (
        CompressedCache(network.config, scheme),
        max(0, min(scheme.recent_tokens - 1, tokens - scheme.recent_tokens)),
    )
    for count, (index, layer) in itertools.product(filter(None, (tokens - recent, recent)), layers.items()):
        keys, values = (each.repeat(1, 1, count, 1) for each in (layer.keys, layer.values))
        compressed.update(keys.to(dtype), values.to(dtype), index)
        plain.update(keys.bfloat16(), values.bfloat16(), index)
    filled = [plain.layers[index] for index in layers]
    return compressed.nbytes(), sum(each.keys.nbytes + each.values.nbytes for each in filled)

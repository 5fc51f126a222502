"""The sharpness of each block type (Wang et al., ICML 2025): the mean of its part of the Fisher matrix's diagonal."""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

import numpy as np
import torch
from torch.nn import functional

from raykiln.kinds.llm.data.windows import spread_windows
from raykiln.kinds.llm.model.shape import PROBE_TOKENS
from raykiln.kinds.llm.optim.blockwise import block_type

BLOCKS = ("emb", "qk", "ffn", "vo", "norm")
PROBES = 8


Reading = dict[str, tuple[float, float]]
"""For each block, the mean of the diagonal and the mean of its logarithm."""


def probe_batches(tokens: np.ndarray, context: int, probes: int = PROBES) -> list[torch.Tensor]:
    """Batches of about 1,024 tokens, spread evenly over the text. A short text is used again, with other labels."""
    context, rows = min(context, len(tokens) - 1), max(1, PROBE_TOKENS // context)
    starts = spread_windows(len(tokens) - len(tokens) % context + 1, context, probes * rows * context)
    windows = np.stack([tokens[start : start + context] for start in np.resize(starts, probes * rows)])
    return [torch.from_numpy(windows[index::probes].astype(np.int64)) for index in range(probes)]


def probe(model: torch.nn.Module, tokens: torch.Tensor, blocks: Collection[str], seed: int) -> Reading:
    """One estimate, B g^2: g is the gradient against labels drawn from the model, and B the number of tokens."""
    # The draws come from a generator of their own, on the CPU, so they disturb nothing and are alike on every device.
    draws = torch.rand(tokens.numel(), 1, generator=torch.Generator().manual_seed(seed))
    with torch.enable_grad():
        logits = model(tokens).flatten(0, 1)
        totals = logits.detach().softmax(dim=1).cumsum_(dim=1)
        labels = torch.searchsorted(totals, draws.to(totals) * totals[:, -1:]).squeeze(1)
        loss = functional.cross_entropy(logits, labels)
        gradients = torch.autograd.grad(loss, list(model.parameters()), allow_unused=True)
    sums: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(4))
    for (name, _), gradient in zip(model.named_parameters(), gradients, strict=True):
        if gradient is None:  # Such as an image encoder's.
            continue
        diagonal = tokens.numel() * gradient.double().square()
        logs = diagonal[diagonal > 0].log()
        sums[block_type(name, blocks, model)] += [diagonal.sum().item(), diagonal.numel(), logs.sum().item(), len(logs)]
    return {block: (each[0] / each[1], each[2] / each[3] if each[3] else -math.inf) for block, each in sums.items()}


def average(readings: Sequence[Reading]) -> tuple[dict[str, float], dict[str, float]]:
    """Each block's sharpness, and the geometric mean, which a few large entries do not sway."""
    means = {block: np.mean([each[block] for each in readings], axis=0) for block in readings[0]}
    geometric = {block: math.exp(each[1]) for block, each in means.items()}
    return {block: float(each[0]) for block, each in means.items()}, geometric


def ratios_from(sharpness: Mapping[str, float], largest: float) -> dict[str, float]:
    """Each block's rate goes with 1 / sqrt(sharpness), from 1 for the sharpest.

    They are rounded, so that the rounding errors of another worker count seldom change them.
    """
    sharpest = max(sharpness.values())
    return {
        block: round(min(largest, math.sqrt(sharpest / each)), 1) if each else 1.0 for block, each in sharpness.items()
    }

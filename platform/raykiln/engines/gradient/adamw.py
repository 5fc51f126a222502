"""The optimiser that `AdamSettings` describes."""

from collections.abc import Iterable

import torch

from raykiln.engines.gradient.settings import AdamSettings


def adamw(settings: AdamSettings, parameters: Iterable[torch.Tensor]) -> torch.optim.Optimizer:
    """With one group, whose name is `all`."""
    groups = [{"name": "all", "params": list(parameters)}]
    return torch.optim.AdamW(groups, settings.lr, settings.betas, settings.eps, settings.weight_decay, fused=True)

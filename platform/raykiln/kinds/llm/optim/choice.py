"""The optimiser that a job names."""

import torch

from raykiln.kinds.llm.optim.adam_mini import AdamMini
from raykiln.kinds.llm.optim.blockwise import blockwise_adamw
from raykiln.kinds.llm.optim.muon import Muon
from raykiln.kinds.llm.optim.settings import OptimizerSettings


def build_optimizer(model: torch.nn.Module, settings: OptimizerSettings) -> torch.optim.Optimizer:
    if settings.name == "adamw":
        return blockwise_adamw(model, settings)
    return (Muon if settings.name == "muon" else AdamMini)(model, settings)

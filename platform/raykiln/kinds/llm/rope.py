"""RoPE's angles, with the rules by which Hugging Face models stretch them over a longer context."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from raykiln.kinds.llm.shape import Shape


def rotation_table(shape: Shape, tokens: int) -> Tensor:
    """The cosines and the sines, [2, tokens, head_width / 2]."""
    frequencies = shape.rope_base ** -(torch.arange(0, shape.head_width, 2, dtype=torch.float64) / shape.head_width)
    rule, gain = shape.rope_scaling or {}, 1.0
    slowed = frequencies / rule.get("factor", 1)
    match rule.get("rope_type"):  # `dynamic` changes nothing within the model's context.
        case "linear":
            frequencies = slowed
        case "llama3":
            turns = rule["original_max_position_embeddings"] * frequencies / math.tau
            kept = (turns - rule["low_freq_factor"]) / (rule["high_freq_factor"] - rule["low_freq_factor"])
            frequencies = slowed.lerp(frequencies, kept.clamp(0, 1))
        case "yarn":
            frequencies, gain = frequencies.lerp(slowed, _yarn_ramp(shape, rule)), _yarn_gain(rule)
    angles = torch.outer(torch.arange(tokens, dtype=torch.float64), frequencies)
    return (gain * torch.stack([angles.cos(), angles.sin()])).float()


def _yarn_ramp(shape: Shape, rule: Mapping[str, Any]) -> Tensor:
    """How far each pair of channels is slowed, from 0 to 1 (Peng et al., 2023)."""

    def pair_that_turns(times: float) -> float:
        wavelength = rule["original_max_position_embeddings"] / times
        return shape.head_width * math.log(wavelength / math.tau, shape.rope_base) / 2

    low, high = pair_that_turns(rule.get("beta_fast", 32)), pair_that_turns(rule.get("beta_slow", 1))
    if rule.get("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, shape.head_width - 1)
    return ((torch.arange(shape.head_width // 2, dtype=torch.float64) - low) / (high - low or 0.001)).clamp(0, 1)


def _yarn_gain(rule: Mapping[str, Any]) -> float:
    growth = 0.1 * math.log(max(1, rule["factor"]))
    above, below = (rule["mscale"], rule["mscale_all_dim"]) if {"mscale", "mscale_all_dim"} <= set(rule) else (1, 0)
    return float(rule.get("attention_factor", (1 + above * growth) / (1 + below * growth)))

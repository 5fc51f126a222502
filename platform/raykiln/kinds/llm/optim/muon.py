"""Muon (Jordan et al., 2024) for the hidden matrices, and AdamW for all else.

Updates are scaled to AdamW's usual size, as in Liu et al. (2025, arXiv 2502.16982), so one rate serves both.
"""

import math
from typing import Any

import torch
from torch.optim.adamw import adamw

from raykiln.engines.gradient.sharded import Part, Shard, ShardedOptimizer, moment
from raykiln.kinds.llm.data.corpus import in_batches
from raykiln.kinds.llm.optim.blockwise import block_groups
from raykiln.kinds.llm.optim.settings import OptimizerSettings

_HIDDEN = ("qk", "ffn", "vo")
_ROUNDS, _COEFFICIENTS = 5, (3.4445, -4.7750, 2.0315)
_EXCHANGED_ELEMENTS = 1 << 26


def orthogonalise(matrix: torch.Tensor, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """Newton-Schulz rounds, which push every singular value to about 1."""
    tall, (a, b, c) = matrix.shape[0] > matrix.shape[1], _COEFFICIENTS
    wide = matrix.T if tall else matrix
    wide = (wide / wide.norm().clamp(min=1e-7)).to(dtype)
    for _ in range(_ROUNDS):
        gram = wide @ wide.T
        wide = torch.addmm(wide, torch.addmm(gram, gram, gram, beta=b, alpha=c), wide, beta=a)
    return wide.T if tall else wide


class Muon(ShardedOptimizer):
    """Named groups by block type, whose `lr` the caller sets. A hidden block's biases are a group apart."""

    def __init__(self, model: torch.nn.Module, settings: OptimizerSettings) -> None:
        groups = []
        for group in block_groups(model, settings.ratios()):
            for muon in (True, False):
                tensors = [each for each in group["params"] if (group["name"] in _HIDDEN and each.ndim == 2) == muon]
                groups += [{"name": group["name"], "params": tensors, "orthogonal": muon}] if tensors else []
        super().__init__(model, groups, settings.group_defaults() | {"momentum": settings.momentum})

    def update(self, group: dict[str, Any], part: Part, state: dict[str, Any]) -> None:
        gradient = part.flat.grad
        assert gradient is not None
        if not group["orthogonal"]:
            _adamw_step(group, part.flat, gradient, state)
            return
        average = moment(state, "exp_avg", part.flat).lerp_(gradient, 1 - group["momentum"])
        shards = {shard.name: shard for shard in part.shards}

        def nesterov(shard: Shard) -> torch.Tensor:
            return shard.of(gradient).lerp(shard.of(average), group["momentum"])

        def apply(shard: Shard, direction: torch.Tensor) -> None:
            size = 0.2 * math.sqrt(max(self.shapes[shard.name]))
            weights = shard.of(part.flat).mul_(1 - group["lr"] * group["weight_decay"])
            weights.add_(direction, alpha=-group["lr"] * size)

        for shard in (each for each in part.shards if each.name not in self.cut):
            apply(shard, self._direction(shard.name, nesterov(shard)))

        # A matrix that ZeRO has cut is put together, orthogonalised by one worker, and handed back.
        cut = [name for name in part.names if name in self.cut]
        for names in in_batches(cut, lambda name: self.shapes[name].numel(), _EXCHANGED_ELEMENTS):
            assert self.world is not None
            sizes = [self.shapes[name].numel() for name in names]
            joined = gradient.new_zeros(sum(sizes))
            matrices = dict(zip(names, joined.split(sizes), strict=True))
            own = [
                (shards[name], matrices[name].narrow(0, shards[name].start, shards[name].length))
                for name in names
                if name in shards
            ]
            for shard, place in own:
                place.copy_(nesterov(shard))
            self.world.add_up(joined)
            for index, (name, matrix) in enumerate(matrices.items()):
                matrix[:] = self._direction(name, matrix) if index % self.world.size == self.world.rank else 0
            self.world.add_up(joined)
            for shard, place in own:
                apply(shard, place)

    def _direction(self, name: str, flat: torch.Tensor) -> torch.Tensor:
        # An offloaded optimiser still has the device for its products.
        matrix = flat.view(self.shapes[name]).to(self.device or flat.device)
        return orthogonalise(matrix, torch.bfloat16 if self.bf16 else torch.float32).flatten().to(flat)


def _adamw_step(group: dict[str, Any], flat: torch.Tensor, gradient: torch.Tensor, state: dict[str, Any]) -> None:
    first, second = ([moment(state, field, flat)] for field in ("exp_avg", "exp_avg_sq"))
    step = state.setdefault("step", flat.new_zeros(()))
    settings = {key: group[key] for key in ("lr", "eps", "weight_decay")}
    settings["beta1"], settings["beta2"] = group["betas"]
    adamw([flat], [gradient], first, second, [], [step], fused=True, amsgrad=False, maximize=False, **settings)

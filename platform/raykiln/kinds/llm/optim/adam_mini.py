"""Adam-mini (Zhang et al., 2024, arXiv 2406.16793): Adam with one second moment for each block of elements."""

import math
from collections.abc import Iterator
from typing import Any

import torch

from raykiln.engines.gradient.sharded import Part, Shard, ShardedOptimizer, moment
from raykiln.kinds.llm.optim.blockwise import block_groups, block_type
from raykiln.kinds.llm.optim.settings import OptimizerSettings


def block_length(name: str, shape: torch.Size, block: str, head_width: int) -> int:
    """How many neighbouring elements share a second moment."""
    if name.endswith("bias"):
        return 1
    if len(shape) < 2:
        return shape.numel()
    return shape[-1] * (head_width if block == "qk" and shape[-2] % head_width == 0 else 1)


class AdamMini(ShardedOptimizer):
    """One named group per block type, whose `lr` the caller sets. Norms and biases do not decay."""

    def __init__(self, model: Any, settings: OptimizerSettings) -> None:
        super().__init__(model, block_groups(model, settings.ratios()), settings.group_defaults())
        self._lengths = {
            name: block_length(name, tensor.shape, block_type(name, model=model), model.shape.head_width)
            for name, tensor in model.named_parameters()
            if tensor.requires_grad
        }
        self.whole_state = {
            name: torch.zeros(self.shapes[name].numel() // each) for name, each in self._lengths.items()
        }

    def update(self, group: dict[str, Any], part: Part, state: dict[str, Any]) -> None:
        (beta1, beta2), rate, gradient = group["betas"], group["lr"], part.flat.grad
        assert gradient is not None
        step = state["step"] = int(state.get("step", 0)) + 1
        first = moment(state, "exp_avg", part.flat).lerp_(gradient, 1 - beta1)

        counts = [len(self.whole_state[name]) for name in part.names]
        all_squares = gradient.new_zeros(sum(counts))
        squares = dict(zip(part.names, all_squares.split(counts), strict=True))
        for shard in part.shards:
            for elements, blocks, width in self._rows(shard):
                rows = shard.of(gradient)[elements].view(-1, width)
                squares[shard.name][blocks] = torch.linalg.vector_norm(rows, dim=1).square()
        if self.world:
            # ZeRO cuts shards inside rows and heads, so a block's mean needs every worker's part.
            self.world.add_up(all_squares)
        scales = {}
        for name in part.names:
            second = self.whole_state[name] = self.whole_state[name].to(gradient.device)
            second.lerp_(squares[name] / self._lengths[name], 1 - beta2)
            scales[name] = second.sqrt() / math.sqrt(1 - beta2**step) + group["eps"]

        for shard in part.shards:
            weights = shard.of(part.flat)
            if len(self.shapes[shard.name]) > 1:
                weights.mul_(1 - rate * group["weight_decay"])
            for elements, blocks, width in self._rows(shard):
                rows, scale = shard.of(first)[elements].view(-1, width), scales[shard.name][blocks, None]
                weights[elements].view(-1, width).addcdiv_(rows, scale, value=-rate / (1 - beta1**step))

    def _rows(self, shard: Shard) -> Iterator[tuple[slice, slice, int]]:
        """A shard as the end of one block, whole blocks, and the start of another: elements, blocks and width."""
        length = self._lengths[shard.name]
        head = min(-shard.start % length, shard.length)
        body = head + (shard.length - head) // length * length
        for low, high in ((0, head), (head, body), (body, shard.length)):
            if low < high:
                width, block = min(length, high - low), (shard.start + low) // length
                yield slice(low, high), slice(block, block + (high - low) // width), width

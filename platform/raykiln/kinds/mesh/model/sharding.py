"""The one collective that a mesh spread over several workers needs."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

ShardGroup = dist.ProcessGroup | None
"""The workers that share a mesh. None if one worker has it all."""


def sum_over_shards(values: Tensor, group: ShardGroup) -> Tensor:
    """Its backward pass sums too. So if every shard backpropagates the whole loss, the *mean* of their
    parameter gradients is the true one, which is what data parallelism computes anyway."""
    if group is None:
        return values
    total: Tensor = _Sum.apply(values, group)
    return total


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, values: Tensor, group: dist.ProcessGroup) -> Tensor:
        context.group = group
        total = values.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return sum_over_shards(gradient, context.group), None

"""Exact forward and backward passes over a list of tiles, on each shard of a mesh.

The first tiles keep their intermediate values for the backward pass. The others keep only each block's input and
temperatures, and are computed again. Either way the numbers are the same, and autograd sees one node for each block.
So every parameter gets its gradient once, and in the same order on all workers, as DeepSpeed requires.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

from raykiln.kinds.mesh.model import steps
from raykiln.kinds.mesh.model.layers import Weights
from raykiln.kinds.mesh.model.steps import Assignment, Call, Mlp, Tile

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


Run = Callable[[Callable[..., Any], int], Callable[..., Any]]
"""Given a step and its tile's length, the form of the step to call: as it is, or compiled."""


def without_autocast(like: Tensor) -> torch.autocast:
    """The steps take their types from the weights."""
    return torch.autocast(like.device.type, enabled=False)


class _Sums:
    """Gradients by name, added up over tiles."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self.totals: Weights = {}

    def add(self, gradients: Weights) -> None:
        for name, gradient in gradients.items():
            if name in self.totals:
                self.totals[name] += gradient
            else:
                self.totals[name] = gradient.to(self._dtype, copy=True)

    def of(self, weights: Weights) -> list[Tensor | None]:
        return [
            self.totals[name].sum_to_size(each.shape) if each.requires_grad else None for name, each in weights.items()
        ]


def _detached(call: Call) -> Call:
    return call._replace(weights={name: weight.detach() for name, weight in call.weights.items()})


@dataclass(frozen=True)
class TiledBlock:
    """One call of a block on a batch."""

    call: Call
    tiles: Sequence[Tile]
    kept: int
    """How many tiles keep their intermediate values."""
    group: ShardGroup
    run: Run

    def runner(self, tile: Tile) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
        return lambda step: self.run(step, tile.point_words.shape[1])

    def __call__(self, hidden: Sequence[Tensor]) -> Sequence[Tensor]:
        with without_autocast(hidden[0]):
            outputs: Sequence[Tensor] = _TiledBlock.apply(self, *hidden, *self.call.weights.values())
        return outputs


def _take(saved: Iterator[Any], count: int) -> list[Any]:
    return list(itertools.islice(saved, count))


class _TiledBlock(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, block: TiledBlock, *tensors: Tensor) -> tuple[Tensor, ...]:
        call = _detached(block.call)
        hidden = [each.detach() for each in tensors[: len(block.tiles)]]
        total = torch.zeros((), dtype=torch.float64, device=hidden[0].device)  # A million points are hundreds of tiles.
        held: list[Assignment | Tensor] = []
        for index, (tile, inputs) in enumerate(zip(block.tiles, hidden, strict=True)):
            run = block.runner(tile)
            assigned = run(steps.assign)(call, tile, inputs)
            total = total + run(steps.pool)(assigned).double()
            held.append(assigned if index < block.kept else assigned.temperature)
        sums = sum_over_shards(total.to(hidden[0].dtype), block.group)
        states = steps.attend(sums, call.weights["query_key_value"])

        outputs: list[Tensor] = []
        saved: list[Tensor | None] = []
        for tile, inputs, own in zip(block.tiles, hidden, held, strict=True):
            run = block.runner(tile)
            slice_weights = (
                own.slice_weights if isinstance(own, Assignment) else run(steps.reassign)(call, tile, inputs, own)
            )
            output, mlp = run(steps.finish)(call, tile, inputs, slice_weights, states)
            outputs.append(output)
            saved += [*own, *mlp] if isinstance(own, Assignment) else [inputs, own]
        context.block, context.call = block, call
        context.save_for_backward(sums, *saved)
        return tuple(outputs)

    @staticmethod
    @once_differentiable
    def backward(context: Any, *d_outputs: Tensor) -> tuple[Tensor | None, ...]:
        block: TiledBlock = context.block
        call, saved = context.call, iter(context.saved_tensors)
        sums, query_key_value = (
            each.detach().requires_grad_() for each in (next(saved), call.weights["query_key_value"])
        )
        gradients = _Sums(sums.dtype)
        with without_autocast(sums):
            with torch.enable_grad():
                attended = steps.attend(sums, query_key_value)
            states = attended.detach()

            # First sweep: back through both residual branches, as far as the states.
            pending = []
            for index, (tile, d_output) in enumerate(zip(block.tiles, d_outputs, strict=True)):
                run = block.runner(tile)
                if index < block.kept:
                    source = Assignment(*_take(saved, len(Assignment._fields)))
                    slice_weights, mlp = source.slice_weights, Mlp(*_take(saved, len(Mlp._fields)))
                else:
                    source, temperature = _take(saved, 2)
                    slice_weights = run(steps.reassign)(call, tile, source, temperature)
                    mlp = run(steps.mix)(call, tile, source, slice_weights, states)[1]
                d_mixed, d_spread, own = run(steps.finish_backward)(call, tile, d_output, mlp, slice_weights, states)
                gradients.add(own)
                pending.append((tile, source, d_mixed, d_spread))

            d_sums, d_attention = torch.autograd.grad(attended, [sums, query_key_value], gradients.totals["states"])
            gradients.add({"query_key_value": d_attention})
            d_sums = sum_over_shards(d_sums, block.group)

            # Second sweep: back through the slice weights. Each tile's memory is free for the next.
            d_hidden = []
            while pending:
                tile, source, d_mixed, d_spread = pending.pop()
                run = block.runner(tile)
                assigned = source if isinstance(source, Assignment) else run(steps.assign)(call, tile, source)
                d_inputs, own = run(steps.assign_backward)(call, assigned, d_mixed, d_spread, states, d_sums)
                gradients.add(own)
                d_hidden.append(d_inputs)
        return None, *reversed(d_hidden), *gradients.of(block.call.weights)


@dataclass(frozen=True)
class TiledMap:
    """A step that treats each point alone. Its backward pass computes again what it needs of the forward one."""

    call: Call
    step: Callable[[Call, Tensor], Tensor]
    backward: Callable[[Call, Tensor, Tensor, bool], tuple[Tensor | None, Weights]]
    """From the inputs, the outputs' gradient and whether the inputs need theirs: that, and those of the weights."""
    run: Run

    def __call__(self, tiles: Sequence[Tensor]) -> Sequence[Tensor]:
        with without_autocast(tiles[0]):
            outputs: Sequence[Tensor] = _TiledMap.apply(self, len(tiles), *tiles, *self.call.weights.values())
        return outputs


class _TiledMap(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, mapping: TiledMap, count: int, *tensors: Tensor) -> tuple[Tensor, ...]:
        context.mapping, context.call = mapping, _detached(mapping.call)
        context.save_for_backward(*tensors[:count])
        tiles = (each.detach().contiguous() for each in tensors[:count])
        return tuple(mapping.run(mapping.step, inputs.shape[2])(context.call, inputs) for inputs in tiles)

    @staticmethod
    @once_differentiable
    def backward(context: Any, *d_outputs: Tensor) -> tuple[Tensor | None, ...]:
        gradients, d_tiles = _Sums(d_outputs[0].dtype), []
        with without_autocast(d_outputs[0]):
            for inputs, d_output in zip(context.saved_tensors, d_outputs, strict=True):
                plain = inputs.detach().contiguous(), d_output.contiguous()
                backward = context.mapping.run(context.mapping.backward, inputs.shape[2])
                d_inputs, own = backward(context.call, *plain, inputs.requires_grad)
                gradients.add(own)
                d_tiles.append(d_inputs)
        return None, None, *d_tiles, *gradients.of(context.mapping.call.weights)

"""Exact forward and backward passes that hold one tile's intermediate values at a time, on each shard of a mesh.

The points are kept as a list of tiles, and all that stays between the passes is each block's input and
temperatures. Every parameter's gradient is handed to autograd once, as DeepSpeed requires.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

from raykiln.kinds.mesh.model.block import Block, Tile, full_precision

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


def pool_tile(block: Block, hidden: Tensor, tile: Tile) -> tuple[Tensor, Tensor]:
    weights, values, temperature = block.assign(hidden, tile)
    return block.pool(weights, values), temperature


def finish_tile(block: Block, hidden: Tensor, temperature: Tensor, states: Tensor, tile: Tile) -> Tensor:
    return block.finish(hidden, block.spread(block.reassign(hidden, temperature, tile), states), tile)


Run = Callable[[Callable[..., Any], Tensor], Callable[..., Any]]
"""Given a step and its tile's hidden values, the form of the step to call: as it is, or compiled."""


@dataclass(frozen=True)
class TiledBlock:
    """One call of a block on a batch."""

    block: Block
    tiles: Sequence[Tile]
    group: ShardGroup
    run: Run

    def __call__(self, hidden: Sequence[Tensor]) -> Sequence[Tensor]:
        outputs: Sequence[Tensor] = _TiledBlock.apply(self, *hidden, *self.block.parameters())
        return outputs


class _Shelf:
    """Keeps one tensor per tile in a single allocation. The first tile is the largest.

    Kept apart, they would lie between the tiles' short-lived values, and the holes would cost a gigabyte.
    A few tiles are left as they are, as their holes cost less than the copies would.
    """

    FEW = 64

    def __init__(self, tiles: int) -> None:
        self._free: Tensor | None = None
        self._tiles = tiles

    def keep(self, values: Tensor) -> Tensor:
        if self._tiles <= self.FEW:
            return values
        free = values.new_empty(self._tiles * values.numel()) if self._free is None else self._free
        self._free = free[values.numel() :]
        return free[: values.numel()].view(values.shape).copy_(values).detach()


class _Gradients:
    """Parameter gradients, summed over tiles."""

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self._parameters = [each for each in parameters if each.requires_grad]
        self._sums = {id(each): torch.zeros_like(each) for each in self._parameters}

    def add(self, outputs: Sequence[Tensor], gradients: Sequence[Tensor], inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        """Backpropagate, keep the parameters' part, and return that of `inputs`."""
        found = torch.autograd.grad(outputs, [*inputs, *self._parameters], gradients, allow_unused=True)
        for parameter, gradient in zip(self._parameters, found[len(inputs) :], strict=True):
            if gradient is not None:
                self._sums[id(parameter)] += gradient
        return found[: len(inputs)]

    def of(self, parameters: Sequence[Tensor]) -> list[Tensor | None]:
        return [self._sums.get(id(each)) for each in parameters]


def _current_autocast(like: Tensor) -> Callable[[], torch.autocast]:
    """The backward pass runs outside the caller's autocast, and has to recompute under the same one."""
    device = like.device.type
    enabled, dtype = torch.is_autocast_enabled(device), torch.get_autocast_dtype(device)
    return lambda: torch.autocast(device, dtype, enabled)


def _leaf(values: Tensor) -> Tensor:
    return values.detach().requires_grad_()


class _TiledBlock(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, call: TiledBlock, *tensors: Tensor) -> tuple[Tensor, ...]:
        block, run = call.block, call.run
        hidden = [each.detach() for each in tensors[: len(call.tiles)]]
        total, temperatures = torch.zeros((), dtype=torch.float64, device=hidden[0].device), []
        temperature_shelf, output_shelf = _Shelf(len(hidden)), _Shelf(len(hidden))
        for values, tile in zip(hidden, call.tiles, strict=True):
            sums, temperature = run(pool_tile, values)(block, values, tile)
            total = total + sums.double()  # A million points are hundreds of tiles.
            temperatures.append(temperature_shelf.keep(temperature))
        sums = sum_over_shards(total.to(hidden[0].dtype), call.group)
        states = block.attend(sums)

        context.call, context.autocast = call, _current_autocast(sums)
        context.save_for_backward(sums, *temperatures, *tensors[: len(hidden)])
        return tuple(
            output_shelf.keep(run(finish_tile, values)(block, values, temperature, states, tile))
            for values, temperature, tile in zip(hidden, temperatures, call.tiles, strict=True)
        )

    @staticmethod
    @once_differentiable
    def backward(context: Any, *output_gradients: Tensor) -> tuple[Tensor | None, ...]:
        call: TiledBlock = context.call
        block, run, count = call.block, call.run, len(call.tiles)
        sums, *saved = context.saved_tensors
        temperatures, hidden = saved[:count], [each.detach() for each in saved[count:]]
        parameters = list(block.parameters())
        gradients = _Gradients(parameters)
        with torch.enable_grad():
            states = block.attend(sums := _leaf(sums))
        plain_states = states.detach()

        # First sweep: back through the residual branches, as far as the states.
        d_hidden, d_spread, d_states = [], [], torch.zeros_like(states)
        hidden_shelf, spread_shelf = _Shelf(count), _Shelf(count)
        for values, temperature, tile, d_output in zip(hidden, temperatures, call.tiles, output_gradients, strict=True):
            with context.autocast():
                weights = run(Block.reassign, values)(block, values, temperature, tile)
                inputs = _leaf(values), _leaf(block.spread(weights, plain_states))
                with torch.enable_grad():
                    output = run(Block.finish, values)(block, *inputs, tile)
            d_values, d_tile_spread = gradients.add([output], [d_output], inputs)
            d_hidden.append(hidden_shelf.keep(d_values))
            d_spread.append(spread_shelf.keep(d_tile_spread.contiguous()))
            with full_precision(weights):
                d_states += weights @ d_tile_spread.mT

        [d_sums] = gradients.add([states], [d_states], [sums])
        d_sums = sum_over_shards(d_sums, call.group)

        # Second sweep: the weights were used twice, to pool and to spread. Go back through them once, for both.
        for index, (values, tile) in enumerate(zip(hidden, call.tiles, strict=True)):
            with context.autocast(), torch.enable_grad():
                weights, pooled, _ = run(Block.assign, values)(block, values := _leaf(values), tile)
            with full_precision(weights):
                factors = torch.cat([d_sums, plain_states], dim=3)  # [B, H, G, 2D + 1]
                d_weights = factors @ torch.cat([pooled, torch.ones_like(pooled[:, :, :1]), d_spread[index]], dim=2)
                d_pooled = d_sums[..., :-1].mT @ weights
            d_spread[index] = torch.empty(0)
            d_hidden[index] += gradients.add([weights, pooled], [d_weights, d_pooled], [values])[0]
        return None, *d_hidden, *gradients.of(parameters)


def map_tiles(
    step: Callable[[Tensor], Tensor], tiles: Sequence[Tensor], parameters: Sequence[Tensor]
) -> Sequence[Tensor]:
    """`step` on each tile, recomputed in the backward pass. `parameters` are all the other tensors it reads."""
    outputs: Sequence[Tensor] = _MapTiles.apply(step, len(tiles), *tiles, *parameters)
    return outputs


class _MapTiles(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, step: Callable[[Tensor], Tensor], count: int, *tensors: Tensor) -> tuple[Tensor, ...]:
        context.step, context.parameters, context.autocast = step, tensors[count:], _current_autocast(tensors[0])
        context.save_for_backward(*tensors[:count])
        shelf = _Shelf(count)
        return tuple(shelf.keep(step(tile)) for tile in tensors[:count])

    @staticmethod
    @once_differentiable
    def backward(context: Any, *output_gradients: Tensor) -> tuple[Tensor | None, ...]:
        gradients = _Gradients(context.parameters)
        d_tiles: list[Tensor | None] = []
        shelf = _Shelf(len(output_gradients))
        for tile, d_output in zip(context.saved_tensors, output_gradients, strict=True):
            inputs = [_leaf(tile)] if tile.requires_grad else []
            with context.autocast(), torch.enable_grad():
                output = context.step(*inputs or [tile])
            d_tiles += [shelf.keep(each) for each in gradients.add([output], [d_output], inputs)] or [None]
        return None, None, *d_tiles, *gradients.of(context.parameters)

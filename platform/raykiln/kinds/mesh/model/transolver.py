"""The whole model: encoder, blocks of physics attention, head."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from raykiln.engines.gradient.layout import host_memory_bytes
from raykiln.kinds.mesh.model import ends, steps
from raykiln.kinds.mesh.model.block import Block
from raykiln.kinds.mesh.model.buffers import BufferPool, by_torch
from raykiln.kinds.mesh.model.footprint import Footprint, activation_budget, tile_points
from raykiln.kinds.mesh.model.layers import Weights, linear_weights
from raykiln.kinds.mesh.model.noise import Noise
from raykiln.kinds.mesh.model.shape import Shape
from raykiln.kinds.mesh.model.steps import Call, Tile
from raykiln.kinds.mesh.model.tiling import ShardGroup, TiledBlock, TiledMap, without_autocast

_SLICE_GAIN = 3.0
_QUIET = ("output", "mlp_output", "temperature_output", "head")
"""Layers that start small, so that each block starts near the identity."""
_LATTICE_HALF_WIDTH = 3**0.5
"""Standardised coordinates that fill a box evenly reach this far."""
_ALIGNMENT = 64


def own_memory(device: torch.device) -> tuple[bool, int]:
    """Whether it is a GPU, and its bytes, for a model that has it alone."""
    if device.type == "cpu":
        return False, host_memory_bytes()
    return True, torch.get_device_module(device).get_device_properties(device).total_memory


def _even_tiles(points: int, most: int) -> tuple[int, int]:
    """A length for all tiles, and the padding that it takes. An accelerator then compiles one shape for a mesh, and
    the rows are aligned as its matrix units need."""
    unit = _ALIGNMENT if most >= _ALIGNMENT else 1
    count = math.ceil(points / (most // unit * unit))
    length = math.ceil(points / (count * unit)) * unit
    return length, -points % length


class Transolver(nn.Module):
    lattice: Tensor

    def __init__(self, shape: Shape, seed: int = 0) -> None:
        super().__init__()
        self.shape = shape
        self.encoder_hidden = nn.Linear(shape.encoder_inputs, 2 * shape.width)
        self.encoder_output = nn.Linear(2 * shape.width, shape.width)
        self.offset = nn.Parameter(torch.empty(shape.width))
        self.embed_conditions = nn.Linear(shape.conditions, shape.width) if shape.conditions else None
        self.blocks = nn.ModuleList(Block(shape) for _ in range(shape.layers))
        self.final_norm = nn.LayerNorm(shape.width)
        self.head = nn.Linear(shape.width, shape.outputs)
        axis = torch.linspace(-_LATTICE_HALF_WIDTH, _LATTICE_HALF_WIDTH, shape.reference_grid)
        lattice = torch.cartesian_prod(*[axis] * shape.dimensions).view(-1, shape.dimensions)
        self.register_buffer("lattice", lattice, persistent=False)
        self._compiled: Callable[[Callable[..., Any]], Callable[..., Any]] | None = None
        self._pool = BufferPool()
        self._initialise(seed)

    @torch.no_grad()
    def _initialise(self, seed: int) -> None:
        # The authors draw every weight with std 0.02. All slices then start alike and under the noise, and a
        # short run never recovers. Here signals keep their size, and the slices start apart.
        generator = torch.Generator().manual_seed(seed)
        for name, layer in self.named_modules():
            if isinstance(layer, nn.Linear):
                role = name.rpartition(".")[2]
                if role == "slice_logits":
                    nn.init.orthogonal_(layer.weight, _SLICE_GAIN, generator)
                else:
                    layer.weight.normal_(std=0.02 if role in _QUIET else layer.in_features**-0.5, generator=generator)
                if layer.bias is not None:
                    layer.bias.zero_()
        self.offset.uniform_(0, 1 / self.shape.width, generator=generator)

    def compile(self, *arguments: Any, **options: Any) -> None:
        """Compile a tile's steps. The loops over tiles, and the collectives, stay in Python."""
        self._compiled = functools.cache(lambda step: torch.compile(step, *arguments, **options))

    def _blocks(self) -> Iterator[Block]:
        return (block for block in self.blocks if isinstance(block, Block))

    def _dense_type(self) -> torch.dtype:
        """That of the large matrix products, as autocast would choose it."""
        device, dtype = self.offset.device.type, self.offset.dtype
        lowered = torch.is_autocast_enabled(device) and dtype != torch.float64
        return torch.get_autocast_dtype(device) if lowered else dtype

    def _call(self, weights: Weights) -> Call:
        pooled = self.offset.device.type == "cpu" and not self._compiled
        return Call(self.shape, weights, self.shape.dropout * self.training, self._pool if pooled else by_torch)

    def _encoder_call(self, conditions: Tensor | None) -> Call:
        """Every pass over points begins with this."""
        self._pool.start_pass()
        shift = self.offset if self.embed_conditions is None else self.offset + self.embed_conditions(conditions)
        hidden = linear_weights("encoder_hidden", self.encoder_hidden, self._dense_type())
        output = linear_weights("encoder_output", self.encoder_output, self._dense_type())
        return self._call(hidden | output | {"shift": shift[..., None], "lattice": self.lattice})

    def _head_call(self) -> Call:
        """Never in bf16, which would round a result to three digits."""
        return self._call(linear_weights("head", self.head, self.offset.dtype, after=self.final_norm))

    def _tiles(self, noise: Noise, points: int, length: int, real: Tensor | None = None) -> list[list[Tile]]:
        """For each block, these points in tiles of that length."""
        device = self.offset.device
        words = [each.contiguous() for each in noise.point_words(points, device).split(length, dim=1)]
        masks: Sequence[Tensor | None] = [None] * len(words)
        if real is not None:
            masks = [each.repeat_interleave(self.shape.heads, dim=0)[:, None] for each in real.split(length, dim=1)]
        channels = (
            noise.channel_words(index, block.noise_channels, device) for index, block in enumerate(self._blocks())
        )
        return [[Tile(mask, own, shared) for mask, own in zip(masks, words, strict=True)] for shared in channels]

    def forward(
        self,
        features: Tensor,
        conditions: Tensor | None = None,
        *,
        noise: Noise | None = None,
        real: Tensor | None = None,
        group: ShardGroup = None,
        tile: int | None = None,
        budget: int | None = None,
        recompute: bool = False,
    ) -> Tensor:
        """[samples, points, features] to [samples, points, outputs].

        `conditions` is [samples, conditions], and `real` [samples, points] is false for padding. With a
        `group`, each of its workers gives its own points, which may be none, and all must call backward.
        The batch goes through in tiles of `tile` points. As many as fit in `budget` bytes keep their intermediate
        values for the backward pass, or none with `recompute`. The workers may differ in all three.
        """
        (samples, points, _), device, dense = features.shape, features.device, self._dense_type()
        length, padding = max(1, (tile or tile_points(self.shape, *own_memory(device))) // samples), 0
        if device.type != "cpu" and points:
            length, padding = _even_tiles(points, length)
            real = features.new_ones(samples, points, dtype=torch.bool) if real is None else real
            features, real = functional.pad(features, (0, 0, 0, padding)), functional.pad(real, (0, padding))
        tiles = self._tiles(noise or Noise(range(samples), [0] * samples), points + padding, length, real)

        budget = 0 if recompute else activation_budget(*own_memory(device)) if budget is None else budget
        fitting = Footprint.of(self.shape, dense.itemsize).kept_points(samples * points, budget)
        kept = len(tiles[0]) if fitting == samples * points else fitting // (samples * length)

        # On a CPU the last tile has another length in every mesh, and is not worth a second compilation.
        def run(step: Callable[..., Any], tile_length: int) -> Callable[..., Any]:
            return self._compiled(step) if self._compiled and tile_length == min(length, points + padding) > 0 else step

        encoder = TiledMap(self._encoder_call(conditions), ends.encode, ends.encode_backward, run)
        hidden = encoder(features.mT.split(length, dim=2))
        for block, own in zip(self._blocks(), tiles, strict=True):
            hidden = TiledBlock(self._call(block.weights(samples, dense)), own, kept, group, run)(hidden)
        outputs = TiledMap(self._head_call(), ends.decode, ends.decode_backward, run)(hidden)
        return torch.cat(list(outputs), dim=2)[..., :points].mT.contiguous()

    @torch.no_grad()
    def cache_states(
        self, chunks: Callable[[], Iterable[tuple[int, Tensor]]], conditions: Tensor | None = None, key: int = 0
    ) -> list[Tensor]:
        """Every block's slice states for one mesh, in memory that is set by a chunk (as in Transolver-3).

        `chunks()` yields (first point's index, features [1, points, features]), and is called once per block.
        """
        states: list[Tensor] = []
        encoder, calls = self._encoder_call(conditions), self._block_calls()
        with without_autocast(self.offset):
            for index, call in enumerate(calls):
                total = torch.zeros((), dtype=torch.float64, device=self.offset.device)
                for start, features in chunks():
                    hidden, tiles = self._through(encoder, calls, states, Noise([key], [start]), features)
                    total = total + steps.pool(steps.assign(call, tiles[index], hidden)).double()
                states.append(steps.attend(total.to(self.offset.dtype), call.weights["query_key_value"]))
        return states

    @torch.no_grad()
    def predict(
        self, states: Sequence[Tensor], start: int, features: Tensor, conditions: Tensor | None = None, key: int = 0
    ) -> Tensor:
        """Any points alone, from the mesh's cached states. It equals their part of a full forward pass."""
        encoder, calls = self._encoder_call(conditions), self._block_calls()
        with without_autocast(self.offset):
            hidden, _ = self._through(encoder, calls, states, Noise([key], [start]), features)
            return ends.decode(self._head_call(), hidden).mT.clone(memory_format=torch.contiguous_format)

    def _block_calls(self) -> list[Call]:
        return [self._call(block.weights(1, self._dense_type())) for block in self._blocks()]

    def _through(
        self, encoder: Call, calls: Sequence[Call], states: Sequence[Tensor], noise: Noise, features: Tensor
    ) -> tuple[Tensor, list[Tile]]:
        """A chunk's hidden values after the blocks that have states, and its tile for each block."""
        tiles = [whole for [whole] in self._tiles(noise, features.shape[1], max(1, features.shape[1]))]
        hidden = ends.encode(encoder, features.mT)
        for call, state, tile in zip(calls, states, tiles, strict=False):
            hidden, _ = steps.finish(call, tile, hidden, steps.assign(call, tile, hidden).slice_weights, state)
        return hidden, tiles

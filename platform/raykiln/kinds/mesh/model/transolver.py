"""The whole model: encoder, blocks of physics attention, head."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from raykiln.kinds.mesh.model.block import Block, Tile
from raykiln.kinds.mesh.model.noise import Noise
from raykiln.kinds.mesh.model.shape import Shape
from raykiln.kinds.mesh.model.tiling import ShardGroup, TiledBlock, map_tiles, pool_tile, sum_over_shards

_SLICE_GAIN = 3.0
_QUIET = ("output", "mlp_output", "temperature_output", "head")
"""Layers that start small, so that each block starts near the identity."""
_LATTICE_HALF_WIDTH = 3**0.5
"""Standardised coordinates that fill a box evenly reach this far."""


def tile_points(shape: Shape, device: torch.device) -> int:
    """On a CPU, a tile whose widest tensor stays in the cache. On a GPU, one that hides the kernel launches."""
    widest = max(shape.heads * shape.slices, shape.mlp_ratio * shape.width)
    if device.type == "cpu":
        return max(512, (1 << 18) // widest)
    # A tile's backward pass holds some thirty such tensors. They get an eighth of the card.
    affordable = torch.get_device_module(device).get_device_properties(device).total_memory // (8 * 30 * 4 * widest)
    return int(max(1024, min(1 << 17, affordable // 1024 * 1024)))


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

    def _tiles(self, features: Tensor, noise: Noise, real: Tensor | None = None) -> list[Tile]:
        """For each block, all of these points as one tile."""
        words, device = noise.point_words(features.shape[1], features.device), features.device
        channels = [block.noise_channels for block in self._blocks()]
        return [Tile(real, words, noise.channel_words(index, count, device)) for index, count in enumerate(channels)]

    def _encode(self, features: Tensor, shift: Tensor) -> Tensor:
        if self.shape.reference_grid:
            position = features[..., : self.shape.dimensions]
            distances = torch.cdist(position, self.lattice[None], compute_mode="donot_use_mm_for_euclid_dist")
            features = torch.cat([features, distances], dim=2)
        hidden: Tensor = shift + self.encoder_output(functional.gelu(self.encoder_hidden(features)))
        return hidden

    def _shift(self, conditions: Tensor | None) -> Tensor:
        """What is added to every point of a sample."""
        if self.embed_conditions is None:
            return self.offset
        shift: Tensor = self.offset + self.embed_conditions(conditions)[:, None]
        return shift

    def _decode(self, hidden: Tensor) -> Tensor:
        with torch.autocast(hidden.device.type, enabled=False):  # bf16 would round a result to three digits.
            outputs: Tensor = self.head(self.final_norm(hidden))
        return outputs

    def forward(
        self,
        features: Tensor,
        conditions: Tensor | None = None,
        *,
        noise: Noise | None = None,
        real: Tensor | None = None,
        group: ShardGroup = None,
        tile: int | None = None,
        recompute: bool = False,
    ) -> Tensor:
        """[samples, points, features] to [samples, points, outputs].

        `conditions` is [samples, conditions], and `real` [samples, points] is false for padding. With a
        `group`, each of its workers gives its own points, which may be none, and all must call backward.
        A batch of more than `tile` points goes through in tiles, and so does any with `recompute`.
        """
        samples, points = features.shape[:2]
        noise, shift = noise or Noise(range(samples), [0] * samples), self._shift(conditions)
        wholes = list(zip(self._blocks(), self._tiles(features, noise, real), strict=True))
        length = max(1, (tile or tile_points(self.shape, features.device)) // samples)

        def run(step: Callable[..., Any], hidden: Tensor) -> Callable[..., Any]:
            # The last tile has another length in every mesh, and is not worth a second compilation.
            return self._compiled(step) if self._compiled and hidden.shape[1] == min(length, points) > 0 else step

        if points <= length and not (recompute or self._compiled):
            hidden = self._encode(features, shift)
            for block, whole in wholes:
                weights, values, _ = block.assign(hidden, whole)
                states = block.attend(sum_over_shards(block.pool(weights, values), group))
                hidden = block.finish(hidden, block.spread(weights, states), whole)
            return self._decode(hidden)

        cuts = [slice(start, start + length) for start in range(0, max(1, points), length)]
        encoder = [*self.encoder_hidden.parameters(), *self.encoder_output.parameters(), shift]
        tiles = map_tiles(lambda part: self._encode(part, shift), features.split(length, dim=1), encoder)
        for block, whole in wholes:
            tiles = TiledBlock(block, [whole.cut(cut) for cut in cuts], group, run)(tiles)
        head = [*self.final_norm.parameters(), *self.head.parameters()]
        return torch.cat(list(map_tiles(self._decode, tiles, head)), dim=1)

    @torch.no_grad()
    def cache_states(
        self, chunks: Callable[[], Iterable[tuple[int, Tensor]]], conditions: Tensor | None = None, key: int = 0
    ) -> list[Tensor]:
        """Every block's slice states for one mesh, in memory that is set by a chunk (as in Transolver-3).

        `chunks()` yields (first point's index, features [1, points, features]), and is called once per block.
        """
        states: list[Tensor] = []
        for index, block in enumerate(self._blocks()):
            total = torch.zeros((), dtype=torch.float64, device=self.offset.device)
            for start, features in chunks():
                hidden, tiles = self._through(states, start, features, conditions, key)
                total = total + pool_tile(block, hidden, tiles[index])[0].double()
            states.append(block.attend(total.to(self.offset.dtype)))
        return states

    @torch.no_grad()
    def predict(
        self, states: Sequence[Tensor], start: int, features: Tensor, conditions: Tensor | None = None, key: int = 0
    ) -> Tensor:
        """Any points alone, from the mesh's cached states. It equals their part of a full forward pass."""
        return self._decode(self._through(states, start, features, conditions, key)[0])

    def _through(
        self, states: Sequence[Tensor], start: int, features: Tensor, conditions: Tensor | None, key: int
    ) -> tuple[Tensor, list[Tile]]:
        """A chunk's hidden values after the blocks that have states."""
        tiles = self._tiles(features, Noise([key], [start]))
        hidden = self._encode(features, self._shift(conditions))
        for block, state, tile in zip(self._blocks(), states, tiles, strict=False):
            hidden = block.finish(hidden, block.spread(block.assign(hidden, tile)[0], state), tile)
        return hidden, tiles

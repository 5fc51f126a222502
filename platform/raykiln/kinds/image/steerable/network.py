"""A classifier or a segmenter, of steerable layers or, as the baseline, of ordinary ones."""

import itertools

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from raykiln.kinds.image.steerable import layers
from raykiln.kinds.image.steerable.geometry import Geometry
from raykiln.kinds.image.steerable.settings import NetworkSettings

_HIDDEN, _PLAIN_GROUPS, _PLAIN_CELLS = 128, 4, 3


class Network(nn.Module):
    """From [sample, channel, *space] to logits: [sample, class], or for a segmenter [sample, class, *space]."""

    def __init__(
        self, settings: NetworkSettings, dimensions: int, size: int, channels: int, classes: int, segments: bool
    ) -> None:
        super().__init__()
        degree, width = settings.degree, settings.width_for(dimensions)
        self.geometry, self.steerable = Geometry(dimensions, degree), settings.steerable
        levels = settings.levels_for(size, dimensions)
        # An ordinary network gets at least as many numbers at each point as a steerable one has.
        unit = width if self.steerable else _PLAIN_GROUPS * -(-width * len(self.geometry.degrees()) // _PLAIN_GROUPS)
        widths = [*(unit * min(level + 1, 3) for level in range(levels)), last := 3 * unit]
        pairs = list(itertools.pairwise(widths))
        self.down = nn.ModuleList(
            [self._layer(channels, widths[0], lifts=True), *(self._layer(*each) for each in pairs)]
        )
        blocks = (layers.Block(self.geometry, last, settings.heads) for _ in range(settings.blocks * self.steerable))
        self.rounded = layers.Rounded() if self.steerable and not segments else nn.Identity()
        self.middle = nn.Sequential(self.rounded, self._layer(last, last), self.rounded, *blocks)
        self.up = nn.ModuleList(self._layer(wide, narrow) for narrow, wide in reversed(pairs)) if segments else None
        self.finish = self._layer(widths[0], widths[0]) if segments else None
        features = (widths[0] if segments else last) * (degree + 1 if self.steerable else 1)
        features *= 1 if segments else 2 if self.steerable else _PLAIN_CELLS**dimensions
        hidden = 2 * features if segments else _HIDDEN
        self.head = nn.Sequential(
            nn.LayerNorm(features), nn.Linear(features, hidden), nn.GELU(), nn.Linear(hidden, classes)
        )

    def _layer(self, inputs: int, outputs: int, *, lifts: bool = False) -> nn.Module:
        geometry = self.geometry
        if not self.steerable:
            plain = (nn.Conv2d if geometry.dimensions == 2 else nn.Conv3d)(inputs, outputs, 3, padding=1)
            return nn.Sequential(plain, nn.GroupNorm(_PLAIN_GROUPS, outputs), nn.ReLU())
        convolution = layers.Convolution(
            geometry, inputs, outputs, 5 if lifts or geometry.dimensions == 2 else 3, lifts=lifts
        )
        return nn.Sequential(convolution, layers.Norm(geometry, outputs), layers.SampledRelu(geometry))

    def forward(self, x: Tensor, recompute: bool = False) -> Tensor:
        def through(layer: nn.Module, x: Tensor) -> Tensor:
            found: Tensor = checkpoint(layer, x, use_reentrant=False) if recompute else layer(x)
            return found

        dimensions = self.geometry.dimensions
        maps = [through(self.down[0], x[:, None] if self.steerable else x)]
        for layer in self.down[1:]:
            maps.append(through(layer, self._halved(maps[-1])))
        x = through(self.middle, maps.pop())
        if self.up is None or self.finish is None:
            return self.head(self._summary(self.rounded(x)))
        for layer in self.up:
            x = layers.stretched(through(layer, x), maps[-1].shape[-dimensions:]) + maps.pop()
        x = through(self.finish, x)
        return self.head((layers.invariants(self.geometry, x) if self.steerable else x).movedim(1, -1)).movedim(-1, 1)

    def _halved(self, x: Tensor) -> Tensor:
        if self.steerable:
            return layers.halved(x, self.geometry.dimensions)
        return (functional.max_pool2d if x.ndim == 4 else functional.max_pool3d)(x, 2, ceil_mode=True)

    def _summary(self, x: Tensor) -> Tensor:
        if not self.steerable:
            pool = functional.adaptive_avg_pool2d if x.ndim == 4 else functional.adaptive_avg_pool3d
            return pool(x, _PLAIN_CELLS).flatten(1)
        x = x.flatten(3)
        return torch.cat(
            [layers.invariants(self.geometry, x).mean(-1), layers.invariants(self.geometry, x.mean(-1))], 1
        )

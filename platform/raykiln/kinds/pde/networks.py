"""The networks of MultiPDENet, on periodic grids of one or two dimensions. Each starts with an output of 0."""

import itertools
import math

import torch
from torch import Tensor, nn
from torch.nn import functional

_UNET_LEVELS = 2


class Pointwise(nn.Linear):
    """A linear map of the channels, which are the second axis."""

    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight.expand(len(x), -1, -1)
        return torch.baddbmm(self.bias[:, None], weight, x.flatten(2)).unflatten(2, x.shape[2:])


def zeroed(layer: Pointwise) -> Pointwise:
    nn.init.zeros_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


class FourierLayer(nn.Module):
    """GELU(W v + irfft(R rfft(v))), with R on the lowest modes (Li et al., 2021)."""

    def __init__(self, width: int, modes: int, points: tuple[int, ...]) -> None:
        super().__init__()
        *others, last = points
        # Along any axis but the last, the modes go from -reach to reach.
        self.reach = [min(modes - 1, (each - 1) // 2) for each in others]
        self.last = min(modes, last // 2 + 1)
        count = math.prod(2 * each + 1 for each in self.reach) * self.last
        # Real and imaginary parts side by side, so that ZeRO sees an ordinary tensor.
        self.weight = nn.Parameter(torch.randn(count, width, 2 * width) / (4 * math.sqrt(width)))
        self.local = Pointwise(width, width)

    def forward(self, x: Tensor) -> Tensor:
        axes, width = tuple(range(2, x.ndim)), x.shape[1]
        low = torch.view_as_real(torch.fft.rfftn(x, dim=axes))[..., : self.last, :]
        for reach in self.reach:
            low = torch.cat([low[:, :, : reach + 1], low[:, :, x.shape[2] - reach :]], 2)
        # Real products are several times quicker than complex ones.
        parts = torch.bmm(low.flatten(2, -2).permute(2, 3, 0, 1).flatten(1, 2), self.weight)
        (rr, ri), (ir, ii) = (each.split(width, -1) for each in parts.chunk(2, 1))
        mixed = torch.complex(rr - ii, ri + ir).permute(1, 2, 0).reshape(low.shape[:-1])
        for reach in self.reach:
            gap = mixed.new_zeros(len(x), width, x.shape[2] - 2 * reach - 1, self.last)
            mixed = torch.cat([mixed[:, :, : reach + 1], gap, mixed[:, :, reach + 1 :]], 2)
        return functional.gelu(self.local(x) + torch.fft.irfftn(mixed, x.shape[2:], axes))


def fourier_operator(
    inputs: int, outputs: int, width: int, layers: int, modes: int, points: tuple[int, ...]
) -> nn.Module:
    inner = (FourierLayer(width, modes, points) for _ in range(layers))
    return nn.Sequential(Pointwise(inputs, width), *inner, zeroed(Pointwise(width, outputs)))


class UNet(nn.Module):
    def __init__(self, inputs: int, outputs: int, width: int, dimensions: int) -> None:
        super().__init__()
        convolution = nn.Conv1d if dimensions == 1 else nn.Conv2d

        def block(*widths: int) -> nn.Module:
            pairs = itertools.pairwise(widths)
            layers = ((convolution(*pair, 3, padding=1, padding_mode="circular"), nn.GELU()) for pair in pairs)
            return nn.Sequential(*(each for pair in layers for each in pair))

        self.down = nn.ModuleList([block(inputs, width, width), *(block(width, width) for _ in range(_UNET_LEVELS))])
        self.up = nn.ModuleList(block(2 * width, width) for _ in range(_UNET_LEVELS))
        self.out = zeroed(Pointwise(width, outputs))
        self.pool = (nn.AvgPool1d if dimensions == 1 else nn.AvgPool2d)(2, ceil_mode=True)

    def forward(self, x: Tensor) -> Tensor:
        skips = [self.down[0](x)]
        for block in self.down[1:]:
            skips.append(block(self.pool(skips[-1])))
        x = skips.pop()
        for block in self.up:
            x = block(torch.cat([functional.interpolate(x, skips[-1].shape[2:]), skips.pop()], 1))
        return self.out(x)

"""Networks that correct the linear model, and are kept only if they clearly help.

Many tables are small or noisy. On those a network that starts from nothing ends worse than a straight line.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from raykiln import sdk
from raykiln.kinds.table.outliers import far_out

_SEGMENTS = 16
_HEAVY_TAILS = 0.3
"""An input has them if the middle 80% of its rows span less than this share of its range."""
_PICKS, _FARTHEST = 10, 1e6


class LinearStart(nn.Module):
    """The linear model, and the map of each feature into [-1, 1], where a network reads it."""

    weight: Tensor
    bias: Tensor
    knots: Tensor

    def __init__(self, features: int, outputs: int) -> None:
        super().__init__()
        self.register_buffer("weight", torch.zeros(outputs, features))
        self.register_buffer("bias", torch.zeros(outputs))
        self.register_buffer("knots", torch.zeros(features, _SEGMENTS + 1))

    @classmethod
    def fit(cls, data: sdk.Splits) -> "LinearStart":
        x, linear = data.train.x, sdk.fit_baseline(data, "linear")
        weight, bias = np.atleast_2d(linear.coef_), np.atleast_1d(linear.intercept_)
        if len(data.preprocessor.classes) == 2:  # scikit-learn has one logit for two classes.
            weight, bias = np.concatenate([-weight, weight]) / 2, np.concatenate([-bias, bias]) / 2
        start, knots = cls(x.shape[1], len(bias)), np.stack([_knots(column) for column in x.T])
        arrays = {"weight": weight, "bias": bias, "knots": knots}
        start.load_state_dict({name: torch.tensor(each) for name, each in arrays.items()})
        return start

    def forward(self, x: Tensor, *, alone: bool = False) -> tuple[Tensor, Tensor]:
        """The features in [-1, 1], where each step from knot to knot is equally long, and the linear outputs.

        The line goes on beyond the training range only if it is `alone`. Networks may have learned to undo it.
        """
        x = x.clamp(-_FARTHEST, _FARTHEST) if alone else x.clamp(self.knots[:, 0], self.knots[:, -1])
        widths = self.knots.diff()
        passed = torch.zeros_like(x)
        for low, width in zip(self.knots.T, widths.T, strict=False):
            passed += ((x - low) / width.clamp(min=1e-30)).clamp(0, 1) * (width > 0)
        return 2 * passed / (widths > 0).sum(1).clamp(min=1) - 1, x @ self.weight.T + self.bias

    def rows(self, split: Any) -> tuple[Tensor, Tensor, Tensor]:
        """Both of those for a split, and its targets. A row with a stray target is left out."""
        usual = ~far_out(split.y)
        y, (squeezed, linear) = torch.tensor(split.y[usual]), self(torch.tensor(split.x[usual], dtype=torch.float32))
        return squeezed, linear, y.float().reshape(len(y), -1) if y.is_floating_point() else y


def _knots(column: np.ndarray) -> np.ndarray:
    low, inner_low, inner_high, high = np.quantile(column, [0, 0.1, 0.9, 1])
    if inner_high - inner_low < _HEAVY_TAILS * (high - low):
        return np.quantile(np.unique(column), np.linspace(0, 1, _SEGMENTS + 1))
    return np.linspace(low, high, _SEGMENTS + 1)


def shares_of(corrections: Sequence[Tensor], losses: Callable[[Tensor], Tensor]) -> list[float]:
    """How much of each network's correction to add. All the shares are 0 unless the sum clearly helps.

    `corrections` are their outputs on the validation rows, and `losses(correction)` has a loss for each of those rows.
    The networks are picked one at a time, and may be picked again (Caruana et al., 2004).
    """
    choices, picks = [*corrections, nothing := torch.zeros_like(corrections[0])], list[int]()

    def mean_loss(chosen: list[int]) -> float:
        return losses(torch.stack([choices[each] for each in chosen]).mean(0)).mean().item()

    for _ in range(_PICKS):
        picks = min(([*picks, each] for each in range(len(choices))), key=mean_loss)
    picks = min((picks[:count] for count in range(1, _PICKS + 1)), key=mean_loss)
    trust = _trust(losses(torch.stack([choices[each] for each in picks]).mean(0)), losses(nothing))
    return [trust * picks.count(each) / len(picks) for each in range(len(corrections))]


def _trust(losses: Tensor, others: Tensor) -> float:
    """How much of a correction to keep, by its gain on the validation rows.

    The best of many tries gains a little by luck alone, and more where the rows are few. So a small gain counts for
    nothing, and a doubtful one in part. A large one counts, even if a few rows hold most of it.
    """
    gains, luck = others - losses, 6 / len(losses) ** 0.5
    if losses.mean() < min(0.6, math.exp(-1.25 * luck)) * others.mean():
        return 1.0
    errors = float(gains.mean() / gains.std()) * len(gains) ** 0.5 if len(gains) > 1 else 0.0
    return 1 - (2 / errors) ** 2 if 2 + luck < errors else 0.0


@torch.no_grad()
def in_batches(network: Callable[..., Tensor], *rows: Tensor) -> Tensor:
    return torch.cat([network(*part) for part in zip(*(each.split(1024) for each in rows), strict=True)])


class Centred(nn.Module):
    """Takes the mean of some rows from all. A hundred rare categories would otherwise act as a hundred biases."""

    mean: Tensor

    def __init__(self, rows: Tensor) -> None:
        super().__init__()
        self.register_buffer("mean", rows.mean(0))

    def forward(self, x: Tensor) -> Tensor:
        return x - self.mean


def two_layers(inputs: int, width: int, outputs: int) -> nn.Sequential:
    """An ordinary network, whose outputs start at 0."""
    last = nn.Linear(width, outputs)
    for each in last.parameters():
        nn.init.zeros_(each)
    return nn.Sequential(nn.Linear(inputs, width), nn.SiLU(), nn.Linear(width, width), nn.SiLU(), last)

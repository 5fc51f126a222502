"""A map from a row to its noises, in which each noise depends on the earlier columns and rises with its own."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from scipy import stats
from torch import Tensor, nn
from zuko.flows import MaskedAutoregressiveTransform
from zuko.lazy import LazyComposedTransform
from zuko.transforms import MonotonicRQSTransform

_BINS = 8
_HEAVY_KURTOSIS = 6


class Whitening(nn.Module):
    """The linear causal model with normal noise, in float64. A flow starts from it, whatever the columns' units.

    A column whose `unit` is above 0 first goes through asinh((v - centre) / unit), which tames a heavy tail.
    """

    centre: Tensor
    unit: Tensor
    mean: Tensor
    slopes: Tensor
    mixing: Tensor
    unmixing: Tensor

    def __init__(self, columns: int, context: int) -> None:
        super().__init__()
        shapes = dict.fromkeys(("centre", "unit", "mean"), (columns,)) | {"slopes": (context, columns)}
        for name, shape in (shapes | dict.fromkeys(("mixing", "unmixing"), (columns, columns))).items():
            self.register_buffer(name, torch.zeros(shape, dtype=torch.float64))

    def fit(self, values: np.ndarray, context: np.ndarray, *, tamed: bool) -> None:
        if tamed:
            centre = np.where((values >= 0).all(0), 0, np.median(values, axis=0))
            unit = [
                np.quantile(each[each > 0], 0.5 if at else 0.05)
                for each, at in zip(np.abs(values - centre).T, centre, strict=True)
            ]
            self.centre, self.unit = torch.tensor(centre), torch.tensor(unit * has_heavy_tails(values))
        values = self._tamed(torch.tensor(values))[0].numpy()
        scale, x = values.std(0), context - context.mean(0)
        slopes = np.linalg.solve(x.T @ x + np.eye(x.shape[1]), x.T @ (values - values.mean(0)))
        rest = (values - values.mean(0) - x @ slopes) / scale
        # The small ridge is for a column that is exactly a sum of earlier ones.
        lower = np.linalg.cholesky(rest.T @ rest / len(rest) + 1e-8 * np.eye(len(scale)))
        arrays = {"mean": values.mean(0) - context.mean(0) @ slopes, "slopes": slopes}
        arrays |= {"mixing": scale[:, None] * lower, "unmixing": np.tril(np.linalg.inv(lower)) / scale}
        self.load_state_dict({name: torch.tensor(each) for name, each in arrays.items()}, strict=False)

    def _tamed(self, values: Tensor) -> tuple[Tensor, Tensor]:
        is_tamed, unit = self.unit > 0, self.unit + (self.unit == 0)
        scaled = (values - self.centre) / unit
        log_slopes = -(unit * (1 + scaled**2).sqrt()).log() * is_tamed
        return torch.where(is_tamed, scaled.asinh(), values), log_slopes.sum(1)

    def forward(self, values: Tensor, context: Tensor) -> tuple[Tensor, Tensor]:
        """The whitened rows, and the log of each one's Jacobian determinant."""
        tamed, log_slope = self._tamed(values)
        whitened = (tamed - self.mean - context @ self.slopes) @ self.unmixing.T
        return whitened, log_slope + self.unmixing.diagonal().log().sum()

    def inverse(self, whitened: Tensor, context: Tensor) -> Tensor:
        tamed = whitened @ self.mixing.T + self.mean + context @ self.slopes
        return torch.where(self.unit > 0, tamed.sinh() * self.unit + self.centre, tamed)


def has_heavy_tails(values: np.ndarray) -> np.ndarray:
    return stats.kurtosis((values - values.mean(0)) / values.std(0)) > _HEAVY_KURTOSIS


class Layers(nn.Module):
    """From whitened rows to standard normal noises. It starts as the identity."""

    def __init__(self, columns: int, context: int, layers: int, width: int, *, spline: bool) -> None:
        super().__init__()
        # zuko's own flows reverse the order in every second layer, which would lose the causal meaning.
        shared = {"hidden_features": (width, width), "activation": nn.SiLU}
        splines = [{"univariate": MonotonicRQSTransform, "shapes": [(_BINS,), (_BINS,), (_BINS - 1,)]}] * spline
        steps = [
            MaskedAutoregressiveTransform(columns, context, **shared, **each) for each in [*[{}] * layers, *splines]
        ]
        for step in steps:
            for each in step.hyper[-1].parameters():
                nn.init.zeros_(each)
        self.steps, self.has_context = LazyComposedTransform(*steps), context > 0

    def forward(self, context: Tensor) -> Any:
        return self.steps(context if self.has_context else None)

    def log_density(self, whitened: Tensor, context: Tensor) -> Tensor:
        noise, log_slope = self(context).call_and_ladj(whitened)
        return log_slope - (noise**2 + math.log(2 * math.pi)).sum(1) / 2


class Flow(nn.Module):
    def __init__(self, whitening: Whitening, layers: Layers) -> None:
        super().__init__()
        self.whitening, self.layers = whitening, layers.double()

    def noise(self, values: Tensor, context: Tensor) -> Tensor:
        return self.layers(context)(self.whitening(values, context)[0])

    def values(self, noise: Tensor, context: Tensor) -> Tensor:
        return self.whitening.inverse(self.layers(context).inv(noise), context)

    def log_density(self, values: Tensor, context: Tensor) -> Tensor:
        whitened, log_slope = self.whitening(values, context)
        return self.layers.log_density(whitened, context) + log_slope

    def counterfactual(
        self, values: Tensor, context: Tensor, new_context: Tensor, do: Mapping[int, Tensor]
    ) -> tuple[Tensor, Tensor]:
        """The rows had the columns in `do` been set and the context been the new one, and their noises then."""
        noise, found = self.noise(values, context), values.clone()
        if (new_context != context).any():
            found = torch.where((new_context != context).any(1, keepdim=True), self.values(noise, new_context), found)
        for column in sorted(do):
            found[:, column] = do[column]
            noise[:, column] = self.noise(found, new_context)[:, column]
            found[:, column + 1 :] = self.values(noise, new_context)[:, column + 1 :]
        return found, noise

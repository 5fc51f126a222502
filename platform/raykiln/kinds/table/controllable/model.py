"""The dial: the linear model under the rule that suits a preference, and networks that correct it."""

from collections.abc import Iterable, Mapping
from typing import Annotated, Any

import numpy as np
import pandas as pd
import torch
from pydantic import Field
from torch import Tensor, nn

from raykiln import sdk
from raykiln.kinds.table.controllable.costs import Decide, costs, mean_cost
from raykiln.kinds.table.linear_start import Centred, LinearStart, in_batches, two_layers

_RAMPS = 32
LEVELS = np.linspace(0, 1, 201)
Preference = list[Annotated[float, Field(ge=0)]] | None


class Correction(nn.Module):
    """From features in [-1, 1] and a preference, each in rows. Its outputs start at 0.

    The features in `ramped` also come as a row of ramps, which lets it learn sharp changes (Gorishniy et al., 2022).
    """

    def __init__(self, features: int, ramped: list[int], sides: int, outputs: int, width: int, control: str) -> None:
        super().__init__()
        self.ramped, inputs = ramped, features + _RAMPS * len(ramped)
        self.centred = Centred(torch.zeros(1, inputs))
        if control == "embedding":
            self.trunk, self.hyper = two_layers(inputs + sides, width, outputs), None
        else:
            self.trunk, self.hyper = two_layers(inputs, width, 1)[:-1], two_layers(sides, width, outputs * (width + 1))

    def inputs(self, x: Tensor) -> Tensor:
        ramps = (x[:, self.ramped, None] + 1) * (_RAMPS / 2) - torch.arange(_RAMPS, device=x.device)
        return self.centred(torch.cat([x, ramps.clamp(0, 1).flatten(1)], dim=1))

    def forward(self, x: Tensor, preference: Tensor) -> Tensor:
        x, dial = self.inputs(x), 2 * (preference - 1 / preference.shape[1])
        if self.hyper is None:
            return self.trunk(torch.cat([x, dial], dim=1))
        hidden = self.trunk(x)
        last = self.hyper(dial).unflatten(1, (-1, hidden.shape[1] + 1))
        return (last[..., 1:] * hidden[:, None]).sum(-1) / hidden.shape[1] ** 0.5 + last[..., 0]


def shift(preference: Tensor, residuals: Tensor | None) -> Tensor:
    """What a preference adds to outputs that are exact. That is the best rule there is for classes.

    An amount moves to a quantile of the linear model's `residuals`, which are given at the LEVELS.
    """
    if residuals is None:
        return preference.clamp(min=1e-30).log()
    place = preference[:, :1] * (len(residuals) - 1)
    below = place.long().clamp(max=len(residuals) - 2)
    return torch.lerp(residuals[below], residuals[below + 1], place - below)


class Controllable(sdk.TableModel):
    def build(
        self, width: int, control: str, shares: list[float], ramped: list[list[int]], residuals: list[float] | None
    ) -> nn.Module:
        features, outputs = len(self.preprocessor.features), self.preprocessor.outputs
        corrections = nn.ModuleList(Correction(features, each, self.sides, outputs, width, control) for each in ramped)
        return nn.ModuleDict({"start": LinearStart(features, outputs), "corrections": corrections})

    @property
    def sides(self) -> int:
        return len(self.preprocessor.classes) or 2

    def outputs_at(self, x: np.ndarray, preference: np.ndarray) -> np.ndarray:
        """Standardised forecasts, or the classes' probabilities, which the preference has not been multiplied into."""
        start, residuals = self.network["start"], self.shape["residuals"]

        def outputs(rows: Tensor) -> Tensor:
            squeezed, found = start(rows.to(start.bias))
            dial = torch.tensor(preference).to(found).expand(len(rows), -1)
            for share, correction in zip(self.shape["shares"], self.network["corrections"], strict=True):
                found = found + share * correction(squeezed, dial)
            return (found + shift(dial, torch.tensor(residuals).to(found)) if residuals else found).cpu().double()

        found = in_batches(outputs, torch.tensor(x))
        return (found if residuals else found.softmax(1)).numpy()

    def decider(self, x: np.ndarray) -> Decide:
        return lambda preference: decisions(self.preprocessor, self.outputs_at(x, preference), preference)

    def predict(self, batch: pd.DataFrame, *, preference: Preference = None) -> pd.DataFrame:
        weights = self._weights(preference)
        outputs = self.outputs_at(self.preprocessor.x(sdk.as_table(batch)), weights)
        rows = self.preprocessor.predictions(outputs)
        if self.preprocessor.classes:
            chosen = np.eye(self.sides)[decisions(self.preprocessor, outputs, weights)]
            rows["prediction"] = self.preprocessor.predictions(chosen)["prediction"]
        return rows

    def evaluate(self, batches: Iterable[pd.DataFrame], *, preference: Preference = None) -> Mapping[str, Any]:
        """With a preference, also the `cost` of a row under it, in the unit of its numbers."""
        weights, parts, sizes = self._weights(preference), [], []
        for rows in (each for each in self.with_targets(batches) if len(each)):
            y, decide = truths(self.preprocessor, rows), self.decider(self.preprocessor.x(rows))
            own = {"cost": costs(y, decide(weights), np.array(preference)).mean()} if preference else {}
            parts.append({"mean_cost": mean_cost(y, decide, self.sides)} | own)
            sizes.append(len(rows))
        return {name: np.average([each[name] for each in parts], weights=sizes) for name in parts[0]}

    def _weights(self, preference: list[float] | None) -> np.ndarray:
        weights = np.ones(self.sides) if preference is None else np.array(preference, float)
        if len(weights) != self.sides or not weights.any():
            classes = ", ".join(self.preprocessor.classes)
            what = (
                f"an error on each class, in this order: {classes}"
                if classes
                else "a unit too low, then of one too high"
            )
            raise sdk.InputError.at("preference", f"needs {self.sides} numbers, not all 0. Give the cost of {what}.")
        return weights / weights.sum()


def truths(preprocessor: sdk.Preprocessor, frame: pd.DataFrame) -> np.ndarray:
    """Class indices, or amounts in the user's unit."""
    y = preprocessor.y(frame)
    return y if preprocessor.classes else preprocessor.predictions(y).to_numpy()[:, 0]


def decisions(preprocessor: sdk.Preprocessor, outputs: np.ndarray, preference: np.ndarray) -> np.ndarray:
    return (
        (outputs * preference).argmax(1) if preprocessor.classes else preprocessor.predictions(outputs).to_numpy()[:, 0]
    )

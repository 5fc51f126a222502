"""The dial: the linear model under the rule that suits a preference, and networks that correct it."""

from collections.abc import Iterable, Mapping
from typing import Annotated, Any

import numpy as np
import pandas as pd
import torch
from pydantic import Field
from torch import Tensor, nn

from raykiln import sdk
from raykiln.kinds.table.controllable.costs import Decide, costs, decisions, mean_cost, truths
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
        self.is_amount, outputs = outputs == 1, max(outputs, 2)
        if control == "embedding":
            self.trunk, self.hyper = two_layers(inputs + sides, width, outputs), None
        else:
            self.trunk, self.hyper = two_layers(inputs, width, 1), two_layers(sides, width, outputs * (width + 1))
            del self.trunk[-1]

    def inputs(self, x: Tensor) -> Tensor:
        ramps = (x[:, self.ramped, None] + 1) * (_RAMPS / 2) - torch.arange(_RAMPS, device=x.device)
        return self.centred(torch.cat([x, ramps.clamp(0, 1).flatten(1)], dim=1))

    def forward(self, x: Tensor, preference: Tensor) -> Tensor:
        x, dial = self.inputs(x), 2 * (preference - 1 / preference.shape[1])
        if self.hyper is None:
            found = self.trunk(torch.cat([x, dial], dim=1))
        else:
            hidden = self.trunk(x)
            last = self.hyper(dial).unflatten(1, (-1, hidden.shape[1] + 1))
            found = (last[..., 1:] * hidden[:, None]).sum(-1) / hidden.shape[1] ** 0.5 + last[..., 0]
        # An amount gets a shift and a spread, as its quantiles fan out steeply toward both ends.
        return found[:, :1] + found[:, 1:] * preference[:, :1].logit(0.01) / 2 if self.is_amount else found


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
        self,
        width: int,
        control: str,
        shares: list[float],
        ramped: list[list[int]],
        residuals: list[float] | None,
        floor: float | None,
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
            squeezed, found = start(rows.to(start.bias), alone=not self.shape["shares"])
            dial = torch.tensor(preference).to(found).expand(len(rows), -1)
            for share, correction in zip(self.shape["shares"], self.network["corrections"], strict=True):
                found = found + share * correction(squeezed, dial)
            return (found + shift(dial, torch.tensor(residuals).to(found)) if residuals else found).cpu().double()

        found = in_batches(outputs, torch.tensor(x))
        return (found if residuals else found.softmax(1)).numpy()

    def decider(self, x: np.ndarray) -> Decide:
        return lambda each: decisions(self.preprocessor, self.outputs_at(x, each), each, self.shape["floor"])

    def predict(self, batch: pd.DataFrame, *, preference: Preference = None) -> pd.DataFrame:
        """The probabilities are those at equal costs, so that they do not change with the preference."""
        x = self.preprocessor.x(sdk.as_table(batch))
        decided = self.decider(x)(self._weights(preference))
        if not self.preprocessor.classes:
            return pd.DataFrame({"prediction": decided})
        rows = self.preprocessor.predictions(self.outputs_at(x, self._weights(None)))
        return rows.assign(prediction=self.preprocessor.predictions(np.eye(self.sides)[decided])["prediction"])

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
            what = f"an error on each class, in this order: {classes}"
            what = what if classes else "a unit too low, then of one too high"
            raise sdk.InputError.at("preference", f"needs {self.sides} numbers, not all 0. Give the cost of {what}.")
        return weights / weights.sum()

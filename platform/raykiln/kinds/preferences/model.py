"""Each item's reward, as a model that says which of two is preferred."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np
import pandas as pd
from scipy.special import expit

from raykiln import sdk
from raykiln.kinds.preferences.layout import Layout, places_of
from raykiln.kinds.preferences.rcdb import log_losses

Unseen = Literal["refuse", "average"]


@dataclass(eq=False)
class Rewards(sdk.Model):
    layout: Layout
    column: str
    """Of a table of items, the one with their names."""
    names: list[str]
    rewards: np.ndarray
    """Their mean is 0. A lead of 1 wins 73% of the time."""
    reader: sdk.Preprocessor | None
    theta: np.ndarray
    """Of the reader's features. With `offset`, it gives a new item's reward."""
    offset: float

    def _rewards(self, frame: pd.DataFrame, column: str, unseen: Unseen) -> np.ndarray:
        advice = "The model has no such item. With unseen=average it counts as an average one."
        return np.r_[self.rewards, 0][places_of(frame, column, self.names, advice if unseen == "refuse" else None)]

    def _leads(self, frame: pd.DataFrame, unseen: Unseen) -> np.ndarray:
        return self._rewards(frame, self.layout.left, unseen) - self._rewards(frame, self.layout.right, unseen)

    def predict(self, batch: pd.DataFrame, *, unseen: Unseen = "refuse") -> pd.DataFrame:
        """For pairs, the side that wins. For a table of items, each one's reward."""
        frame = sdk.as_table(batch)
        if self.layout.left not in frame and self.layout.right not in frame:
            if self.reader and set(self.reader.inputs) & set(frame):
                rewards = self.reader.x(frame) @ self.theta + self.offset
                known = places_of(frame, self.column, self.names, None) if self.column in frame else -1
                return pd.DataFrame({"prediction": np.where(known >= 0, self.rewards[known], rewards)})
            if self.column in frame:
                return pd.DataFrame({"prediction": self._rewards(frame, self.column, unseen)})
        leads = self._leads(frame, unseen)
        chances = {"probability_left": expit(leads), "probability_right": expit(-leads)}
        return pd.DataFrame({"prediction": np.where(leads >= 0, "left", "right"), **chances})

    def evaluate(self, batches: Iterable[pd.DataFrame], *, unseen: Unseen = "refuse") -> Mapping[str, Any]:
        parts = [(self._leads(each, unseen), self.layout.outcomes(each)) for each in map(sdk.as_table, batches)]
        return scores(*map(np.concatenate, zip(*parts, strict=True)))

    def save(self, folder: sdk.Store) -> None:
        values = {"layout": self.layout.model_dump(), "column": self.column, "names": self.names, "offset": self.offset}
        arrays = {name: each for name, each in vars(self).items() if isinstance(each, np.ndarray)}
        sdk.Saved(values | {"reader": self.reader and self.reader.model_dump()}, arrays).write(folder)

    @classmethod
    def load(cls, folder: sdk.Store) -> Self:
        values, arrays = vars(sdk.Saved.read(folder)).values()
        reader = values["reader"] and sdk.Preprocessor.model_validate(values["reader"])
        kind: Any = SimulatedRewards if "truth" in arrays else Rewards
        return kind(**values | {"layout": Layout.model_validate(values["layout"]), "reader": reader}, **arrays)

    def column_types(self) -> Mapping[str, Literal["number", "text"]]:
        types: Any = self.reader.types if self.reader else {}
        types.update(
            dict.fromkeys(filter(None, [self.layout.left, self.layout.right, self.layout.winner, self.column]), "text")
        )
        return types

    def example(self) -> pd.DataFrame:
        return pd.DataFrame({self.layout.left: self.names[:2], self.layout.right: self.names[1::-1]})


@dataclass(eq=False)
class SimulatedRewards(Rewards):
    truth: np.ndarray

    def evaluate(self) -> Mapping[str, Any]:  # type: ignore[override]
        """How far the learned rewards are from the simulator's."""
        return {"reward_error": float(np.std(self.rewards - self.truth))}


def scores(leads: np.ndarray, outcomes: np.ndarray) -> dict[str, float]:
    """A tie is half a win for each side. The accuracy is that of the other rows, in which no lead counts half."""
    decided = outcomes != 0.5
    right = (1 + np.sign(leads.round(12)) * np.sign(outcomes - 0.5))[decided] / 2
    return {"log_loss": float(log_losses(leads, outcomes).mean())} | (
        {"accuracy": float(right.mean())} if decided.any() else {}
    )

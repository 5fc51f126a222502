"""How a table holds its comparisons: which columns name the items, and how the winner is written."""

import difflib
from collections.abc import Sequence
from typing import Self

import numpy as np
import pandas as pd
from pydantic import BaseModel

from raykiln import sdk
from raykiln.kinds.preferences.settings import Comparisons

_TIES = ("tie", "draw", "equal", "both", "neither", "same", "0.5", "tie (bothbad)", "both_bad")
_SIDES = (("left", "a", "first", "model_a", "model a"), ("right", "b", "second", "model_b", "model b"))
_SHARE = r"^(0\.\d+|\d\.?\d*e-\d+)"


class Layout(BaseModel, frozen=True):
    left: str = "left"
    right: str = "right"
    winner: str | None = "winner"
    wins: tuple[str, str] | None = None
    """The user's own values for a win of the left and of the right item."""
    ties: tuple[str, ...] = _TIES

    @classmethod
    def of(cls, data: Comparisons, frame: pd.DataFrame) -> Self:
        winner, wins = None if data.winner == "none" else data.winner, None
        ties = (sdk.word(data.tie),) if data.tie else _TIES
        if data.left_wins and winner:
            left, counts = sdk.word(data.left_wins), pd.Series(sdk.words(frame, winner)).value_counts()
            others = counts.index.drop([left, *ties], errors="ignore")
            opposite = {"0": "1", "1": "0"}.get(left)
            if opposite and others.str.fullmatch(f"{_SHARE}|{opposite}").all():
                others = pd.Index([opposite if opposite not in ties else "right"])
            elif left not in counts or len(others) != 1:
                problem = f"{winner!r} has the values {', '.join(counts.index[:6])}, and needs {left} and one other."
                raise sdk.InputError.at("data.left_wins", f"{problem} If a third is a tie, name it in data.tie.")
            wins = left, others[0]
        return cls(left=data.left, right=data.right, winner=winner, wins=wins, ties=ties)

    def outcomes(self, frame: pd.DataFrame) -> np.ndarray:
        """The left item's share of each win: 1, 0, 0.5 for a tie, or a fraction that the cell gives."""
        if self.winner is None:
            return np.ones(len(frame))
        cells, words, columns = sdk.labels(frame, self.winner), sdk.words(frame, self.winner), (self.left, self.right)
        usual = [[*each, name.casefold()] for each, name in zip(_SIDES, columns, strict=True)]
        won = np.array([np.isin(words, each) for each in self.wins or usual])
        by_name = np.array([cells == sdk.labels(frame, name) for name in columns])
        if not self.wins:  # An item may be called A or B. Where a cell could be either, the commoner way holds.
            usual_way, other_way = (by_name, won) if by_name.any(0).sum() >= won.any(0).sum() else (won, by_name)
            won = np.where(usual_way.any(0), usual_way, other_way)
        found = np.where(won.any(0) | np.isin(words, self.ties), (1.0 + won[0] - won[1]) / 2, np.nan)
        # A bare fraction could be either item's share, until `wins` says which item 1 stands for.
        pattern = f"{_SHARE}$" if self.wins in (("0", "1"), ("1", "0")) else f"{_SHARE} left$"
        shares = pd.Series(words[rest := np.isnan(found)], dtype=object).str.extract(pattern)[0].to_numpy(float)
        found[rest] = 1 - shares if self.wins == ("0", "1") else shares
        advice = "Write left, right or tie, or the winner's name. For codes, set data.left_wins and data.tie."
        sdk.refuse_cells(frame, self.winner, ~(found <= 1), advice)
        return found


def as_winner(outcome: float) -> str:
    return {1.0: "left", 0.5: "tie", 0.0: "right"}.get(outcome, f"{outcome!r} left")


def places_of(frame: pd.DataFrame, column: str, names: Sequence[str], advice: str | None) -> np.ndarray:
    """Each cell's place in `names`. One that has none is refused with the `advice`, or without that is -1."""
    places = pd.Index(names).get_indexer(cells := sdk.labels(frame, column))
    if advice and (places < 0).any():
        near = "".join(
            f" Did you mean {each!r}?" for each in difflib.get_close_matches(cells[places.argmin()], names, 1)
        )
        sdk.refuse_cells(frame, column, places < 0, advice + near)
    return places

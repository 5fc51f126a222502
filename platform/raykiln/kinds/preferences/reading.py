"""Read comparisons, and the items that they name."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from pydantic import BaseModel
from scipy import sparse

from raykiln import sdk
from raykiln.kinds.preferences.settings import MOST_ITEMS, Comparisons, PreferencesJob

_TIES = ("tie", "draw", "equal", "both", "neither", "same", "0.5", "tie (bothbad)", "both_bad")
_SIDES = (("left", "a", "first", "model_a", "model a"), ("right", "b", "second", "model_b", "model b"))
_FEWEST_ROWS, _ENOUGH_PAIRS, FOLDS = 10, 50, 5


class Layout(BaseModel, frozen=True):
    """The columns of a table of comparisons, as a model remembers them."""

    left: str = "left"
    right: str = "right"
    winner: str | None = "winner"
    wins: tuple[str, str] | None = None
    """The user's own values for a win of the left and of the right item."""

    def outcomes(self, frame: pd.DataFrame) -> np.ndarray:
        """1 if the left item won, 0 if the right one did, and 0.5 for a tie."""
        if self.winner is None:
            return np.ones(len(frame))
        cells, columns = sdk.labels(frame, self.winner), (self.left, self.right)
        words = _words(cells)
        by_name = np.array([cells == sdk.labels(frame, name) for name in columns])
        sides = (
            [[each] for each in self.wins]
            if self.wins
            else [[*each, name.casefold()] for each, name in zip(_SIDES, columns, strict=True)]
        )
        by_word, is_tie = np.array([np.isin(words, each) for each in sides]), np.isin(words, _TIES)
        # One way holds for all the rows, as an item may be called A or B.
        won = by_name if not self.wins and by_name.any(0).sum() >= by_word.any(0).sum() else by_word
        advice = "Write left, right or tie, or the winner's name. For a code such as 1, set data.left_wins."
        sdk.refuse_cells(frame, self.winner, ~(won.any(0) | is_tie), advice)
        return (1.0 + won[0] - won[1]) / 2


def _words(cells: Any) -> np.ndarray:
    codes, distinct = pd.factorize(np.asarray(cells, object))
    return np.array([each.casefold().removesuffix(".0") for each in distinct], object)[codes]


@dataclass(frozen=True)
class Items:
    names: list[str]
    features: np.ndarray
    """A row for each item: its standardised features, or a 1 in a column of its own."""
    reader: sdk.Preprocessor | None = None
    rows: list[dict[str, Any]] | None = None
    """As a judge gets them."""
    column: str = "item"

    def differences(self, pairs: np.ndarray) -> Any:
        features = self.features if self.reader else sparse.csr_array(self.features)
        return features[pairs[:, 0]] - features[pairs[:, 1]]


@dataclass(frozen=True)
class History:
    layout: Layout
    items: Items
    pairs: np.ndarray
    outcomes: np.ndarray
    groups: np.ndarray
    """Rows with the same number are held out together."""


def places_of(frame: pd.DataFrame, column: str, names: Sequence[str], advice: str | None) -> np.ndarray:
    """Each cell's place in `names`. One that has none is refused with the `advice`, or without that is -1."""
    places = pd.Index(names).get_indexer(cells := sdk.labels(frame, column))
    if advice and (places < 0).any():
        sdk.refuse_cells(frame, column, places < 0, f"{advice} {sdk.suggest(cells[places.argmin()], names)}")
    return places


def _require_count(count: int, key: str) -> None:
    if not 2 <= count <= MOST_ITEMS:
        raise sdk.InputError.at(key, f"has {count:,} items. Give from 2 to {MOST_ITEMS:,}.")


def _read_items(data: Comparisons) -> Items:
    paths = sdk.match_files(data.items, "data.items")
    column = data.item or sdk.column_names(paths[0], data, "data.items")[0]
    frame = sdk.read_table(paths, data, types={column: "text"}, key="data.items")
    with sdk.blaming("data.items"):
        names = sdk.labels(frame, column)
        sdk.refuse_cells(
            frame,
            column,
            pd.Index(names).duplicated(),
            "An earlier row has that name. Give each item its own, or set data.item.",
        )
        _require_count(len(names), "data.items")
        wanted = [each for each in frame if each != column] if data.features is None else data.features
        reader = sdk.Preprocessor.fit(frame, wanted, (), data.categorical, data.missing, allow_none=not data.features)
    rows = frame.astype(object).where(frame.notna(), None).to_dict("records")
    features = reader.x(frame) if reader.inputs else np.eye(len(names))
    return Items(list(names), features, reader if reader.inputs else None, rows, column)


def _layout(data: Comparisons, frame: pd.DataFrame) -> Layout:
    layout = Layout(left=data.left, right=data.right, winner=None if data.winner == "none" else data.winner)
    if data.left_wins is None or layout.winner is None:
        return layout
    [left], counts = _words([data.left_wins]), pd.Series(_words(sdk.labels(frame, layout.winner))).value_counts()
    if left not in counts or len(others := counts.drop([left, *_TIES], errors="ignore")) != 1:
        problem = f"{layout.winner!r} has the values {', '.join(counts.index[:6])}."
        raise sdk.InputError.at(
            "data.left_wins", f"{problem} It needs {left}, one other, and for a tie the word tie or 0.5."
        )
    return layout.model_copy(update={"wins": (left, others.index[0])})


def preflight(job: PreferencesJob, workers: int, cache: sdk.Store) -> sdk.Prepared:
    if (data := job.data) is None:
        return sdk.Prepared(sdk.Plan({"rounds": job.round_count}))
    items = _read_items(data) if data.items else None
    warnings = items.reader.warnings if items and items.reader else ()
    if job.judge and items:
        if not callable(sdk.import_named(job.judge, "judge")):
            raise sdk.InputError.at("judge", "is not a function. Name one that takes two items.")
        return sdk.Prepared(sdk.Plan({"rounds": job.round_count, "items": len(items.names)}, warnings), data=items)

    types: dict[str, Any] = {name: "text" for [name] in data.named_columns().values()}
    frame = sdk.read_table(
        sdk.match_files(data.files, "data.files"), data, columns=types, types=types, key="data.files"
    )
    if len(frame) < _FEWEST_ROWS:
        raise sdk.InputError.at(
            "data.files", f"{sdk.origin(frame)} has {len(frame)} comparisons. Give {_FEWEST_ROWS} or more."
        )
    if items is None:
        names = sorted({*sdk.labels(frame, data.left), *sdk.labels(frame, data.right)})
        _require_count(len(names), "data.files")
        items = Items(names, np.eye(len(names)))
    pairs = np.column_stack(
        [places_of(frame, each, items.names, "Add it to data.items.") for each in (data.left, data.right)]
    )
    outcomes = (layout := _layout(data, frame)).outcomes(frame)
    if (outcomes == 0.5).all():
        raise sdk.InputError.at(
            "data.winner",
            f"every comparison in {sdk.origin(frame)} is a tie, so there is nothing to learn. Check the column.",
        )
    groups = pd.factorize(sdk.labels(frame, data.group) if data.group else np.sort(pairs) @ [MOST_ITEMS, 1])[0]
    if (
        not data.group and groups.max() < _ENOUGH_PAIRS
    ):  # Among a few items, a pair that is left out is a large part of all.
        groups = np.arange(len(frame))
    if groups.max() + 1 < FOLDS:
        raise sdk.InputError.at(
            "data.group", f"has {groups.max() + 1} values, and {FOLDS} folds need as many. Remove it."
        )
    facts = {
        "comparisons": len(frame),
        "ties": int(np.sum(outcomes == 0.5)),
        "items": len(items.names),
        "features": items.features.shape[1],
    }
    history = History(layout, replace(items, rows=None), pairs, outcomes, groups)
    return sdk.Prepared(sdk.Plan(facts, warnings), data=history)

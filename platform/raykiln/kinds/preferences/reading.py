"""Read comparisons, and the items that they name."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from raykiln import sdk
from raykiln.kinds.preferences.layout import Layout, places_of
from raykiln.kinds.preferences.settings import MOST_ITEMS, Comparisons, PreferencesJob

_FEWEST_ROWS, _ENOUGH_PAIRS, FOLDS = 10, 50, 5


@dataclass(frozen=True)
class Items:
    names: list[str]
    described: np.ndarray | None = None
    """A row of features for each."""
    reader: sdk.Preprocessor | None = None
    rows: list[dict[str, Any]] = field(default_factory=list)
    """As a judge gets them."""
    column: str = "item"

    def features(self, own: float) -> Any:
        """Sparse: those that describe an item, and then `own` in a column of its own. Without the former, that is 1."""
        apart = sparse.eye_array(len(self.names), format="csr")
        if self.described is None:
            return apart
        return sparse.hstack([sparse.csr_array(self.described), *[own * apart] * bool(own)], format="csr")


@dataclass(frozen=True)
class History:
    items: Items
    layout: Layout = field(default_factory=Layout)
    pairs: np.ndarray = field(default_factory=lambda: np.zeros((0, 2), int))
    outcomes: np.ndarray = field(default_factory=lambda: np.zeros(0))
    groups: np.ndarray = field(default_factory=lambda: np.zeros(0, int))
    """Rows with the same number share a fold."""


def _require_count(count: int, key: str) -> None:
    if not 2 <= count <= MOST_ITEMS:
        raise sdk.InputError.at(key, f"has {count:,} items. Give from 2 to {MOST_ITEMS:,}.")


def _read_items(data: Comparisons) -> Items:
    paths = sdk.match_files(data.items, "data.items")
    header = sdk.column_names(paths[0], data, "data.items")
    column = data.item or next(iter(header), "item")
    frame = sdk.read_table(paths, data, types={column: "text"}, key="data.items")
    with sdk.blaming("data.items"):
        names, advice = sdk.labels(frame, column), "An earlier row has it. Give each item a name, or set data.item."
        sdk.refuse_cells(frame, column, pd.Index(names).duplicated(), advice)
        _require_count(len(names), "data.items")
        wanted = [each for each in header if each != column] if data.features is None else data.features
        reader = sdk.Preprocessor.fit(frame, wanted, (), data.categorical, data.missing, allow_none=not data.features)
    rows = frame.astype(object).where(frame.notna(), None).to_dict("records")
    items = Items(list(names), rows=rows, column=column)
    return replace(items, described=reader.x(frame), reader=reader) if reader.inputs else items


def _read_history(data: Comparisons, items: Items | None) -> History:
    types: dict[str, Any] = {name: "text" for [name] in data.named_columns().values()}
    paths, sides = sdk.match_files(data.files, "data.files"), (data.left, data.right)
    frame = sdk.read_table(paths, data, columns=types, types=types, key="data.files")
    if len(frame) < _FEWEST_ROWS:
        raise sdk.InputError.at("data.files", f"{paths[0]} has {len(frame)} comparisons. Give {_FEWEST_ROWS} or more.")
    items = items or Items(sorted({name for each in sides for name in sdk.labels(frame, each)}))
    _require_count(len(items.names), "data.files")
    advice = f"The column {items.column!r} of data.items lacks it. Add it, or name the right column in data.item."
    pairs = np.column_stack([places_of(frame, each, items.names, advice) for each in sides])
    if ((outcomes := (layout := Layout.of(data, frame)).outcomes(frame)) == 0.5).all():
        raise sdk.InputError.at("data.winner", f"every comparison in {paths[0]} is a tie. Check the column.")
    groups = pd.factorize(sdk.labels(frame, data.group) if data.group else np.sort(pairs) @ [MOST_ITEMS, 1])[0]
    if not data.group and groups.max() < _ENOUGH_PAIRS:  # Among a few items, one pair is a large part of all.
        groups = np.arange(len(frame))
    if groups.max() + 1 < FOLDS:
        raise sdk.InputError.at("data.group", f"has {groups.max() + 1} values, for {FOLDS} folds. Remove it.")
    return History(items, layout, pairs, outcomes, groups)


def preflight(job: PreferencesJob, workers: int, cache: sdk.Store) -> sdk.Prepared:
    facts = {"rounds": job.round_count} if job.is_online else {}
    if (data := job.data) is None:
        return sdk.Prepared(sdk.Plan(facts))
    if job.judge and not callable(sdk.import_named(job.judge, "judge")):
        raise sdk.InputError.at("judge", "is not a function. Name one that takes two items.")
    items = _read_items(data) if data.items else None
    history = History(items) if items and not data.files else _read_history(data, items)
    facts |= {"comparisons": len(history.pairs), "ties": int(np.sum(history.outcomes == 0.5))}
    warnings = items.reader.warnings if items and items.reader else ()
    warnings += sdk.Preprocessor.of_classes(history.items.column if items else data.left, history.items.names).warnings
    return sdk.Prepared(sdk.Plan(facts | {"items": len(history.items.names)}, warnings), data=history)

"""A job's tables, read and made ready for a model: its training, validation and test rows."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from raykiln.data.checking import table_files
from raykiln.data.columns import Floats, as_numbers, labels, origin, place, require_columns
from raykiln.data.header import UNNAMED
from raykiln.data.preprocessing import Categories, Preprocessor, fit_target
from raykiln.data.reading import read_table
from raykiln.data.settings import PredictiveData, TableFiles
from raykiln.errors import InputError

FEWEST_ROWS = 10


@dataclass(frozen=True)
class Split:
    frame: pd.DataFrame
    preprocessor: Preprocessor

    def __len__(self) -> int:
        return len(self.frame)

    @functools.cached_property
    def x(self) -> Floats:
        return self.preprocessor.x(self.frame)

    @functools.cached_property
    def y(self) -> NDArray[Any]:
        return self.preprocessor.y(self.frame)


@dataclass(frozen=True)
class Splits:
    train: Split
    val: Split
    test: Split | None
    preprocessor: Preprocessor
    warnings: tuple[str, ...]
    reserved: Split | None = None
    """Rows of the training files that were set aside before anything was fitted."""

    def scores(self, predict: Callable[[Floats], Any]) -> dict[str, float]:
        """`val_<metric>`, and `test_<metric>` if there are test rows. `predict(x)` gives a model's outputs."""
        scores: dict[str, float] = {}
        for prefix, split in (("val_", self.val), ("test_", self.test)):
            if split is not None:
                scores |= self.preprocessor.scores(split.frame, predict(split.x), prefix)
        return scores


def load_files(data: TableFiles) -> pd.DataFrame:
    paths = table_files(data)["files"]
    frame = read_table(paths, data, columns=data.used_columns(), key="data.files")
    if not len(frame):
        raise InputError.at("data.files", f"{paths[0]} has a header and no rows. Give a table that has some.")
    return frame


def load_splits(data: PredictiveData, reserve: float = 0) -> Splits:
    """The split does not depend on the job's seed, so that runs with different seeds are scored on the same rows."""
    files, warnings = table_files(data), list[str]()
    frame = read_table(files["train"], data, columns=data.used_columns(), key="data.train")
    frame = _with_targets(frame, data, "train", warnings)
    if len(frame) < FEWEST_ROWS:
        problem = f"has {len(frame)} rows with a target, and a model needs at least {FEWEST_ROWS}. Add rows."
        raise InputError.at("data.train", f"{files['train'][0]} {problem}")
    inputs, frames = data.inputs or _default_inputs(frame, data, warnings), {"train": frame}
    for name, share in (("reserved", reserve), ("val", 0 if data.val else data.val_fraction)):
        if share:
            frames["train"], frames[name] = _split(frames["train"], data, share)
    preprocessor = Preprocessor.fit(frames["train"], inputs, data.target, data.categorical, data.missing)
    for name in ("val", "test"):
        if name in files:
            columns, key = [*preprocessor.inputs, *data.target], f"data.{name}"
            held_out = read_table(files[name], data, columns=columns, types=preprocessor.types, key=key)
            frames[name] = _with_targets(held_out, data, name, warnings)
            if not len(frames[name]):
                raise InputError.at(key, f"{files[name][0]} has no rows with a target. Give some, or remove it.")
    splits = {name: Split(each, preprocessor) for name, each in frames.items()}
    for split in splits.values():
        _ = split.x, split.y  # A wrong cell is named now, and not after training.
    warnings += [*preprocessor.warnings, *(each for name in files if name != "train" for each in _unseen(splits[name]))]
    return Splits(
        splits["train"], splits["val"], splits.get("test"), preprocessor, tuple(warnings), splits.get("reserved")
    )


def _default_inputs(frame: pd.DataFrame, data: PredictiveData, warnings: list[str]) -> list[str]:
    if unnamed := [name for name in frame.columns if name.startswith(UNNAMED) and name not in data.target]:
        problem = f"A column of {origin(frame)} has no name, as row numbers do, and is left out."
        warnings.append(f"{problem} To use it, list it in data.inputs as {unnamed[0]!r}.")
    inputs = [name for name in frame.columns if name not in (*data.target, data.group, *unnamed)]
    for name in inputs:
        if pd.api.types.is_integer_dtype(frame[name]) and (np.diff(as_numbers(frame[name])[0]) == 1).all():
            advice = "If it is only an id, name the other columns in data.inputs."
            warnings.append(f"{name!r} counts the rows, and is an input. {advice}")
    return inputs


def _with_targets(frame: pd.DataFrame, data: PredictiveData, name: str, warnings: list[str]) -> pd.DataFrame:
    require_columns(frame, data.target)
    empty = np.zeros(len(frame), bool)
    for target in data.target:
        if pd.api.types.is_numeric_dtype(frame[target]):
            empty |= np.isnan(as_numbers(frame[target])[0])
        else:
            empty |= labels(frame, target, allow_empty=True) == ""
    if empty.any():
        count, first = f"{empty.sum():,} of the {len(frame):,} rows of data.{name}", place(frame, int(empty.argmax()))
        warnings.append(f"The target is empty in {count}, which are left out. The first is {first}.")
    return frame[~empty] if empty.any() else frame


def _split(frame: pd.DataFrame, data: PredictiveData, share: float) -> tuple[pd.DataFrame, pd.DataFrame]:
    name = data.target[0]
    target = fit_target(frame, name, name in data.categorical, [], alone=len(data.target) == 1)
    classes = target.codes(frame) if isinstance(target, Categories) else None
    groups = labels(frame, data.group) if data.group else None
    held_out = hold_out(len(frame), share, strata=classes, groups=groups)
    if not held_out.any():
        key, what = ("data.group", "groups") if data.group else ("data.train", "rows of each class")
        advice = "Add more." if data.group or data.val else "Add more, or give data.val."
        raise InputError.at(key, f"there are too few {what} to hold any out. {advice}")
    return frame[~held_out], frame[held_out]


def hold_out(rows: int, fraction: float, *, strata: Any = None, groups: Any = None, seed: int = 0) -> NDArray[np.bool_]:
    """Choose about `fraction` of the rows at random, and return which they are.

    `strata` and `groups` have a label for each row. Each stratum gives its share, and always keeps a row back. The rows
    of a group stay together; it is then `fraction` of the groups, each in the stratum of its rarest row.
    """
    group = np.arange(rows) if groups is None else np.unique(np.asarray(groups), return_inverse=True)[1]
    _, stratum, sizes = np.unique(np.zeros(rows) if strata is None else strata, return_inverse=True, return_counts=True)
    rarity = np.argsort(np.argsort(sizes, kind="stable"))[stratum]
    group_stratum = np.full(group.max(initial=-1) + 1, len(sizes))
    np.minimum.at(group_stratum, group, rarity)
    order, chosen = np.random.default_rng(seed).permutation(len(group_stratum)), np.zeros(len(group_stratum), bool)
    for each in range(len(sizes)):
        members = order[group_stratum[order] == each]
        chosen[members[: min(max(round(fraction * len(members)), 1), len(members) - 1)]] = True
    # A group may hold rows of several strata, and so have taken all of one.
    for each in range(len(sizes)):
        if chosen[holders := group[stratum == each]].all():
            chosen[holders[0]] = False
    return chosen[group]


def _unseen(split: Split) -> list[str]:
    """Many categories that training never saw are more often another spelling than new ones."""
    warnings = []
    for column in split.preprocessor.input_columns:
        if isinstance(column, Categories) and (unseen := column.codes(split.frame) < 0).mean() > 0.5:
            first = int(unseen.argmax())
            example = f"{labels(split.frame, column.name, allow_empty=True)[first]!r} at {place(split.frame, first)}"
            warnings.append(f"{unseen.mean():.0%} of {column.name!r} is categories that the model lacks, as {example}.")
    return warnings

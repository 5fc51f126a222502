"""A study's rows: read, checked, and cut into folds."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from pydantic import BaseModel

from raykiln import sdk
from raykiln.kinds.causal.ate.settings import AteJob

_YES = ("1", "true", "yes", "y", "t", "treated", "treatment", "exposed")
_NO = ("0", "-1", "false", "no", "n", "f", "untreated", "control", "placebo", "unexposed")
_FEWEST_IN_AN_ARM, _FEW_GROUPS = 10, 30


class Roles(BaseModel, frozen=True):
    """What each column is, as a model remembers it."""

    treatment: str
    arms: tuple[str, str]
    """The untreated rows' value, and the treated ones'."""
    outcome: str
    outcomes: tuple[str, str] | None
    """The words for 0 and 1, unless it is numbers."""
    covariates: sdk.Preprocessor
    """Of all the rows. Only the columns' names and types are taken from it: each fold fits its own."""
    text: list[str]
    images: list[str]
    group: str | None

    def treated(self, frame: pd.DataFrame) -> np.ndarray:
        return _flags(frame, self.treatment, self.arms)

    def y(self, frame: pd.DataFrame) -> np.ndarray:
        return (
            1.0 * _flags(frame, self.outcome, self.outcomes)
            if self.outcomes
            else sdk.numbers(frame, [self.outcome])[:, 0]
        )

    def groups(self, frame: pd.DataFrame) -> np.ndarray | None:
        return pd.factorize(sdk.labels(frame, self.group), sort=True)[0] if self.group else None


@dataclass(frozen=True)
class Sample:
    frame: pd.DataFrame
    roles: Roles


def _words(frame: pd.DataFrame, name: str) -> np.ndarray:
    """So that Yes and yes are one value, and 1 and 1.0."""
    codes, distinct = pd.factorize(sdk.labels(frame, name))
    return np.array([_word(each) for each in distinct], object)[codes]


def _word(label: str) -> str:
    return label.casefold().removesuffix(".0")


def _flags(frame: pd.DataFrame, name: str, values: tuple[str, str]) -> np.ndarray:
    words = _words(frame, name)
    sdk.refuse_cells(frame, name, ~np.isin(words, values), f"Write {values[0]!r} or {values[1]!r}, or remove the row.")
    return words == values[1]


def _two_values(frame: pd.DataFrame, name: str, key: str, yes: str | None, advice: str) -> tuple[str, str]:
    words = _words(frame, name)
    values = pd.Series(words).value_counts().index.tolist()
    if len(values) < 2:
        problem = f"{name!r} is {values[0]!r} in every row of {sdk.origin(frame)}, so there is nothing to compare."
        raise sdk.InputError.at(f"data.{key}", f"{problem} Check the column and the files.")
    with sdk.blaming(f"data.{key}"):
        fix = f"The {key} has two values, here {values[0]!r} and {values[1]!r}. Correct the cell, or remove the row."
        sdk.refuse_cells(frame, name, ~np.isin(words, values[:2]), fix)
    for no, one in (values, values[::-1]):
        if one == _word(yes) if yes else one in _YES and no in _NO:
            return no, one
    raise sdk.InputError.at(
        "data.treated" if yes else f"data.{key}", f"{name!r} has the values {values[0]!r} and {values[1]!r}. {advice}"
    )


def image_files(frame: pd.DataFrame, name: str) -> list[Path | None]:
    """A path starts at the folder of its row's table, or for a caller's own frame at the current one."""
    tables = frame.index.get_level_values(0) if frame.index.nlevels == 2 else [""] * len(frame)
    cells = zip(tables, sdk.labels(frame, name, allow_empty=True), strict=True)
    files = [
        Path(os.path.abspath(Path(table).parent / cell.replace("\\", "/"))) if cell else None for table, cell in cells
    ]
    missing = np.array([bool(each) and not os.path.isfile(each or "") for each in files])
    sdk.refuse_cells(frame, name, missing, "There is no such file. A path starts at the table's folder.")
    return files


def preflight(job: AteJob, workers: int, cache: sdk.Store) -> sdk.Prepared:
    data, frame = job.data, sdk.prepare_tables(job, workers, cache).data
    arms = _two_values(
        frame, data.treatment, "treatment", data.treated, "Set data.treated to the one that means treated."
    )
    outcomes = None
    if pd.api.types.is_bool_dtype(frame[data.outcome]) or sdk.as_numbers(frame[data.outcome])[1].all():
        outcomes = _two_values(frame, data.outcome, "outcome", None, "Write them as 0 and 1, or as no and yes.")
    covariates = sdk.Preprocessor.fit(frame, data.covariates or [], (), data.categorical, data.missing, allow_none=True)
    for name in set(data.covariates or ()) - set(covariates.inputs):
        if frame[name].nunique(dropna=False) > 1:  # Leaving a confounder out would bias the estimate.
            problem = f"{name!r} holds no numbers, no dates like 2024-01-31 and no categories that recur."
            raise sdk.InputError.at(
                "data.covariates", f"{problem} If it is free text, move it to data.text. If it is an id, to data.group."
            )
    named = data.model_dump(include={"treatment", "outcome", "text", "images", "group"})
    roles = Roles(arms=arms, outcomes=outcomes, covariates=covariates, **named)
    treated, groups = roles.treated(frame), roles.groups(frame)
    if not np.ptp(roles.y(frame)):
        problem = f"{data.outcome!r} is the same in every row of {sdk.origin(frame)}, so nothing changes it."
        raise sdk.InputError.at("data.outcome", f"{problem} Check the column and the files.")
    for key, name in ((key, name) for key in ("text", "images") for name in getattr(data, key)):
        if not any(sdk.labels(frame, name, allow_empty=True) if key == "text" else image_files(frame, name)):
            raise sdk.InputError.at(f"data.{key}", f"{name!r} is empty in every row. Fill it in, or remove it.")
    units, fewest = np.arange(len(frame)) if groups is None else groups, max(_FEWEST_IN_AN_ARM, job.folds)
    for arm, rows in (("treated", treated), ("untreated", ~treated)):
        if (count := len(np.unique(units[rows]))) < fewest:
            problem = f"{sdk.origin(frame)} has {count} {arm} {'groups' if data.group else 'rows'}, and {job.folds} folds need {fewest}."
            raise sdk.InputError.at("data.files", f"{problem} Add more.")
    facts = {"rows": len(frame), "treated_rows": int(treated.sum()), "treated_value": arms[1], "learners": job.learners}
    facts |= {} if groups is None else {"groups": int(groups.max()) + 1}
    few = [f"With under {_FEW_GROUPS} groups, the clustered error is rough."] * (
        facts.get("groups", _FEW_GROUPS) < _FEW_GROUPS
    )  # type: ignore[operator]
    return sdk.Prepared(sdk.Plan(facts, (*covariates.warnings, *few)), data=Sample(frame, roles))


def folds_of(treated: np.ndarray, groups: np.ndarray, folds: int, seed: Sequence[int]) -> np.ndarray:
    """Each row's fold. Groups are dealt out like cards, in the order of their treated share, so each fold has both arms."""
    share: Any = np.bincount(groups, treated) / np.bincount(groups)
    order = np.lexsort((np.random.default_rng(seed).random(len(share)), np.ceil(share) + np.floor(share)))
    return (np.argsort(order) % folds)[groups]

"""Read a study's rows, and refuse those from which no honest estimate can come."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from raykiln import sdk
from raykiln.kinds.causal.ate.roles import NO, YES, Roles, image_files
from raykiln.kinds.causal.ate.settings import AteJob, StudyData

FEWEST_IN_AN_ARM = 10
_FEW_GROUPS, _MOST_CATEGORIES, _MOST_UNADJUSTED = 30, 500, 0.1


class Study(NamedTuple):
    frame: pd.DataFrame
    roles: Roles


def _two_values(frame: pd.DataFrame, data: StudyData, key: str, key_of_yes: str) -> tuple[str, str]:
    """The column's values for no and for yes."""
    name, yes = getattr(data, key), getattr(data, key_of_yes)
    values = pd.Series(words := sdk.words(frame, name)).value_counts().index.tolist()
    if len(values) < 2:
        problem = f"{name!r} is {values[0]!r} in every row of {sdk.origin(frame)}, so there is nothing to compare."
        raise sdk.InputError.at(f"data.{key}", f"{problem} Check the column and the files.")
    both = f"{values[0]!r} and {values[1]!r}"
    with sdk.blaming(f"data.{key}"):
        advice = f"Only two values can be compared, such as {both}. Correct the others, or leave their rows out."
        sdk.refuse_cells(frame, name, ~np.isin(words, values[:2]), advice)
    for no, one in (values, values[::-1]):
        if one == sdk.word(yes) if yes else one in YES and no in NO:
            return no, one
    advice = f"Set data.{key_of_yes} to the one that counts as yes."
    raise sdk.InputError.at(f"data.{key_of_yes if yes else key}", f"{name!r} has the values {both}. {advice}")


def _covariates(frame: pd.DataFrame, data: StudyData) -> sdk.Preprocessor:
    """A predictor may leave a column out with a warning. Here that, or a part of it, would bias the estimate."""
    names = data.covariates or []
    covariates = sdk.Preprocessor.fit(
        frame, names, (), data.categorical, data.missing, allow_none=True, most_categories=_MOST_CATEGORIES
    )
    read: dict[str, Any] = {each.name: each for each in covariates.input_columns}
    for name in (each for each in names if frame[each].nunique(dropna=False) > 1):
        if (column := read.get(name)) and column.type != "category":
            continue
        if column and name not in data.categorical and (amount := column.amount()):
            problem = f"{name!r} has amounts such as {amount!r}, which would be read as categories."
            raise sdk.InputError.at("data.covariates", f"{problem} Write them as plain numbers.")
        codes = column.codes(frame) if column else np.full(len(frame), -1)
        if (share := np.mean((codes < 0) | (np.bincount(codes + 1)[codes + 1] < 2))) > _MOST_UNADJUSTED:
            problem = f"{name!r} cannot be adjusted for in {share:.0%} of the rows, whose cells are no numbers, no "
            problem += f"dates like 2024-01-31, and none of up to {_MOST_CATEGORIES} categories that recur."
            advice = "If it is free text, move it to data.text. If it is an id, to data.group. Else merge its values."
            raise sdk.InputError.at("data.covariates", f"{problem} {advice}")
    return covariates


def _roles(frame: pd.DataFrame, data: StudyData) -> Roles:
    arms, (amounts, is_word) = _two_values(frame, data, "treatment", "treated"), sdk.as_numbers(frame[data.outcome])
    in_words = pd.api.types.is_bool_dtype(frame[data.outcome]) or (is_word.any() and np.isnan(amounts).all())
    outcomes = _two_values(frame, data, "outcome", "outcome_value") if in_words or data.outcome_value else None
    for key, cells in (
        ("text", lambda name: sdk.labels(frame, name, allow_empty=True)),
        ("images", lambda name: image_files(frame, name)),
    ):
        if empty := [name for name in getattr(data, key) if not any(cells(name))]:
            raise sdk.InputError.at(f"data.{key}", f"{empty[0]!r} is empty in every row. Fill it in, or remove it.")
    named = data.model_dump(include={"treatment", "outcome", "text", "images", "group"})
    return Roles(arms=arms, outcomes=outcomes, covariates=_covariates(frame, data), **named)


def require_both_arms(frame: pd.DataFrame, roles: Roles, fewest: int) -> None:
    treated, groups = roles.treated(frame), roles.groups(frame)
    for arm, rows in (("treated", treated), ("untreated", ~treated)):
        if (count := len(np.unique(groups[rows]))) < fewest:
            found = f"{sdk.origin(frame)} has {count} {arm} {'groups' if roles.group else 'rows'}"
            raise sdk.InputError(f"{found}, and an estimate needs {fewest}. Add more.")


def preflight(job: AteJob, workers: int, cache: sdk.Store) -> sdk.Prepared:
    roles = _roles(frame := sdk.prepare_tables(job, workers, cache).data, job.data)
    if not np.ptp(roles.y(frame)):
        problem = f"{roles.outcome!r} is the same in every row of {sdk.origin(frame)}, so nothing changes it."
        raise sdk.InputError.at("data.outcome", f"{problem} Check the column and the files.")
    with sdk.blaming("data.files"):
        require_both_arms(frame, roles, max(FEWEST_IN_AN_ARM, job.folds))
    facts: dict[str, Any] = {"rows": len(frame), "treated_rows": int(roles.treated(frame).sum())}
    facts |= {"treated_value": roles.arms[1], "learners": job.learners}
    warnings = list(roles.covariates.warnings)
    if roles.group and facts.setdefault("groups", int(roles.groups(frame).max()) + 1) < _FEW_GROUPS:
        warnings.append(f"With under {_FEW_GROUPS} groups, the clustered error is rough.")
    return sdk.Prepared(sdk.Plan(facts, tuple(warnings)), data=Study(frame, roles))

"""Which columns a flow can model, and which it only reads."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd
from pydantic import BaseModel

from raykiln import sdk
from raykiln.kinds.causal.counterfactual.kind import CounterfactualJob

_FEWEST_ROWS, _ROWS_FOR_A_COLUMN = 30, 5
_FEW_VALUES, _MOST_TIED, _NOTABLY_TIED = 10, 0.2, 0.05


class Variables(BaseModel, frozen=True):
    modelled: list[str]
    context: list[str]
    head: list[str]
    """The columns at the start of the order that are not continuous. They are read like the context."""
    reader: sdk.Preprocessor
    """Of the context and the head."""
    ranges: dict[str, tuple[float, float]]
    """Of each column of numbers, in the training rows."""
    codes: dict[str, list[float]]
    """Of those with only a few values, these."""

    @property
    def names(self) -> list[str]:
        return [*self.context, *self.head, *self.modelled]

    def arrays(self, frame: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
        """The modelled columns, and the features of the others."""
        return sdk.numbers(frame, self.modelled), self.reader.x(frame)

    def are_unlike_training(self, frame: pd.DataFrame) -> np.ndarray:
        """Whether each row has a value beyond the training rows' range, or a category that they lack."""
        found = np.zeros(len(frame), bool)
        for name, (low, high) in self.ranges.items():
            values = sdk.numbers(frame, [name], allow_empty=True)[:, 0]
            found |= (values < low) | (values > high)
            found |= ~(np.isin(values, self.codes[name]) | np.isnan(values)) if name in self.codes else False
        for column in (each for each in self.reader.input_columns if each.type == "category"):
            found |= column.codes(frame) < 0
        return found


@dataclass(frozen=True)
class Cases:
    variables: Variables
    train: pd.DataFrame
    val: pd.DataFrame


def _why_not_continuous(frame: pd.DataFrame, name: str, categorical: list[str]) -> str | None:
    """A flow must be invertible, and where many rows share a value its likelihood would grow without limit."""
    if name in categorical or pd.api.types.is_bool_dtype(frame[name]) or sdk.as_numbers(frame[name])[1].any():
        return "holds categories or dates"
    values, counts = np.unique(sdk.numbers(frame, [name]), return_counts=True)
    if len(values) <= _FEW_VALUES:
        return f"has only {len(values)} values"
    share = counts.max() / len(frame)
    return f"is {values[counts.argmax()]:g} in {share:.0%} of the rows" if share > _MOST_TIED else None


def _doubts(names: list[str], values: np.ndarray) -> Iterator[str]:
    left = np.abs(np.linalg.qr((values - values.mean(0)) / values.std(0)).R.diagonal()) / len(values) ** 0.5
    for name, column, noise in zip(names, values.T, left, strict=True):
        if noise < 1e-3:
            yield f"{name!r} follows exactly from earlier columns. It has no noise, so the likelihood means little."
        for end in (column.min(), column.max()):
            if (count := np.sum(column == end)) > max(_FEW_VALUES, _NOTABLY_TIED * len(column)):
                yield f"{name!r} stops at {end:g} in {count / len(column):.0%} of the rows. Answers may pass that."


def preflight(job: CounterfactualJob, workers: int, cache: sdk.Store) -> sdk.Prepared:
    data, frame = job.data, sdk.prepare_tables(job, workers, cache).data
    file, fewest = sdk.origin(frame), max(_FEWEST_ROWS, _ROWS_FOR_A_COLUMN * len(data.order))
    if len(frame) < fewest:
        raise sdk.InputError.at("data.files", f"{file} has {len(frame)} rows, and the model needs {fewest}. Add rows.")
    head, modelled = list[str](), list[str]()
    for name in data.order:
        if frame[name].nunique() < 2:
            raise sdk.InputError.at("data.order", f"{name!r} is the same in every row of {file}. Remove it.")
        reason = _why_not_continuous(frame, name, data.categorical)
        if reason and (modelled or name == data.order[-1]):
            advice = "If nothing in the order influences it, move it to data.context. Else leave it out."
            raise sdk.InputError.at(
                "data.order", f"In {file}, {name!r} {reason}, and only a continuous column can be an effect. {advice}"
            )
        (head if reason else modelled).append(name)

    held_out = sdk.hold_out(len(frame), data.val_fraction, groups=sdk.labels(frame, data.group) if data.group else None)
    train, given = frame[~held_out], [*data.context, *head]
    if not held_out.any() or len(train) < fewest / 2 or not np.ptp(sdk.numbers(train, modelled), axis=0).all():
        key = "data.group" if data.group else "data.val_fraction"
        raise sdk.InputError.at(key, f"leaves {len(train)} of {len(frame)} rows to train on. Change it, or add rows.")
    reader = sdk.Preprocessor.fit(train, given, (), data.categorical, data.missing, allow_none=True)
    numbers = [*(each.name for each in reader.input_columns if each.type == "number"), *modelled]
    values = sdk.numbers(train, numbers, allow_empty=True)
    distinct = {name: np.unique(each[~np.isnan(each)]) for name, each in zip(numbers, values.T, strict=True)}
    codes = {name: each.tolist() for name, each in distinct.items() if len(each) <= _FEW_VALUES and name in given}
    ranges = {name: (each[0], each[-1]) for name, each in distinct.items()}
    variables = Variables(modelled=modelled, context=data.context, head=head, reader=reader, ranges=ranges, codes=codes)
    variables.arrays(frame)  # A wrong cell is named now, and not after training.
    facts = {"train_rows": len(train), "val_rows": int(held_out.sum()), "modelled": modelled, "only_read": given}
    warnings = (*reader.warnings, *_doubts(modelled, variables.arrays(train)[0]))
    return sdk.Prepared(sdk.Plan(facts, warnings), data=Cases(variables, train, frame[held_out]))

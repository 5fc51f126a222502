"""What each column of a study is, and its values as the method takes them."""

import os
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from pydantic import BaseModel

from raykiln import sdk

YES = ("1", "true", "yes", "y", "t", "treated", "treatment", "exposed")
NO = ("0", "-1", "false", "no", "n", "f", "untreated", "control", "placebo", "unexposed")


class Roles(BaseModel, frozen=True):
    treatment: str
    arms: tuple[str, str]
    """The untreated rows' value, and the treated ones'."""
    outcome: str
    outcomes: tuple[str, str] | None
    """The words for 0 and 1, unless it is numbers."""
    covariates: sdk.Preprocessor
    """It gives the features. Each fold then scales them, and fills their empty cells, by its own training rows."""
    text: list[str]
    images: list[str]
    group: str | None

    def treated(self, frame: pd.DataFrame) -> np.ndarray:
        return _flags(frame, self.treatment, self.arms)

    def y(self, frame: pd.DataFrame) -> np.ndarray:
        if self.outcomes:
            return 1.0 * _flags(frame, self.outcome, self.outcomes)
        return sdk.numbers(frame, [self.outcome])[:, 0]

    def x(self, frame: pd.DataFrame) -> np.ndarray:
        """With NaN for an empty number. Without covariates it is one column of zeros."""
        x = self.covariates.x(frame) if self.covariates.inputs else np.zeros((len(frame), 1))
        for column, first in self._numbers():
            if column.marks_empty:
                x[x[:, first + 1] == 1, first] = np.nan
        return x

    def amounts(self) -> list[int]:
        """The features that are numbers or dates."""
        return [first for _, first in self._numbers()]

    def _numbers(self) -> list[tuple[Any, int]]:
        columns = self.covariates.input_columns
        firsts = np.cumsum([0, *(len(each.features) for each in columns)])
        return [(each, int(first)) for each, first in zip(columns, firsts, strict=False) if each.type != "category"]

    def groups(self, frame: pd.DataFrame) -> np.ndarray:
        """Whole numbers from 0. Without a column of groups, each row is one."""
        return pd.factorize(sdk.labels(frame, self.group), sort=True)[0] if self.group else np.arange(len(frame))


def _flags(frame: pd.DataFrame, name: str, values: tuple[str, str]) -> np.ndarray:
    """Another file may have true and false where the study had 1 and 0."""
    words, (no, yes) = sdk.words(frame, name), (NO, YES) if values[0] in NO and values[1] in YES else zip(values)
    advice = f"Write {values[0]!r} or {values[1]!r}, or remove the row."
    sdk.refuse_cells(frame, name, ~np.isin(words, [*no, *yes]), advice)
    return np.isin(words, yes)


def image_files(frame: pd.DataFrame, name: str) -> list[Path | None]:
    """A path starts at the folder of its row's table, or for a caller's own frame at the current one."""
    tables = frame.index.get_level_values(0) if frame.index.nlevels == 2 else [""] * len(frame)
    cells = (each.replace("\\", "/") for each in sdk.labels(frame, name, allow_empty=True))
    paths = [cell and os.path.abspath(Path(table).parent / cell) for table, cell in zip(tables, cells, strict=True)]
    missing = np.array([bool(each) and not os.path.isfile(each) for each in paths])
    sdk.refuse_cells(frame, name, missing, "There is no such file. A path starts at the table's folder.")
    return [Path(each) if each else None for each in paths]

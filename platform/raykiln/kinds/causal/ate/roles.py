"""What each column of a study is, and its values as the method takes them."""

import os
from pathlib import Path

import numpy as np
import pandas as pd
from pydantic import BaseModel

from raykiln import sdk

YES = ("1", "true", "yes", "y", "t", "treated", "treatment", "exposed")
NO = ("0", "-1", "false", "no", "n", "f", "untreated", "control", "placebo", "unexposed")
MOST_CATEGORIES = 500


class Roles(BaseModel, frozen=True):
    treatment: str
    arms: tuple[str, str]
    """The untreated rows' value, and the treated ones'."""
    outcome: str
    outcomes: tuple[str, str] | None
    """The words for 0 and 1, unless it is numbers."""
    covariates: sdk.Preprocessor
    """Of all the rows. No learner uses it: each fold fits its own."""
    text: list[str]
    images: list[str]
    group: str | None

    def treated(self, frame: pd.DataFrame) -> np.ndarray:
        return _flags(frame, self.treatment, self.arms)

    def y(self, frame: pd.DataFrame) -> np.ndarray:
        if self.outcomes:
            return 1.0 * _flags(frame, self.outcome, self.outcomes)
        return sdk.numbers(frame, [self.outcome])[:, 0]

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

"""Take numbers and labels from a data frame, with errors that name the file and the line.

The frame may also be a caller's own, whose rows are then counted from 1.
"""

import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from raykiln.data import cells
from raykiln.data.formats import no_such_column
from raykiln.data.header import MISSING_WORDS
from raykiln.data.reading import PLACE
from raykiln.errors import InputError

Floats = NDArray[np.float64]

_DATE = re.compile(r"\d{4}([-/])\d\d\1\d\d")
_DOTTED_DATE = re.compile(r"^(\d\d)\.(\d\d)\.(\d{4})")


def as_table(batch: Any) -> pd.DataFrame:
    """For a model that takes nothing else."""
    if not isinstance(batch, pd.DataFrame):
        advice = "Give a file such as a .csv, or a data frame."
        raise InputError(f"This model takes tables, whose columns have names. {advice}")
    return batch


def place(frame: pd.DataFrame, position: int) -> str:
    """Where the row at this position came from, as `file:line`."""
    return "{}:{}".format(*frame.index[position]) if tuple(frame.index.names) == PLACE else f"Row {position + 1}"


def origin(frame: pd.DataFrame) -> str:
    """The file of its first row."""
    return frame.index[0][0] if len(frame) and tuple(frame.index.names) == PLACE else "The table"


def require_columns(frame: pd.DataFrame, names: Iterable[str]) -> None:
    for name in names:
        if name not in frame.columns:
            raise InputError(f"{origin(frame)} {no_such_column(name, list(map(str, frame.columns)))}")
        if not frame.columns.is_unique and list(frame.columns).count(name) > 1:
            raise InputError(f"{origin(frame)} has {name!r} more than once. Rename all but one.")


def refuse_cells(frame: pd.DataFrame, name: str, wrong: NDArray[np.bool_], advice: str) -> None:
    """Raise an error about the first of the column's cells that is `wrong`, if any is."""
    if wrong.any():
        position = int(wrong.argmax())
        text = _text(frame[name].iloc[position])
        found = f"{text[:60]!r} in column {name!r}" if text else f"an empty cell in column {name!r}"
        more = f" ({wrong.sum():,} rows are like it)" if wrong.sum() > 1 else ""
        raise InputError(f"{place(frame, position)} has {found}{more}. {advice}")


def numbers(frame: pd.DataFrame, names: Sequence[str], *, allow_empty: bool = False) -> Floats:
    """These columns as an array of shape (rows, columns). An empty cell is NaN, if it is allowed."""
    require_columns(frame, names)
    found = np.empty((len(frame), len(names)))
    for index, name in enumerate(names):
        found[:, index], words = as_numbers(frame[name])
        refuse_cells(frame, name, words, "Write a number like 0.85.")
        refuse_cells(frame, name, np.isinf(found[:, index]), "Write a finite number.")
        if not allow_empty:
            refuse_cells(frame, name, np.isnan(found[:, index]), "Fill it in, or remove the row.")
    return found


def labels(frame: pd.DataFrame, name: str, *, allow_empty: bool = False) -> NDArray[np.object_]:
    """A column as text without spaces around it. An empty cell is "", if it is allowed."""
    require_columns(frame, [name])
    codes, distinct = distinct_labels(frame[name])
    found = np.array(distinct, object)[codes]
    if not allow_empty:
        refuse_cells(frame, name, found == "", "Fill it in, or remove the row.")
    return found


def word(label: str) -> str:
    """So that Yes and yes are one value, and 1 and 1.0."""
    return label.casefold().removesuffix(".0")


def words(frame: pd.DataFrame, name: str) -> NDArray[np.object_]:
    """The `word` of each cell, in a column of codes. None may be empty."""
    codes, distinct = pd.factorize(labels(frame, name))
    return np.array(list(map(word, distinct)), object)[codes]


def emptied(frame: pd.DataFrame, names: Iterable[str], words: Sequence[str]) -> pd.DataFrame:
    """The frame, with nothing in those cells of these columns that hold one of the words or numbers."""
    if not words:
        return frame
    frame, amounts = frame.copy(deep=False), as_numbers(pd.Series(words, dtype=object))[0]
    for name in names:
        column = frame[name]
        if pd.api.types.is_bool_dtype(column) or not pd.api.types.is_numeric_dtype(column):
            unwanted = np.isin(labels(frame, name, allow_empty=True), words)
        else:
            unwanted = np.isin(as_numbers(column)[0], amounts)
        frame[name] = column.mask(unwanted)
    return frame


def distinct_labels(column: pd.Series) -> tuple[NDArray[np.intp], list[str]]:
    """For each cell an index into a list of labels, in which a label may come twice or belong to no cell."""
    codes, values = pd.factorize(column.map(_text) if column.dtype == object else column)
    is_text = pd.api.types.is_string_dtype(values) and not isinstance(values, pd.CategoricalIndex)
    return codes % (len(values) + 1), [*map(str.strip if is_text else _text, values.tolist()), ""]


def as_numbers(column: pd.Series) -> tuple[Floats, NDArray[np.bool_]]:
    """The column's numbers, with NaN for any other cell, and which cells are neither a number nor empty."""
    if pd.api.types.is_numeric_dtype(column):
        return column.to_numpy(float, na_value=np.nan), np.zeros(len(column), bool)
    codes, distinct = distinct_labels(column)
    text = pa.array(distinct, pa.string())
    # With no file to show the decimal mark, a comma could be either.
    is_number = pc.and_not(cells.matches(text, cells.NUMBER["."]), pc.match_substring(text, ","))
    values = cells.parse_numbers(cells.without(text, pc.invert(is_number)), ".", pa.float64())
    is_word = pc.invert(pc.or_(is_number, cells.is_missing_word(text)))
    return values.to_numpy(zero_copy_only=False)[codes], np.asarray(is_word)[codes]


def as_dates(column: pd.Series) -> tuple[NDArray[np.datetime64], NDArray[np.bool_]]:
    """The column's dates in UTC, with NaT for any other cell, and which cells are neither a date nor empty.

    01/02/2024 could be two days, and so is no date here.
    """
    codes, distinct = distinct_labels(column)
    turned = (_DOTTED_DATE.sub(r"\3-\2-\1", each) if each[2:3] == "." else each for each in distinct)
    written = pd.Series([each.removesuffix(" UTC") if _DATE.match(each) else None for each in turned], dtype=object)
    dates = pd.to_datetime(written, format="ISO8601", utc=True, errors="coerce").to_numpy("datetime64[us]")
    is_filled = np.array([each.casefold() not in ("", *MISSING_WORDS) for each in distinct])
    return dates[codes], (np.isnat(dates) & is_filled)[codes]


def _text(value: Any) -> str:
    if value is pd.NA or value is pd.NaT:
        return ""
    return (cells.as_text(value.tolist() if isinstance(value, np.generic | np.ndarray) else value) or "").strip()

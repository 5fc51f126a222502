"""Cells as text, numbers or booleans: how people spell them, and their values."""

import json
import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raykiln.data.header import MISSING_WORDS

_SPACES = " \t\n\r\u00a0\u202f\u200b\ufeff"
_PLAIN = re.compile(r"-?\d+(?:\.\d+)?(?:[eE][-+]?\d+)?")
_MINUS = "\u2212"
_GROUP_MARKS = " '\u2019\u00a0\u202f"


def _number_pattern(mark: str, grouping: str) -> str:
    grouped = rf"[-{_MINUS}]?[1-9]\d{{0,2}}(?:[{grouping}{_GROUP_MARKS}]\d{{3}})+(?:[{mark}]\d*)?"
    return rf"[-+{_MINUS}]?(?:(?:\d+(?:[{mark}]\d*)?|[{mark}]\d+)(?:[eE][-+]?\d+)?|(?i:inf|infinity))|{grouped}"


NUMBER = {".": _number_pattern(".", ","), ",": _number_pattern(",", ".")}
"""By the decimal mark."""


def trimmed(cells: Any) -> Any:
    return pc.utf8_trim(cells, _SPACES)


def matches(cells: Any, pattern: str) -> Any:
    return pc.match_substring_regex(cells, f"^(?:{pattern})$")


def without(cells: Any, unwanted: Any) -> Any:
    return pc.if_else(unwanted, pa.scalar(None, cells.type), cells) if pc.any(unwanted).as_py() else cells


def is_missing_word(cells: Any) -> Any:
    return pc.is_in(pc.ascii_lower(cells), pa.array(["", *MISSING_WORDS]))


def without_words(cells: Any, words: Sequence[str]) -> Any:
    """The cells, with nothing in place of the words or numbers that the user says are empty."""
    if words and pa.types.is_string(cells.type):
        return without(cells, pc.is_in(trimmed(cells), pa.array(words)))
    if numbers := [float(word) for word in words if _PLAIN.fullmatch(word) and is_numeric(cells)]:
        return without(cells, pc.is_in(cells.cast(pa.float64(), safe=False), pa.array(numbers)))
    return cells


def is_numeric(cells: Any) -> bool:
    return pa.types.is_integer(cells.type) or pa.types.is_floating(cells.type)


def plain_numbers(cells: Any, mark: str) -> Any:
    """The values, if each cell is empty or a number as programs write it, and else None. With no `mark`, whole ones.

    It looks at the bytes of all the cells at once, which is many times quicker than a pattern for each cell.
    """
    cells = cells.fill_null("") if cells.null_count else cells
    offsets = np.frombuffer(cells.buffers()[1], np.int32)[cells.offset : cells.offset + len(cells) + 1]
    text = cells.buffers()[2][offsets[0] : offsets[-1]].to_pybytes()
    others, lengths = text.translate(None, b"0123456789-"), np.diff(offsets)
    starts = offsets - offsets[0]
    if others:
        if not mark or others.translate(None, f"{mark}eE+".encode()) or not others.strip(b"+"):
            return None
    elif (np.frombuffer(text, np.uint8)[starts[:-1][lengths > 1]] == ord("0")).any():  # An id such as 007.
        return None
    buffers = np.packbits(lengths > 0, bitorder="little"), starts, text.replace(b",", b".")
    try:
        text_cells = pa.Array.from_buffers(pa.string(), len(cells), list(map(pa.py_buffer, buffers)))
        return text_cells.cast(pa.float64() if others else pa.int64())
    except pa.ArrowInvalid:
        return None


def parse_numbers(cells: Any, mark: str, kind: Any) -> Any:
    """Cells that are all numbers with this decimal mark, or stand for none, as numbers of the Arrow type `kind`."""
    if (values := plain_numbers(cells, mark)) is None:
        cells = trimmed(cells)
        cells = without(cells, is_missing_word(cells))
        if (values := plain_numbers(cells, mark)) is None:
            cells = pc.replace_substring_regex(cells, rf"^\+|[{'.,'.replace(mark, '')}{_GROUP_MARKS}]", "")
            values = pc.replace_substring(pc.replace_substring(cells, _MINUS, "-"), ",", ".")
    return values.cast(kind, safe=False)


def as_text(value: Any, mark: str = ".") -> str | None:
    """A value as a file of text would have it. A whole number has no fraction, whatever its type."""
    if value is None or isinstance(value, str):
        return value
    if isinstance(value, float):
        return None if math.isnan(value) else repr(value).removesuffix(".0").replace(".", mark)
    return json.dumps(value, ensure_ascii=False, default=str) if isinstance(value, list | dict) else str(value)


def as_arrow(column: Any, mark: str) -> tuple[Any, bool]:
    """A batch's column as text, int64, float64 or booleans, or as a list if it holds anything else.

    The flag says whether the file itself had numbers or booleans among what is now text.
    """
    if isinstance(column, list):
        kinds = set(map(type, column)) - {type(None)}
        if not kinds <= {str, int, float, bool}:
            return column, False
        if len(kinds) <= 1 or kinds == {int, float}:
            try:
                return pa.array(column, None if kinds else pa.string(), from_pandas=True), False
            except (OverflowError, pa.ArrowInvalid):  # A whole number of more than 64 bits.
                pass
        return pa.array([as_text(value, mark) for value in column], pa.string()), True
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    kind, types = column.type, pa.types
    if types.is_floating(kind) or types.is_decimal(kind):
        values = (column.cast(pa.string()) if types.is_decimal(kind) else column).cast(pa.float64())
        return without(values, pc.is_nan(values)), False
    if types.is_integer(kind):
        return column.cast(pa.string() if (pc.max(column).as_py() or 0) >= 1 << 63 else pa.int64()), False
    if types.is_timestamp(kind) or types.is_date(kind) or types.is_time(kind):
        return pc.replace_substring_regex(column.cast(pa.string()), r"( 00:00:00(\.0+)?|\.0+)$", ""), False
    if types.is_string(kind) or types.is_large_string(kind) or types.is_string_view(kind) or types.is_null(kind):
        return column.cast(pa.string()), False
    return (column if types.is_boolean(kind) else column.to_pylist()), False

"""Cells as text, numbers or booleans: how people spell them, and their values."""

import json
import math
from collections.abc import Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from raykiln.data.header import MISSING_WORDS

_SPACES = " \t\n\r\u00a0\u202f\u200b\ufeff"
_SIGN = "[-+\u2212]?"
_GROUP_MARKS = " '\u2019\u00a0\u202f"


def _number_pattern(mark: str, grouping: str) -> str:
    grouped = rf"[-\u2212]?[1-9]\d{{0,2}}(?:[{grouping}{_GROUP_MARKS}]\d{{3}})+(?:[{mark}]\d*)?".replace(
        r"\u2212", "\u2212"
    )
    return rf"{_SIGN}(?:(?:\d+(?:[{mark}]\d*)?|[{mark}]\d+)(?:[eE][-+]?\d+)?|(?i:inf|infinity))|{grouped}"


NUMBER = {".": _number_pattern(".", ","), ",": _number_pattern(",", ".")}
"""By the decimal mark."""
WHOLE = r"-?(?:0|[1-9]\d{0,17})"
PLAIN = WHOLE + r"(?:\.\d+)?(?:[eE][-+]?\d+)?"
"""As programs write numbers."""


def trimmed(cells: Any) -> Any:
    return pc.utf8_trim(cells, _SPACES)


def matches(cells: Any, pattern: str) -> Any:
    return pc.match_substring_regex(cells, f"^(?:{pattern})$")


def joined(cells: Any) -> Any:
    """All the cells as one text, each between zero bytes. One match over that is far quicker than one for each cell."""
    filled = pa.concat_arrays([pa.array([""]), cells.drop_null(), pa.array([""])])
    return pc.binary_join(pa.ListArray.from_arrays([0, len(filled)], filled), "\0")


def all_match(text: Any, pattern: str) -> bool:
    """Whether each cell of a `joined` text is empty or matches."""
    return matches(text, rf"(?:(?:{pattern})?\x00)*")[0].as_py()


def without(cells: Any, unwanted: Any) -> Any:
    return pc.if_else(unwanted, pa.scalar(None, cells.type), cells)


def is_missing_word(cells: Any) -> Any:
    return pc.is_in(pc.ascii_lower(cells), pa.array(["", *MISSING_WORDS]))


def without_words(cells: Any, words: Sequence[str]) -> Any:
    """The cells, with nothing in place of the words or numbers that the user says are empty."""
    if not words:
        return cells
    if pa.types.is_string(cells.type):
        return without(cells, pc.is_in(trimmed(cells), pa.array(words)))
    return without_numbers(cells, words) if is_numeric(cells) else cells


def without_numbers(values: Any, words: Sequence[str]) -> Any:
    given = pa.array(words, pa.string())
    numbers = given.filter(matches(given, PLAIN)).cast(pa.float64())
    return without(values, pc.is_in(values.cast(pa.float64(), safe=False), numbers)) if len(numbers) else values


def is_numeric(cells: Any) -> bool:
    return pa.types.is_integer(cells.type) or pa.types.is_floating(cells.type)


def parse_numbers(cells: Any, mark: str, kind: Any) -> Any:
    """Cells that are all numbers with this decimal mark, or stand for none, as numbers of the Arrow type `kind`."""
    if mark == ".":
        try:
            return without(cells, pc.equal(cells, "")).cast(kind)
        except pa.ArrowInvalid:
            pass
    cells = trimmed(cells)
    cells = without(cells, is_missing_word(cells))
    if not all_match(joined(cells), PLAIN.replace(r"\.", f"[{mark}]")):
        cells = pc.replace_substring_regex(cells, rf"^\+|[{'.,'.replace(mark, '')}{_GROUP_MARKS}]", "")
        cells = pc.replace_substring(cells, "\u2212", "-")
    return pc.replace_substring(cells, ",", ".").cast(kind)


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

"""Read tables into data frames, whole or in chunks. A frame's index is each row's file and line."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from raykiln.data import cells
from raykiln.data.files import DataFile
from raykiln.data.formats import OpenTable, open_table
from raykiln.data.header import UNNAMED
from raykiln.data.settings import TableFormat
from raykiln.data.survey import NUMERIC, Survey, Type, decimal_mark
from raykiln.errors import InputError

Files = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]
Types = Mapping[str, Literal["number", "text"]]
PLACE = ("source file", "source line")
"""The names of the index's two levels. They are unlikely names for columns, as pandas refuses to group by either."""


class TrainedTypes(dict[str, Literal["number", "text"]]):
    """The types of a model's columns, with the words that stood for an empty cell when it was trained."""

    missing: Sequence[str] = ()


def read_table(
    files: Files,
    settings: TableFormat | None = None,
    *,
    columns: Iterable[str] | None = None,
    types: Types | None = None,
    key: str = "",
) -> pd.DataFrame:
    """The rows of all the files, in order.

    With `columns`, only those are read, and each must be there. `types` says which hold numbers, and which are text to
    keep exactly as it is written. With `types` alone, any other column is text where its type is unclear, so that a
    fault in it stops nothing. `key` is the job's key that named the files, for messages.
    """
    reader = _Reader(files, settings or TableFormat(), columns, types or {}, key)
    reader.survey(parts := list(reader.parts()))
    return reader.frame([reader.convert(parts.pop(0)) for _ in range(len(parts))])


def read_chunks(
    files: Files,
    settings: TableFormat | None = None,
    *,
    rows: int = 10_000,
    columns: Iterable[str] | None = None,
    types: Types | None = None,
    key: str = "",
) -> Iterator[pd.DataFrame]:
    """What `read_table` gives, `rows` rows at a time, in bounded memory. A table without rows gives one empty chunk.

    It goes through the files twice, so that any error comes before the first chunk and no column changes its type.
    """
    reader = _Reader(files, settings or TableFormat(), columns, types or {}, key)
    reader.survey(reader.parts())
    waiting, room = list[_Rows](), rows
    for part in reader.parts():
        converted, start = reader.convert(part), 0
        while start < len(converted.lines):
            waiting.append(converted.slice(start, start + room))
            start, room = start + room, room - len(waiting[-1].lines)
            if not room:
                yield reader.frame(waiting)
                waiting, room = [], rows
    if waiting or not reader.rows:
        yield reader.frame(waiting)


@dataclass
class _Rows:
    """Some rows of one file."""

    table: OpenTable
    lines: Any
    columns: dict[str, Any]
    """An Arrow array, or a list of Python values, for each."""
    numbers: dict[str, Any] = field(default_factory=dict)
    """The values of those that the survey has parsed already."""

    def slice(self, start: int, stop: int) -> "_Rows":
        columns = {name: column[start:stop] for name, column in self.columns.items()}
        return _Rows(self.table, self.lines[start:stop], columns)


class _Reader:
    def __init__(
        self, files: Files, settings: TableFormat, columns: Iterable[str] | None, types: Types, key: str
    ) -> None:
        paths = [files] if isinstance(files, str | os.PathLike) else files
        if not paths:
            raise InputError.at(key, "Name at least one table.")
        if isinstance(types, TrainedTypes):
            settings = settings.model_copy(update={"missing": [*settings.missing, *types.missing]})
        self._settings, self._wanted = settings, types
        self._columns = None if columns is None else list(dict.fromkeys(columns))
        self._mark = "," if settings.decimal == "," else "."
        self._tables = [open_table(DataFile(Path(path), key), settings, self._columns or list(types)) for path in paths]
        self._paths = list(dict.fromkeys(str(table.source.path) for table in self._tables))
        names = self._columns or list(dict.fromkeys(name for table in self._tables for name in table.names))
        for table in self._tables:
            if self._columns is None and table.has_types and table.source.suffix != ".parquet":
                continue  # A key that some rows of JSON lack is empty there.
            shared = [name for name in names if self._columns or not name.startswith(UNNAMED)]
            table.require(shared, "" if self._columns else " All the files must have the same columns.")
        self._surveys = {name: Survey(name) for name in names}
        self._types: dict[str, Type] = {}
        self._marks: dict[DataFile, str] = {}
        self.rows = 0

    def parts(self) -> Iterator[_Rows]:
        for table in self._tables:
            yield from (_Rows(table, batch.lines, batch.columns) for batch in table.batches(self._columns))

    def survey(self, parts: Iterable[_Rows]) -> None:
        for part in parts:
            self.rows += len(part.lines)
            for name in part.columns:
                survey, table = self._surveys.setdefault(name, Survey(name)), part.table
                if not self._given_type(name):
                    values, was_mixed = self._cells(part, name)
                    decimal = self._mark if was_mixed and table.has_types else self._settings.decimal
                    is_text = table.has_types and not was_mixed
                    part.numbers[name] = survey.add(table.source, part.lines, values, decimal, is_text=is_text)
        for name, survey in self._surveys.items():
            if self._columns or self._given_type(name) or not (name.startswith(UNNAMED) and survey.is_empty):
                self._types[name] = self._given_type(name) or self._decide(survey)
        try:
            self._find_marks()
        except InputError:
            fractions = (
                name for name, kind in self._types.items() if kind in NUMERIC and self._surveys[name].has_marks
            )
            self._types |= {name: "text" for name in fractions if self._is_spare(name)}
            self._find_marks()

    def _is_spare(self, name: str) -> bool:
        return bool(self._wanted) and self._columns is None and name not in self._wanted

    def _decide(self, survey: Survey) -> Type:
        try:
            return survey.decide(self._wanted.get(survey.name))
        except InputError:
            if self._is_spare(survey.name):
                return "text"
            raise

    def _find_marks(self) -> None:
        numeric = [self._surveys[name] for name, kind in self._types.items() if kind in NUMERIC]
        for table in self._tables:
            is_open, usual = self._settings.decimal == "auto", table.delimiter != ";"
            self._marks[table.source] = decimal_mark(table.source, numeric, usual=usual) if is_open else self._mark

    def _given_type(self, name: str) -> Type | None:
        if name in self._wanted:
            return "exact text" if self._wanted[name] == "text" else None
        return "text" if name in self._settings.categorical else None

    def _cells(self, part: _Rows, name: str) -> tuple[Any, bool]:
        column = part.columns.get(name, pa.nulls(len(part.lines)))
        try:
            values, was_mixed = cells.as_arrow(column, self._mark)
        except UnicodeError as error:
            line = part.lines[column.index(getattr(error, "object", None))]
            raise part.table.source.error("has half of a surrogate pair, not a character. Remove it.", line) from None
        if not was_mixed:
            part.columns[name] = values  # It is smaller than a list, and is needed again.
        return values if isinstance(values, list) else cells.without_words(values, self._settings.missing), was_mixed

    def convert(self, part: _Rows) -> _Rows:
        return _Rows(part.table, part.lines, {name: self._values(part, name) for name in self._types})

    def _values(self, part: _Rows, name: str) -> Any:
        kind, (values, _) = self._types[name], self._cells(part, name)
        if kind == "object":
            return values if isinstance(values := part.columns[name], list) else values.to_pylist()
        is_text = not isinstance(values, list) and pa.types.is_string(values.type)
        if kind in ("text", "exact text"):
            if not is_text:
                listed = values if isinstance(values, list) else values.to_pylist()
                values = pa.array([cells.as_text(each) for each in listed], pa.string())
            values = cells.trimmed(values) if kind == "text" else values
            is_kept = kind == "exact text" and part.table.has_types  # These formats can tell "" from nothing.
            return values if is_kept else cells.without(values, pc.equal(values, ""))
        if kind == "boolean":
            if not is_text:
                return values.cast(pa.bool_())
            values = cells.trimmed(values)
            return pc.equal(pc.ascii_lower(cells.without(values, cells.is_missing_word(values))), "true")
        target = pa.int64() if kind == "whole" else pa.float64()
        if is_text:
            parsed = part.numbers.get(name)
            values = cells.parse_numbers(values, self._marks[part.table.source], target) if parsed is None else parsed
        return cells.without_words(values.cast(target, safe=False), self._settings.missing)

    def frame(self, parts: list[_Rows]) -> pd.DataFrame:
        parts = parts or [self.convert(_Rows(self._tables[0], [], {}))]
        columns = {name: self._series(name, [part.columns[name] for part in parts]) for name in self._types}
        lines = np.concatenate([np.asarray(part.lines, int) for part in parts])
        frame = pd.DataFrame(columns, index=range(len(lines)))
        files = np.repeat(
            [self._paths.index(str(part.table.source.path)) for part in parts], [len(part.lines) for part in parts]
        )
        first, last = (lines.min(), lines.max()) if len(lines) else (0, 0)
        levels = [self._paths, pd.RangeIndex(first, last + 1)]
        frame.index = pd.MultiIndex(levels, [files, lines - first], names=PLACE, verify_integrity=False)
        return frame

    def _series(self, name: str, pieces: list[Any]) -> Any:
        """Its dtype follows from the whole table, so that every chunk has the same."""
        kind, survey = self._types[name], self._surveys[name]
        if kind == "object":
            return pd.Series([value for piece in pieces for value in piece], dtype=object)
        values = pa.chunked_array(pieces)
        if kind in ("text", "exact text"):
            # An array on its own would take its text through Python objects.
            return pa.table([values], [name]).to_pandas(use_threads=False)[name]
        is_full = (
            survey.booleans == self.rows
            if kind == "boolean"
            else survey.numbers == self.rows and not self._settings.missing
        )
        if kind == "number" or is_full:
            return values.to_numpy()
        return (pd.BooleanDtype() if kind == "boolean" else pd.Int64Dtype()).__from_arrow__(values)

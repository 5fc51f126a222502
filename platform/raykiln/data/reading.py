"""Read tables into data frames, whole or in chunks. A frame's index is each row's file and line."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from raykiln.data import cells
from raykiln.data.files import DataFile
from raykiln.data.formats import Batch, OpenTable, open_table
from raykiln.data.header import UNNAMED
from raykiln.data.settings import TableFormat
from raykiln.data.survey import Survey, Type, decimal_mark
from raykiln.errors import InputError

Files = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]
Types = Mapping[str, Literal["number", "text"]]
PLACE = ("source file", "source line")
"""The names of the index's two levels. They are unlikely names for columns, as pandas refuses to group by either."""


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
    keep exactly as it is written. `key` is the job's key that named the files, for messages.
    """
    reader = _Reader(files, settings or TableFormat(), columns, types or {}, key)
    batches = list(reader.batches())
    reader.survey(batches)
    return reader.frame([reader.convert(*each) for each in batches])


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
    reader.survey(reader.batches())
    waiting: list[pd.DataFrame] = []
    is_first = True
    for each in reader.batches():
        waiting.append(reader.convert(*each))
        if sum(map(len, waiting)) >= rows:
            frame = reader.frame(waiting)
            end = len(frame) - len(frame) % rows
            yield from (frame.iloc[start : start + rows].copy() for start in range(0, end, rows))
            waiting, is_first = [frame.iloc[end:]], False
    if is_first or any(map(len, waiting)):
        yield reader.frame(waiting)


class _Reader:
    def __init__(
        self, files: Files, settings: TableFormat, columns: Iterable[str] | None, types: Types, key: str
    ) -> None:
        paths = [files] if isinstance(files, str | os.PathLike) else files
        if not paths:
            raise InputError.at(key, "Name at least one table.")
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
        self._rows = 0

    def batches(self) -> Iterator[tuple[OpenTable, Batch]]:
        return ((table, batch) for table in self._tables for batch in table.batches(self._columns) if len(batch.lines))

    def survey(self, batches: Iterable[tuple[OpenTable, Batch]]) -> None:
        settings = self._settings
        for table, batch in batches:
            self._rows += len(batch.lines)
            for name, column in batch.columns.items():
                survey = self._surveys.setdefault(name, Survey(name))
                if not self._given_type(name):
                    values, was_mixed = self._cells(table, batch, column)
                    decimal = self._mark if was_mixed and table.has_types else settings.decimal
                    survey.add(table.source, batch.lines, values, decimal, is_text=table.has_types and not was_mixed)
        for name, survey in self._surveys.items():
            if self._columns or self._given_type(name) or not (name.startswith(UNNAMED) and survey.is_empty):
                self._types[name] = self._given_type(name) or survey.decide(self._wanted.get(name))
        numeric = [self._surveys[name] for name, kind in self._types.items() if kind in ("whole", "number")]
        for table in self._tables:
            is_open = settings.decimal == "auto"
            usual = table.delimiter != ";"
            self._marks[table.source] = decimal_mark(table.source, numeric, usual=usual) if is_open else self._mark

    def _given_type(self, name: str) -> Type | None:
        if name in self._wanted:
            return "exact text" if self._wanted[name] == "text" else None
        return "text" if name in self._settings.categorical else None

    def _cells(self, table: OpenTable, batch: Batch, column: Any) -> tuple[Any, bool]:
        try:
            values, was_mixed = cells.as_arrow(column, self._mark)
        except UnicodeError as error:
            line = batch.lines[column.index(getattr(error, "object", None))]
            raise table.source.error("has half of a surrogate pair, which is no character. Remove it.", line) from None
        return values if isinstance(values, list) else cells.without_words(values, self._settings.missing), was_mixed

    def convert(self, table: OpenTable, batch: Batch) -> pd.DataFrame:
        count = len(batch.lines)
        columns = {
            name: self._series(table, batch, name, batch.columns.get(name, [None] * count)) for name in self._types
        }
        frame = pd.DataFrame(columns, index=range(count), copy=False)
        codes = [np.full(count, self._paths.index(str(table.source.path))), np.arange(count)]
        frame.index = pd.MultiIndex(
            [self._paths, np.asarray(batch.lines, int)], codes, names=PLACE, verify_integrity=False
        )
        return frame

    def _series(self, table: OpenTable, batch: Batch, name: str, column: Any) -> pd.Series:
        kind = self._types[name]
        if kind == "object":
            return pd.Series(column if isinstance(column, list) else column.to_pylist(), dtype=object)
        values, _ = self._cells(table, batch, column)
        survey = self._surveys[name]
        if kind in ("text", "exact text"):
            if isinstance(values, list) or not pa.types.is_string(values.type):
                listed = values if isinstance(values, list) else values.to_pylist()
                values = pa.array([cells.as_text(each) for each in listed], pa.string())
            values = cells.trimmed(values) if kind == "text" else values
            is_kept = kind == "exact text" and table.has_types  # These formats can tell "" from nothing.
            return (values if is_kept else cells.without(values, pc.equal(values, ""))).to_pandas()
        if kind == "boolean":
            if pa.types.is_string(values.type):
                values = cells.trimmed(values)
                values = pc.equal(pc.ascii_lower(cells.without(values, cells.is_missing_word(values))), "true")
            return values.to_pandas().astype(bool if survey.booleans == self._rows else "boolean")
        target = pa.int64() if kind == "whole" else pa.float64()
        if pa.types.is_string(values.type):
            values = cells.parse_numbers(values, self._marks[table.source], target)
        values = cells.without_numbers(values.cast(target, safe=False), self._settings.missing)
        has_gaps = kind == "whole" and survey.numbers < self._rows
        return values.to_pandas(types_mapper={pa.int64(): pd.Int64Dtype()}.get if has_gaps else None)

    def frame(self, parts: list[pd.DataFrame]) -> pd.DataFrame:
        parts = [part for part in parts if len(part)] or [self.convert(self._tables[0], Batch([], {}))]
        frame = pd.concat(parts, ignore_index=True)
        # pandas would join the indexes by way of Python objects.
        files = np.concatenate([part.index.codes[0] for part in parts])
        lines, codes = np.unique(
            np.concatenate([part.index.get_level_values(1) for part in parts]), return_inverse=True
        )
        frame.index = pd.MultiIndex([self._paths, lines], [files, codes], names=PLACE, verify_integrity=False)
        return frame

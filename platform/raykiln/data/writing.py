"""Write a table chunk by chunk, in the format that its ending names."""

import csv
import errno
import itertools
import json
import math
import os
import re
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import parquet

from raykiln.data.settings import TABLE_ENDINGS
from raykiln.errors import InputError, StorageError
from raykiln.outputs import new_file
from raykiln.storage.store import Store

_FORMULA = re.compile(r"\s*[=+\-@\uff1d\uff0b\uff0d\uff20]|[\t\r]")
_HARMLESS = re.compile(r"\s*(?:[-+](?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?|[-+])\s*")
"""A signed number, or a sign alone, which is a common name for a class."""
_SHEET_ROWS, _SHEET_COLUMNS, _CELL_CHARACTERS, _SHEET_DIGITS = 1_048_575, 16_384, 32_767, 15
_UNTYPED_ROWS = 100_000


def write_table(
    path: str | os.PathLike[str], chunks: pd.DataFrame | Iterable[pd.DataFrame], *, overwrite: bool = False
) -> int:
    """Write the chunks in order, without their index, and return the number of rows.

    The file appears only once it is whole. A wrong ending or an existing file is refused before a chunk is taken.
    """
    path = Path(path)
    writers = {".csv": _write_text, ".tsv": _write_text, ".jsonl": _write_json, ".parquet": _write_parquet}
    if path.suffix.lower() not in TABLE_ENDINGS:
        raise InputError(f"{path} has no ending of a table. Use one of {', '.join(TABLE_ENDINGS)}.")
    rows = 0

    def checked() -> Iterator[pd.DataFrame]:
        nonlocal rows
        names = None
        for chunk in [chunks] if isinstance(chunks, pd.DataFrame) else chunks:
            chunk = chunk.rename(columns=str)
            names = list(chunk.columns) if names is None else names
            if twice := list(chunk.columns[chunk.columns.duplicated()]):
                raise InputError(f"{path} would have two columns {twice[0]!r}. Rename one.")
            if changed := set(names) ^ set(chunk.columns):
                raise InputError(f"{path} would have the column {min(changed)!r} in only some rows. Give it to all.")
            rows += len(chunk)
            yield chunk[names]

    with new_file(path, overwrite=overwrite) as scratch:
        try:
            writers.get(path.suffix.lower(), _write_sheet)(scratch, checked())
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            raise StorageError(f"{path} cannot be written: {os.strerror(error.errno)}. Free some space.") from None
    return rows


def save_table(folder: Store, name: str, rows: pd.DataFrame) -> None:
    """Write a table into a store, such as a run's artifacts."""
    with tempfile.TemporaryDirectory(prefix="raykiln-table-") as scratch:
        write_table(Path(scratch, name), rows)
        folder.copy_from(Store(Path(scratch)), [name])


def _plain(value: Any) -> Any:
    """A value of Python's own types, with None for an empty cell."""
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    if isinstance(value, dict):
        return {str(name): _plain(each) for name, each in value.items()}
    return None if value is pd.NA or value is pd.NaT or (isinstance(value, float) and math.isnan(value)) else value


def _values(column: pd.Series) -> list[Any]:
    if column.dtype == np.float32:
        column = column.astype(str).astype(float)  # 0.1 stays 0.1, and does not become 0.10000000149.
    if column.dtype == object:
        return [_plain(value) for value in column]
    return column.astype(object).where(column.notna(), None).tolist() if column.hasnans else column.tolist()


def _flat(value: Any) -> Any:
    if value is None or isinstance(value, (str, int, float)):
        return value
    return json.dumps(value, ensure_ascii=False, default=str) if isinstance(value, list | dict) else str(value)


def _inert(value: Any) -> Any:
    """An apostrophe before it makes a spreadsheet show a cell and not compute it."""
    if not isinstance(value := _flat(value), str):
        return value
    # The `csv` module leaves a carriage return unquoted, and the rest of the cell would start a row of its own.
    text = value.replace("\r\n", "\n").replace("\r", "\n")
    return f"'{text}" if _FORMULA.match(value) and not _HARMLESS.fullmatch(value) else text


def _write_text(path: Path, chunks: Iterator[pd.DataFrame]) -> None:
    delimiter = "\t" if path.suffix.lower() == ".tsv" else ","
    with path.open("w", encoding="utf-8", newline="") as file:
        for index, chunk in enumerate(chunks):
            if not index:
                names = [_inert(name) for name in chunk.columns]
                # Quotes in the header tell a reader that the others wrap cells, where the rows alone could not.
                is_unclear = re.search("[,;|]", "".join(names)) or (delimiter == "\t" and len(names) == 1)
                quoting: Any = csv.QUOTE_ALL if is_unclear else csv.QUOTE_MINIMAL
                csv.writer(file, delimiter=delimiter, lineterminator="\n", quoting=quoting).writerow(names)
            columns = (_text_cells(column) for _, column in chunk.items())
            csv.writer(file, delimiter=delimiter, lineterminator="\n").writerows(zip(*columns, strict=True))


def _text_cells(column: pd.Series) -> list[Any]:
    return _values(column) if pd.api.types.is_numeric_dtype(column) else list(map(_inert, _values(column)))


def _write_json(path: Path, chunks: Iterator[pd.DataFrame]) -> None:
    encode = json.JSONEncoder(ensure_ascii=False, default=str).encode
    with path.open("w", encoding="utf-8", newline="") as file:
        for chunk in chunks:
            names, rows = list(chunk.columns), zip(*(_values(column) for _, column in chunk.items()), strict=True)
            file.writelines(f"{encode(dict(zip(names, row, strict=True)))}\n" for row in rows)


def _write_parquet(path: Path, chunks: Iterator[pd.DataFrame]) -> None:
    tables = map(_arrow_table, chunks)
    # A column that is empty so far shows no type, and the file has one for all its rows.
    first, schema = [], pa.schema([])
    try:
        for table in tables:
            first.append(table)
            schema = pa.unify_schemas([schema, table.schema], promote_options="permissive")
            if "null" not in str(schema.types) or sum(map(len, first)) > _UNTYPED_ROWS:
                break
        schema = pa.schema([each.with_type(pa.string()) if each.type == pa.null() else each for each in schema])
        with parquet.ParquetWriter(path, schema) as writer:
            for table in itertools.chain(first, tables):
                writer.write_table(table.cast(schema))
    except (pa.ArrowInvalid, pa.ArrowTypeError, pa.ArrowNotImplementedError) as error:
        raise InputError(f"{path.name} needs one type for each column ({error}). Write .jsonl instead.") from None


def _arrow_table(chunk: pd.DataFrame) -> Any:
    return pa.table(
        {name: pa.array(_values(column) if column.dtype == object else column) for name, column in chunk.items()}
    )


def _write_sheet(path: Path, chunks: Iterator[pd.DataFrame]) -> None:
    import openpyxl
    from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE, WriteOnlyCell

    book = openpyxl.Workbook(write_only=True)
    sheet, rows, advice = book.create_sheet("Sheet1"), 0, "Write .csv or .parquet instead."

    def cell(value: Any) -> Any:
        value = _flat(value)
        # A sheet has no infinity, and keeps only the first 15 digits of a long id.
        if value in (math.inf, -math.inf) or (isinstance(value, int) and abs(value) >= 10**_SHEET_DIGITS):
            value = str(value)
        if not isinstance(value, str):
            return value
        if len(value) > _CELL_CHARACTERS or ILLEGAL_CHARACTERS_RE.search(value):
            limits = f"a cell holds at most {_CELL_CHARACTERS:,} characters, and no control characters"
            raise InputError(f"{path.name} cannot take {value[:40]!r}: {limits}. {advice}")
        text = WriteOnlyCell(sheet, value)
        text.data_type = "s"  # openpyxl takes text that starts with = for a formula.
        return text

    try:
        for index, chunk in enumerate(chunks):
            if (rows := rows + len(chunk)) > _SHEET_ROWS or chunk.shape[1] > _SHEET_COLUMNS:
                limits = f"{_SHEET_ROWS:,} rows and {_SHEET_COLUMNS:,} columns"
                raise InputError(f"{path.name} would have more than the {limits} that fit in a sheet. {advice}")
            if not index:
                sheet.append([cell(name) for name in chunk.columns])
            for row in zip(*(_values(column) for _, column in chunk.items()), strict=True):
                sheet.append([cell(value) for value in row])
    finally:
        book.save(path)  # After an error too, as only this removes openpyxl's own scratch file.

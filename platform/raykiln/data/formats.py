"""Open a table in any of the formats: its columns' names at once, and then its rows in batches.

Arrow and NumPy are imported only for the rows, so that the quick check of a job does without them.
"""

import datetime
import functools
import itertools
import json
import re
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from raykiln.data.files import DataFile, read_lines, read_text
from raykiln.data.header import (
    HEAD_LINES,
    Header,
    column_names,
    find_delimiter,
    find_header,
    has_all,
    head_lines,
    head_rows,
)
from raykiln.data.rows import Row
from raykiln.data.settings import TABLE_ENDINGS, TableFormat, clean_name
from raykiln.errors import suggest

BATCH_CELLS = 200_000
_BATCH_CHARACTERS = 1 << 20
_MOST_OFFERED = 20
_TOTAL = re.compile(r"(?i)\s*(?:(?:grand )?totals?|sum|summe|gesamt|totaal|totale|somme|итого|合计|合計)\s*:?\s*")


@dataclass(frozen=True)
class Batch:
    lines: Sequence[int]
    """Each row's first line in a text file, or its number in a sheet or a Parquet file."""
    columns: dict[str, Any]
    """An Arrow array or a list of Python values for each."""


@dataclass(frozen=True)
class OpenTable:
    source: DataFile
    names: list[str]
    """In JSON lines, those of the first rows only."""
    header_line: int
    batches: Callable[[Collection[str] | None], Iterator[Batch]]
    """Reads these columns, or all, from the start. It leaves out blank rows."""
    has_types: bool = False
    """Whether the format itself tells text from numbers."""
    delimiter: str = ""
    head: Sequence[Row] = ()
    """The first rows of a file that has a header."""

    def require(self, wanted: Iterable[str], advice: str = "") -> None:
        for name in wanted:
            if name not in self.names:
                if line := next((line for line, cells in self.head if has_all(cells, [name])), None):
                    advice += (
                        f" Line {line} names it: set {self.source.setting('header')} to {line} if it is the header."
                    )
                raise self.source.error(f"{no_such_column(name, self.names)}{advice}", self.header_line)
            if self.names.count(name) > 1:
                both = " and ".join(str(index + 1) for index, each in enumerate(self.names) if each == name)
                keys = f"{self.source.setting('header')} to {self.header_line} and {self.source.setting('names')}"
                other = f", or set {keys} to a name for each column" if self.header_line else ""
                problem = f"has {name!r} more than once, as columns {both}. Rename all but one{other}."
                raise self.source.error(problem, self.header_line)


def no_such_column(name: str, names: Sequence[str]) -> str:
    if alike := [each for each in names if each.casefold() == name.casefold()]:
        return f"has no column {name!r}, but it has {alike[0]!r}."
    hint = suggest(name, names)
    if len(hint) > 300 or not hint.startswith("Did"):
        more = f" and {len(names) - _MOST_OFFERED:,} more" if names[_MOST_OFFERED:] else ""
        hint = f"It has {', '.join(each[:60] for each in names[:_MOST_OFFERED]) or 'none'}{more}."
    return f"has no column {name!r}. {hint}"


def open_table(source: DataFile, settings: TableFormat, wanted: Collection[str] = ()) -> OpenTable:
    """The names that are `wanted` help to find the header."""
    openers = {
        ".json": _open_json,
        ".jsonl": _open_json,
        ".ndjson": _open_json,
        ".parquet": _open_parquet,
        ".xlsx": _open_sheet,
    }
    if source.suffix in (".csv", ".tsv", ".txt"):
        return _open_delimited(source, settings, wanted)
    if source.suffix not in openers:
        raise source.error(f"is not a table by its ending. Save it as one of {', '.join(TABLE_ENDINGS)}.")
    return openers[source.suffix](source, settings, wanted)


def _open_delimited(source: DataFile, settings: TableFormat, wanted: Collection[str]) -> OpenTable:
    head = list(itertools.islice(read_lines(source, settings.encoding), head_lines(settings)))
    delimiter, header = find_delimiter(source, head, settings, wanted)
    names = column_names(source, header, settings)
    assert header

    def batches(columns: Collection[str] | None) -> Iterator[Batch]:
        from raykiln.data.delimited import Layout, delimited_batches

        layout = Layout.of(head, header, delimiter, settings.quotes, len(names))
        yield from _named(source, settings, names, delimited_batches(source, settings.encoding, layout), columns)

    return OpenTable(
        source, names, header.line, batches, delimiter=delimiter, head=head_rows(head, delimiter, settings)
    )


def _named(
    source: DataFile,
    settings: TableFormat,
    names: list[str],
    parts: Iterable[tuple[Sequence[int], list[Any]]],
    columns: Collection[str] | None,
) -> Iterator[Batch]:
    """Batches of the `parts`' lines and cells. A spreadsheet's last row may hold totals, which would pass for data."""
    last = None
    for lines, cells in parts:
        if len(lines):
            last = lines[-1], cells[0]
            named = zip(names, cells, strict=False)
            yield Batch(lines, {name: each for name, each in named if not columns or name in columns})
    if last and len(names) > 1 and names[0] not in settings.categorical and _TOTAL.fullmatch(str(last[1][-1])):
        *others, label = map(str, last[1])
        if len(others) > 1 and label not in others:
            advice = f"Remove the row. If it is like the others, list {names[0]!r} in {source.setting('categorical')}."
            raise source.error(f"starts with {label.strip()!r}, and so seems to hold totals. {advice}", last[0])


def _open_parquet(source: DataFile, settings: TableFormat, wanted: Collection[str]) -> OpenTable:
    from pyarrow import parquet

    with source.open() as file:
        stored = [name for name in parquet.read_schema(file).names if not name.startswith("__index_level_")]

    def batches(columns: Collection[str] | None) -> Iterator[Batch]:
        chosen, first = [name for name in stored if not columns or clean_name(name) in columns], 1
        with source.open() as file:
            reader = parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
            for batch in reader.iter_batches(BATCH_CELLS // (len(stored) or 1) + 1, columns=chosen, use_threads=False):
                yield Batch(range(first, first + len(batch)), {clean_name(name): batch[name] for name in chosen})
                first += len(batch)

    return OpenTable(source, list(map(clean_name, stored)), 0, batches, has_types=True)


def _open_json(source: DataFile, settings: TableFormat, wanted: Collection[str]) -> OpenTable:
    """A row need not have every key, so it reads on until it has seen those that are `wanted`."""

    def batches(columns: Collection[str] | None) -> Iterator[Batch]:
        for lines, rows in _json_rows(source, settings.encoding):
            found: dict[str, list[Any]] = {}
            for key in dict.fromkeys(itertools.chain.from_iterable(rows)):
                if (name := clean_name(key)) in found:
                    line = next(line for line, row in zip(lines, rows, strict=True) if key in row)
                    raise source.error(f"spells the key {name!r} in a second way, as {key!r}. Use one.", line)
                if not columns or name in columns:
                    found[name] = [row.get(key) for row in rows]
            yield Batch(lines, found)

    names: dict[str, Any] = {}
    for batch in batches(None):
        names |= dict.fromkeys(batch.columns)
        if names.keys() >= set(wanted):
            break
    return OpenTable(source, list(names or wanted), 0, batches, has_types=True)


def _json_rows(source: DataFile, encoding: str) -> Iterator[tuple[list[int], list[dict[str, Any]]]]:
    decode = json.JSONDecoder(strict=False).decode
    if source.suffix == ".json" and next(filter(str.strip, read_text(source, encoding)), "").lstrip().startswith("["):
        yield from _array_rows(source, "".join(read_text(source, encoding)))
        return
    lines, rows, size = [], [], 0
    for line, text in enumerate(read_lines(source, encoding), start=1):
        # Files that were joined with `cat` can have a byte-order mark at the start of any line.
        if not (text := text.strip("\ufeff \t\n")):
            continue
        try:
            row = decode(text)
        except (ValueError, RecursionError) as error:
            found = getattr(error, "msg", "it is too large or too deep")
            raise source.error(f"is not valid JSON: {found}. Each line must hold one object.", line) from None
        if not isinstance(row, dict):
            raise source.error('is not an object. Each line must hold one, such as {"age": 41}.', line)
        lines.append(line)
        rows.append(row)
        if (size := size + len(text)) > _BATCH_CHARACTERS:
            yield lines, rows
            lines, rows, size = [], [], 0
    if rows:
        yield lines, rows


def _array_rows(source: DataFile, text: str) -> Iterator[tuple[list[int], list[dict[str, Any]]]]:
    """A row's number stands for its line."""
    try:
        rows = json.loads(text, strict=False)
    except (ValueError, RecursionError) as error:
        found = getattr(error, "msg", "it is too large or too deep")
        raise source.error(f"is not valid JSON: {found}. Correct it.", getattr(error, "lineno", 1)) from None
    if wrong := next((number for number, row in enumerate(rows, 1) if not isinstance(row, dict)), None):
        raise source.error(f'has no object as its row {wrong}. Each must be one, such as {{"age": 41}}.')
    if rows:
        yield list(range(1, len(rows) + 1)), rows


def _open_sheet(source: DataFile, settings: TableFormat, wanted: Collection[str]) -> OpenTable:
    rows = functools.partial(_sheet_rows, source, _sheet_name(source, settings, wanted))
    head = [(line, list(map(_shown, cells))) for line, cells in itertools.islice(rows(), head_lines(settings))]
    width = max((len(cells) for _, cells in head), default=0)
    found = find_header([(line, cells + [""] * (width - len(cells))) for line, cells in head], settings, wanted)
    header, names = found or Header(0, []), column_names(source, found, settings)

    def parts() -> Iterator[tuple[list[int], list[Any]]]:
        body = (row for row in rows() if row[0] > header.line and (len(names) == 1 or row[1] != header.cells))
        while part := list(itertools.islice(body, BATCH_CELLS // len(names) + 1)):
            if line := next((line for line, cells in part if len(cells) > len(names)), None):
                advice = f"Name its column, clear it, or correct {source.setting('header')}."
                raise source.error(f"has a cell to the right of the header's {len(names)}. {advice}", line)
            padded = (cells + [None] * (len(names) - len(cells)) for _, cells in part)
            yield [line for line, _ in part], list(map(list, zip(*padded, strict=True)))

    return OpenTable(
        source, names, header.line, lambda columns: _named(source, settings, names, parts(), columns), head=head
    )


def _shown(value: Any) -> str:
    return "" if value is None else str(value)


def _workbook(file: Any, *, data_only: bool) -> Any:
    import openpyxl

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # They are about styles and other things that are not read.
        return openpyxl.load_workbook(file, read_only=True, data_only=data_only, keep_links=False)


def _cells(sheet: Any) -> Iterator[tuple[Any, ...]]:
    sheet.reset_dimensions()  # Some programs record a wrong size, at which openpyxl would stop.
    return sheet.iter_rows()


def _sheet_name(source: DataFile, settings: TableFormat, wanted: Collection[str]) -> str:
    """Of several that are in use, it takes the only one that has the columns that are `wanted`."""
    with source.open() as file:
        sheets = _workbook(file, data_only=False).worksheets
        names, given, key = [sheet.title for sheet in sheets], settings.sheet, source.setting("sheet")
        if given != "auto":
            numbered = {str(number): name for number, name in enumerate(names, start=1)}
            if name := (numbered | {clean_name(name): name for name in names}).get(clean_name(given)):
                return name
            raise source.error(f"has no sheet {given!r}. Set {key} to one of {', '.join(names)}.")
        heads = {
            sheet.title: [[_shown(cell.value) for cell in row] for row in itertools.islice(_cells(sheet), HEAD_LINES)]
            for sheet in sheets
            if sheet.sheet_state == "visible"
        }
    used = [name for name, head in heads.items() if any(has_all(cells, wanted) for cells in head)]
    used = used or [name for name, head in heads.items() if any(map(any, head))]
    if len(used) > 1:
        raise source.error(f"has {len(used)} sheets. Set {key} to one of {', '.join(used)}.")
    return (used or names)[0]


def _sheet_rows(source: DataFile, name: str) -> Iterator[tuple[int, list[Any]]]:
    """The rows that are not blank, each up to its last filled cell."""
    with source.open() as file, source.open() as again:
        # openpyxl gives either formulas or their results, and a result that was never computed looks like no cell.
        results: Iterator[tuple[int, Any]] | None = None
        for line, cells in enumerate(_cells(_workbook(file, data_only=False)[name]), start=1):
            if formulas := [index for index, cell in enumerate(cells) if cell.data_type == "f"]:
                results = results or enumerate(_cells(_workbook(again, data_only=True)[name]), start=1)
                cells = next(row for number, row in results if number == line)
                if any(cells[index].value is None and cells[index].data_type == "n" for index in formulas):
                    advice = "Open the file in a spreadsheet program, and save it."
                    raise source.error(f"has a formula whose result was never computed. {advice}", line)
            values = list(map(_value, cells))
            while values and not _shown(values[-1]).strip():
                values.pop()
            if values:
                yield line, values


def _value(cell: Any) -> Any:
    value = cell.value
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return str(value.date())
    if isinstance(value, datetime.date | datetime.time | datetime.timedelta):
        return str(value)
    if type(value) is int and len(shown := cell.number_format) > 1 and not shown.strip("0"):
        return str(value).zfill(len(shown))  # An id that the sheet shows as 007.
    return value

"""The documents in a text, JSON Lines or CSV file.

These are parsed line by line, so that an error can name its line and no file is ever whole in memory.
"""

import csv
import itertools
import json
from collections.abc import Iterable, Iterator
from typing import Any

from raykiln.errors import suggest
from raykiln.kinds.llm.data.decoding import read_lines, read_text
from raykiln.kinds.llm.data.settings import DataSettings
from raykiln.kinds.llm.data.sources import Source

Document = Iterable[str]
"""A document's text, in chunks of any size."""

_DELIMITERS = ",;\t|"
_HEADER_LINES = 20


def read_documents(source: Source, data: DataSettings) -> Iterator[Document]:
    """A text file is one document, and each row of a table is one."""
    if source.format == "text":
        yield read_text(source, data.encoding)
        return
    rows = _json_rows if source.format == "json" else _csv_rows
    for line, value in rows(source, data):
        try:
            yield [cell_text(value, data.text_field)]
        except ValueError as error:
            raise source.error(str(error), line) from None


def cell_text(value: Any, field: str) -> str:
    """A table cell as a document. An empty cell is an empty document, which is skipped."""
    if not isinstance(value, str | None):
        raise ValueError(f"has {str(value)[:40]} in {field!r}, which is not text. Check data.text_field.")
    try:
        (value or "").encode()
    except UnicodeError:
        raise ValueError("holds half of a surrogate pair, which is not a character. Remove it.") from None
    return (value or "").replace("\r\n", "\n").replace("\r", "\n")


def no_such_field(field: str, names: Iterable[str]) -> str:
    return f"has no field {field!r}. Set data.text_field. {suggest(field, [name[:40] for name in names][:20])}"


def _json_rows(source: Source, data: DataSettings) -> Iterator[tuple[int | None, Any]]:
    lines = enumerate(read_lines(source, data.encoding), start=1)
    for number, line in lines:
        # Files that were joined with `cat` can have a byte-order mark at the start of any line.
        if not (line := line.lstrip("\ufeff \t\n")):
            continue
        is_array = line.startswith("[") and (source.suffix == ".json" or number == 1)
        try:
            value = json.loads(line + "".join(rest for _, rest in lines) if is_array else line, strict=False)
        except (ValueError, RecursionError) as error:
            place = number + getattr(error, "lineno", 1) - 1 if is_array else number
            found = getattr(error, "msg", "it is too large or too deep")
            raise source.error(f"is not valid JSON: {found}. Each line must hold one object.", place) from None
        for row in value if is_array else [value]:
            place_of_row = None if is_array else number
            if not isinstance(row, dict):
                raise source.error(
                    f'holds a row that is not an object like {{"{data.text_field}": "..."}}.', place_of_row
                )
            if data.text_field not in row:
                raise source.error(no_such_field(data.text_field, row), place_of_row)
            yield place_of_row, row[data.text_field]


def _csv_rows(source: Source, data: DataSettings) -> Iterator[tuple[int | None, Any]]:
    csv.field_size_limit(1 << 30)
    lines = read_lines(source, data.encoding)
    head = list(itertools.islice(lines, _HEADER_LINES))
    if not head:
        return
    header_line, delimiter, names = _find_header(source, head, data.text_field)
    column = (
        names.index(data.text_field) if data.text_field in names else _folded(names).index(data.text_field.casefold())
    )
    reader = csv.reader(itertools.chain(head[header_line:], lines), delimiter=delimiter, strict=True)
    line = header_line + 1
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            if any(cells[len(names) :]) or (any(cells) and len(row) <= column):
                advice = f"Put quotes around text that holds {delimiter!r} or a line break."
                raise source.error(f"has {len(row)} fields where the header has {len(names)}. {advice}", line)
            if any(cells) and cells != names:
                yield line, row[column]
            line = header_line + reader.line_num + 1
    except csv.Error as error:
        raise source.error(
            f'is not valid CSV: {error}. Close each quote, and write a quote in text as "".', line
        ) from None


def _find_header(source: Source, head: list[str], field: str) -> tuple[int, str, list[str]]:
    """The header's line number, its delimiter and its names. Spreadsheets may put a title above it."""
    delimiters = "\t" + _DELIMITERS if source.suffix == ".tsv" else _DELIMITERS
    readings = [
        (number, delimiter, [name.strip() for name in next(csv.reader([line], delimiter=delimiter), [])])
        for number, line in enumerate(head, start=1)
        for delimiter in delimiters
    ]
    for reading in readings:
        if field.casefold() in _folded(reading[2]):
            return reading
    first_row = max((names for number, _, names in readings if number == 1), key=len)
    raise source.error(no_such_field(field, first_row), 1)


def _folded(names: list[str]) -> list[str]:
    return [name.casefold() for name in names]

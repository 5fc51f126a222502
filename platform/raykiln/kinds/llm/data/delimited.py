"""One column of a CSV or TSV file. The header is the line that names it, and a row may stop after it."""

import csv
import itertools
from collections.abc import Iterable, Iterator

from raykiln.data.files import read_lines
from raykiln.data.rows import split_rows, split_tsv_rows, used_width
from raykiln.errors import suggest
from raykiln.kinds.llm.data.settings import DataSettings
from raykiln.kinds.llm.data.sources import Source

_DELIMITERS = ",;\t|"
_HEADER_LINES = 20
MOST_OFFERED = 20


def column_cells(source: Source, data: DataSettings) -> Iterator[str]:
    csv.field_size_limit(1 << 30)
    lines = read_lines(source, data.encoding)
    head = list(itertools.islice(lines, _HEADER_LINES))
    if not head:
        return
    header_line, delimiter, names = _find_header(source, head, data)
    column = _column(source, names, data.text_field, header_line)
    body = itertools.chain(head[header_line:], lines)
    if data.quotes == "auto" and delimiter == "\t" and '"' not in head[header_line - 1]:
        rows = split_tsv_rows(source, body, header_line + 1, len(names), slice(column, column + 1))
    else:
        rows = split_rows(source, body, header_line + 1, delimiter, data.quotes)
    for line, row in rows:
        cells = [cell.strip() for cell in row]
        if any(cells[len(names) :]) or (any(cells) and len(row) <= column):
            advice = f"Quote text that holds {delimiter!r} or a line break, or correct data.delimiter or data.quotes."
            raise source.error(f"has {len(row)} fields where the header has {len(names)}. {advice}", line)
        if any(cells) and cells != names:
            yield row[column]


def _find_header(source: Source, head: list[str], data: DataSettings) -> tuple[int, str, list[str]]:
    """The header's line number, its delimiter and its names. Spreadsheets may put a title above it."""
    usual = "\t" + _DELIMITERS if source.suffix == ".tsv" else _DELIMITERS
    delimiters, field = usual if data.delimiter == "auto" else data.delimiter, data.text_field
    readings = [
        (number, delimiter, _names(line, delimiter))
        for number, line in enumerate(head, start=1)
        for delimiter in delimiters
    ]
    naming = [each for each in readings if field.casefold() in map(str.casefold, each[2])]
    for number, delimiter, names in naming:
        if _is_title(head[: number - 1], delimiter, len(names)):
            return number, delimiter, names
    line, _, names = next((each for each in readings if used_width(each[2]) > 1), readings[0])
    hint = f" If line {naming[0][0]} is the header, remove the lines above it." if naming else ""
    raise source.error(no_such_field(field, names) + hint, line)


def _is_title(lines: list[str], delimiter: str, width: int) -> bool:
    """Whether these lines can stand above a header of `width` names, and are not the start of a table themselves."""
    lines = [line for line in lines if not line.startswith(("# ", "#\n", "sep="))]
    if not any(used_width(_names(line, delimiter)) for line in lines):
        return True
    set_apart = not used_width(_names(lines[-1], delimiter))
    delimiters = delimiter if set_apart and width > 1 else _DELIMITERS
    widest = max(used_width(_names(line, each)) for line in lines for each in delimiters)
    is_prose = not any(mark in line.replace(", ", " ") for line in lines for mark in _DELIMITERS)
    return widest < max(width, 2) if set_apart else widest < width and (widest == 1 or is_prose)


def _names(line: str, delimiter: str) -> list[str]:
    return [name.strip() for name in next(csv.reader([line], delimiter=delimiter), [])]


def _column(source: Source, names: list[str], field: str, line: int) -> int:
    """An exact name wins. Another case is taken if only one column has it."""
    exact = [index for index, name in enumerate(names) if name == field]
    found = exact or [index for index, name in enumerate(names) if name.casefold() == field.casefold()]
    if len(found) > 1:
        columns = " and ".join(f"{names[index]!r} (column {index + 1})" for index in found[:2])
        raise source.error(f"has both {columns}. Rename one, and give the other in data.text_field.", line)
    return found[0]


def no_such_field(field: str, names: Iterable[str]) -> str:
    offered = [name[:60] for name in itertools.islice(names, MOST_OFFERED)]
    return f"has no field {field!r}. Set data.text_field. {suggest(field, offered)}"

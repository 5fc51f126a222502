"""One column of a CSV or TSV file, as the `csv` module reads it.

That must be told the delimiter and the quoting. `csv.Sniffer` would split the header `text` at the letter t, and takes
any cell between two quotes for a sign of quoting, which most TSV corpora do not have.
"""

import collections
import csv
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence

from raykiln.errors import suggest
from raykiln.kinds.llm.data.settings import DataSettings, Quoting
from raykiln.kinds.llm.data.sources import Source, read_lines

_DELIMITERS = ",;\t|"
_HEADER_LINES = 20
_EARLIER_LINES = 100
_SAMPLE_CHARACTERS = 1 << 20
_FEWEST_FOR_A_PATTERN = 3
_CELL = re.compile(r'"(?:[^"]++|"")*+"|[^\t\n]+')
"""As CSV's rules cut a text, with its quotes. Empty cells are passed over."""
MOST_OFFERED = 20

_Row = tuple[int, list[str]]
"""A row's first line, and its cells."""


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
        rows = _tsv_rows(source, body, header_line + 1, len(names), column)
    else:
        rows = _rows(source, body, header_line + 1, delimiter, data.quotes)
    for line, row in rows:
        cells = [cell.strip() for cell in row]
        if any(cells[len(names) :]) or (any(cells) and len(row) <= column):
            advice = f"Quote text that holds {delimiter!r} or a line break, or correct data.delimiter or data.quotes."
            raise source.error(f"has {len(row)} fields where the header has {len(names)}. {advice}", line)
        if any(cells) and cells != names:
            yield row[column]


def _rows(source: Source, lines: Iterator[str], first: int, delimiter: str, quotes: Quoting) -> Iterator[_Row]:
    reader = csv.reader(lines, delimiter=delimiter, quotechar=None if quotes == "text" else '"', strict=True)
    line = first
    try:
        for row in reader:
            yield line, row
            line = first + reader.line_num
    except csv.Error as error:
        advice = 'Close each quote, and write a quote in text as "". If its quotes are text, set data.quotes to text.'
        raise source.error(f"is not valid CSV: {error}. {advice}", line) from None


def _tsv_rows(source: Source, lines: Iterator[str], first: int, width: int, column: int) -> Iterator[_Row]:
    """Up to its first quote, a file reads the same whether quotes are CSV's or text."""
    earlier: collections.deque[str] = collections.deque(maxlen=_EARLIER_LINES)
    for number, line in enumerate(lines, start=first):
        if '"' in line:
            rest, sample = itertools.tee(itertools.chain([line], lines))
            quotes = _find_quotes(earlier, sample, width, column)
            del sample  # It would keep every line in memory.
            if quotes is None:
                advice = "Set data.quotes to csv if they only wrap a cell, or to text to keep them."
                raise source.error(f"has quotes that may be CSV's or part of the text. {advice}", number)
            yield from _rows(source, rest, number, "\t", quotes)
            return
        earlier.append(line)
        yield number, line.removesuffix("\n").split("\t")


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
    line, _, names = next((each for each in readings if _used_width(each[2]) > 1), readings[0])
    hint = f" If line {naming[0][0]} is the header, remove the lines above it." if naming else ""
    raise source.error(no_such_field(field, names) + hint, line)


def _is_title(lines: list[str], delimiter: str, width: int) -> bool:
    """Whether these lines can stand above a header of `width` names, and are not the start of a table themselves."""
    lines = [line for line in lines if not line.startswith(("# ", "#\n", "sep="))]
    if not any(_used_width(_names(line, delimiter)) for line in lines):
        return True
    set_apart = not _used_width(_names(lines[-1], delimiter))
    delimiters = delimiter if set_apart and width > 1 else _DELIMITERS
    widest = max(_used_width(_names(line, each)) for line in lines for each in delimiters)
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


def _used_width(cells: list[str]) -> int:
    """The number of cells, without the empty ones at the end."""
    return max((index + 1 for index, cell in enumerate(cells) if cell.strip()), default=0)


def _find_quotes(earlier: Sequence[str], lines: Iterator[str], width: int, column: int) -> Quoting | None:
    """Whether quotes are CSV's, by some `earlier` lines without one and a sample of the rest. None if unclear."""
    sample, room = [], _SAMPLE_CHARACTERS
    while room > 0 and (line := next(lines, None)):
        sample.append(line)
        room -= len(line)
    plain = [line.removesuffix("\n").split("\t") for line in sample]
    quoted = _csv_rows(sample, cut_short=room <= 0)
    as_text, as_csv = _fit(plain, width), quoted is not None and _fit(quoted, width)
    if as_text != as_csv:
        return "text" if as_text else "csv"
    if quoted is None:
        return "csv"  # Its reader names the line at fault.
    plain_texts, texts = ([row[column] for row in rows if any(row[column : column + 1])] for rows in (plain, quoted))
    cells = _CELL.findall("".join([*earlier, *sample]))
    wrapped, bare = ([cell for cell in cells if cell.startswith('"') == starts] for starts in (True, False))
    # With one column, every line has the header's width, and so that shows nothing. Nor do lines that are indented.
    merges = len(quoted) < len(plain)
    whole_rows = as_text and width > 1 and _indented(plain) == _indented(quoted)
    # A program that writes CSV doubles each quote in a cell, and wraps that cell.
    doubled = any('""' in cell[1:-1] or cell == '""' for cell in wrapped if not (whole_rows and "\n" in cell))
    stray = any('"' in cell for cell in bare)
    found: Quoting | None = None
    if doubled != stray:
        found = "csv" if doubled else "text"
    elif not doubled and merges:
        found = "text" if whole_rows else "csv" if as_text and width > 1 else None
    elif not doubled and (earlier or not all(text.startswith('"') for text in plain_texts)):
        found = _by_commas(wrapped, bare)
    return found or ("csv" if plain_texts == texts else None)


def _csv_rows(sample: list[str], *, cut_short: bool) -> list[list[str]] | None:
    reader, rows = csv.reader(sample, delimiter="\t", strict=True), []
    try:
        for row in reader:
            rows.append(row)
    except csv.Error:
        return rows if cut_short and reader.line_num == len(sample) else None
    return rows


def _fit(rows: list[list[str]], width: int) -> bool:
    return all(_used_width(row) <= width <= len(row) for row in rows if _used_width(row))


def _indented(rows: list[list[str]]) -> int:
    return sum(not row[0] for row in rows if any(row))


def _by_commas(wrapped: list[str], bare: list[str]) -> Quoting | None:
    """Some cells are wrapped for no need. Excel does that to each with a comma, or in some countries a semicolon."""
    if any(all(mark in cell for cell in wrapped) and not any(mark in cell for cell in bare) for mark in ",;"):
        return "csv" if len(wrapped) >= _FEWEST_FOR_A_PATTERN else None
    return "text"


def no_such_field(field: str, names: Iterable[str]) -> str:
    offered = [name[:60] for name in itertools.islice(names, MOST_OFFERED)]
    return f"has no field {field!r}. Set data.text_field. {suggest(field, offered)}"

"""Cut lines into rows of cells, and tell whether the quotes in a TSV file are CSV's or part of the text.

`csv.Sniffer` takes any cell between two quotes for a sign of quoting, which most TSV files of text do not have.
"""

import collections
import csv
import itertools
import re
from collections.abc import Iterator, Sequence

from raykiln.data.files import DataFile
from raykiln.data.settings import Quoting

_EARLIER_LINES = 100
_SAMPLE_CHARACTERS = 1 << 20
_FEWEST_FOR_A_PATTERN = 3
_CELL = re.compile(r'"(?:[^"]++|"")*+"|[^\t\n]+')
"""As CSV's rules cut a text, with its quotes. Empty cells are passed over."""

Row = tuple[int, list[str]]
"""A row's first line, and its cells."""


def split_rows(
    source: DataFile, lines: Iterator[str], first: int, delimiter: str, quotes: Quoting, *, spaced: bool = False
) -> Iterator[Row]:
    """`first` is the number of the first line. With `spaced`, spaces after a delimiter are not part of the cell."""
    csv.field_size_limit(1 << 30)
    quote = None if quotes == "text" else '"'
    reader = csv.reader(lines, delimiter=delimiter, quotechar=quote, skipinitialspace=spaced, strict=True)
    line = first
    try:
        for row in reader:
            yield line, row
            line = first + reader.line_num
    except csv.Error as error:
        other = f"If its quotes are text, set {source.setting('quotes')} to text."
        advice = f'Close each quote, and write a quote in text as "". {other}'
        raise source.error(f"is not valid CSV: {error}. {advice}", line) from None


def split_tsv_rows(source: DataFile, lines: Iterator[str], first: int, width: int, read: slice) -> Iterator[Row]:
    """Up to its first quote, a file reads the same whether quotes are CSV's or text. Only the cells `read` matter."""
    earlier: collections.deque[str] = collections.deque(maxlen=_EARLIER_LINES)
    for number, line in enumerate(lines, start=first):
        if '"' in line:
            rest, sample = itertools.tee(itertools.chain([line], lines))
            quotes = settle_quotes(source, number, earlier, sample, width, read)
            del sample  # It would keep every line in memory.
            yield from split_rows(source, rest, number, "\t", quotes)
            return
        earlier.append(line)
        yield number, line.removesuffix("\n").split("\t")


def settle_quotes(
    source: DataFile, line: int, earlier: Sequence[str], lines: Iterator[str], width: int, read: slice
) -> Quoting:
    """`lines` start at `line`, which is the first with a quote."""
    if (quotes := _find_quotes(list(earlier)[-_EARLIER_LINES:], lines, width, read)) is None:
        advice = f"Set {source.setting('quotes')} to csv if they only wrap a cell, or to text to keep them."
        raise source.error(f"has quotes that may be CSV's or part of the text. {advice}", line)
    return quotes


def used_width(cells: list[str]) -> int:
    """The number of cells, without the empty ones at the end."""
    width = len(cells)
    while width and not cells[width - 1].strip():
        width -= 1
    return width


def _find_quotes(earlier: Sequence[str], lines: Iterator[str], width: int, read: slice) -> Quoting | None:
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
    plain_texts, texts = ([cell for row in rows for cell in row[read] if cell] for rows in (plain, quoted))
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
    elif not doubled and (earlier or (plain_texts and not _has_quoted_column([row[read] for row in plain]))):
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
    return all(used_width(row) <= width <= len(row) for row in rows if used_width(row))


def _has_quoted_column(rows: list[list[str]]) -> bool:
    starts = ({cell[0] for cell in column if cell} for column in itertools.zip_longest(*rows))
    return {'"'} in starts


def _indented(rows: list[list[str]]) -> int:
    return sum(not row[0] for row in rows if any(row))


def _by_commas(wrapped: list[str], bare: list[str]) -> Quoting | None:
    """Some cells are wrapped for no need. Excel does that to each with a comma, or in some countries a semicolon."""
    if any(all(mark in cell for cell in wrapped) and not any(mark in cell for cell in bare) for mark in ",;"):
        return "csv" if len(wrapped) >= _FEWEST_FOR_A_PATTERN else None
    return "text"

"""Tell whether the quotes in a TSV file are CSV's, as pandas and Excel write them, or are part of the text.

Most TSV corpora have no quoting, and `csv.Sniffer` takes any cell between two quotes for a sign of it.
"""

import csv
import re
from collections.abc import Iterator, Sequence
from typing import Literal

Quotes = Literal["csv", "text"]

QUOTES_ADVICE = "Set data.quotes to csv if they only wrap a cell, or to text to keep them."
_SAMPLE_CHARACTERS = 1 << 20
_CELL = re.compile(r'"(?:[^"]++|"")*+"|[^\t\n]+')
"""As CSV's rules cut a text, with its quotes. Empty cells are passed over."""
_FEWEST_FOR_A_PATTERN = 3


def used_width(cells: list[str]) -> int:
    """The number of cells, without the empty ones at the end."""
    return max((index + 1 for index, cell in enumerate(cells) if cell.strip()), default=0)


def find_quotes(earlier: Sequence[str], lines: Iterator[str], width: int, column: int) -> Quotes | None:
    """From some `earlier` lines without a quote, and a sample of the rest. None if the file could be either."""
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
    found: Quotes | None = None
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
    return all(used_width(row) <= width <= len(row) for row in rows if used_width(row))


def _indented(rows: list[list[str]]) -> int:
    return sum(not row[0] for row in rows if any(row))


def _by_commas(wrapped: list[str], bare: list[str]) -> Quotes | None:
    """Some cells are wrapped for no need. Excel does that to each with a comma, or in some countries a semicolon."""
    if any(all(mark in cell for cell in wrapped) and not any(mark in cell for cell in bare) for mark in ",;"):
        return "csv" if len(wrapped) >= _FEWEST_FOR_A_PATTERN else None
    return "text"

"""Find a table's header among its first rows, and the delimiter that goes with it.

`csv.Sniffer` goes by the characters on each line, so a title or decimal commas mislead it. Here the `csv` module reads
the first lines with each delimiter, and the one under which the rows fit the header wins.
"""

import csv
import re
import statistics
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from raykiln.data.files import DataFile
from raykiln.data.rows import Row, used_width
from raykiln.data.settings import TableFormat, clean_name

HEAD_LINES = 200
"""How many lines show a table's shape."""
MISSING_WORDS = ("na", "n/a", "#n/a", "<na>", "nan", "null", "none", "\\n", "?", "-", "--", "\u2013", "\u2014", ".")
"""In any case. They stand for an empty cell only among numbers."""
UNNAMED = "Unnamed: "
"""As pandas calls a column without a name, so that it is known in a file that pandas saved again."""

_DELIMITERS = "\t,;|"
_NUMBER = re.compile(r"[-+]?[.,]?\d[\d.,]*([eE][-+]?\d+)?")


@dataclass(frozen=True)
class Header:
    line: int
    """0 if the table has none."""
    cells: list[str]
    """As they are written."""
    doubt: str = ""
    """Why this line may not be the header."""


def head_lines(settings: TableFormat) -> int:
    return HEAD_LINES + (settings.header if isinstance(settings.header, int) else 0)


def find_header(rows: Sequence[Row], settings: TableFormat, wanted: Collection[str]) -> Header | None:
    """`rows` are the first that are not blank. Those above the header are narrower than the table, or comments."""
    if settings.header == "none":
        return Header(0, [""] * len(rows[0][1])) if rows else None
    if settings.header != "auto":
        return next((Header(line, cells) for line, cells in rows if line == settings.header), None)
    if not rows:
        return None
    width = max(statistics.multimode(used_width(cells) for _, cells in rows[len(rows) // 2 :]))
    index = 0
    while index < len(rows) - 1 and _is_title(rows[index], rows[index + 1], width, wanted):
        index += 1
    (line, cells), below = rows[index], [cells for _, cells in rows[index + 1 :]]
    number = next(filter(_is_number, cells), None)
    if has_all(cells, wanted) or _heads_numbers(cells, below):
        return Header(line, cells)
    if index and rows[index - 1][0] == line - 1 and not _is_plain_title(rows[index - 1][1], cells, below):
        return Header(line, cells, f"has more cells than line {line - 1} above it")
    if number is not None:
        counts = [cell.strip() for cell in cells if _is_number(cell)]
        is_counted = len(counts) > 1 and counts == [str(each) for each in range(len(counts))]  # pandas' default names
        return Header(line, cells, "" if is_counted and not index else f"has the number {number.strip()}")
    return Header(line, cells)


def _is_title(row: Row, following: Row, width: int, wanted: Collection[str]) -> bool:
    line, cells = row
    if cells[0].startswith("# "):
        # NumPy writes its header as a comment.
        return used_width(cells) != width or not any(map(_is_number, following[1]))
    if has_all(cells, wanted) and (len(wanted) > 1 or not has_all(following[1], wanted)):
        return False
    if width == 1 and used_width(cells) == 1:
        return following[0] > line + 1 and has_all(following[1], wanted)
    return used_width(cells) < width


def _is_plain_title(title: list[str], cells: list[str], below: list[list[str]]) -> bool:
    """Otherwise it may be the header of one column of sentences, which their commas cut into pieces."""
    if title[0].startswith("#") or (len(title) == len(cells) and sum(map(bool, title)) == 1):
        return True
    return used_width(title) == 1 and not cells[-1].startswith(" ") and set(map(len, below)) == {len(cells)}


def has_all(cells: list[str], wanted: Collection[str]) -> bool:
    return bool(wanted) and set(wanted) <= set(map(clean_name, cells))


def _is_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell.strip()))


def _is_empty(cell: str) -> bool:
    return cell.strip().casefold() in ("", *MISSING_WORDS)


def _heads_numbers(cells: list[str], below: list[list[str]]) -> bool:
    """Whether one of the cells is a word above a column of numbers."""
    for index, cell in enumerate(cells):
        if not _is_empty(cell) and not _is_number(cell):
            column = [row[index] for row in below if index < len(row) and not _is_empty(row[index])]
            if column and all(map(_is_number, column)):
                return True
    return False


def find_delimiter(
    source: DataFile, lines: list[str], settings: TableFormat, wanted: Collection[str]
) -> tuple[str, Header | None]:
    declared = re.fullmatch(rf'"?sep=([{_DELIMITERS}])"?\s*', lines[0]) if lines else None  # Excel's own hint
    if declared:
        lines = ["\n", *lines[1:]]
    given = settings.delimiter if settings.delimiter != "auto" else declared[1] if declared else None
    rows = {each: head_rows(lines, each, settings) for each in given or _DELIMITERS}
    headers = {each: find_header(rows[each], settings, wanted) for each in rows}
    if given:
        return given, headers[given]
    readings = {
        each: header
        for each, header in headers.items()
        if header and len(header.cells) > 1 and not _is_one_column(header, rows[each])
    }
    # Decimal commas cut the rows evenly too, but that reading takes the true header for a title, and a row for it.
    taken = {
        line
        for each, header in readings.items()
        for line, cells in rows[each]
        if not header.doubt and line > header.line > 0 and len(cells) == len(header.cells)
    }
    ranks = {
        each: (named, _fit(header, rows[each]))
        for each, header in readings.items()
        if (named := has_all(header.cells, wanted)) or header.line not in taken
    }
    if not ranks:
        # One column. A delimiter that is in no row leaves its commas alone.
        order = _DELIMITERS if source.suffix == ".tsv" else ",;\t|"
        delimiter = min(order, key=lambda each: sum(len(cells) > 1 for _, cells in rows[each]))
        return delimiter, headers[delimiter]
    best = [each for each in ranks if ranks[each] == max(ranks.values())]
    # Names and cells hold commas and semicolons, but seldom tabs.
    if best[:2] == [",", ";"] and (header := headers[";"]):
        advice = f"Set {source.setting('delimiter')} to ',' or ';'."
        raise source.error(f"can be cut into cells at its commas or at its semicolons. {advice}", header.line or 1)
    return best[0], headers[best[0]]


def head_rows(lines: list[str], delimiter: str, settings: TableFormat) -> list[Row]:
    """Leniently, as the delimiter may be the wrong one and the last line may end inside a cell."""
    csv.field_size_limit(1 << 30)
    skipped = settings.header - 1 if isinstance(settings.header, int) else 0
    reader = csv.reader(lines[skipped:], delimiter=delimiter, quotechar=None if settings.quotes == "text" else '"')
    rows, line = [], skipped + 1
    for cells in reader:
        if used_width(cells):
            rows.append((line, cells))
        line = skipped + reader.line_num + 1
    return rows


def _is_one_column(header: Header, rows: list[Row]) -> bool:
    """Whether the line that looks like a title is the header, above sentences or numbers with commas in them."""
    if not header.doubt or len(rows[0][1]) > 1:
        return False
    is_number = all(map(_is_number, header.cells))
    return len(header.cells) == 2 if is_number else _fit(header, rows) < 1 or header.cells[-1].startswith(" ")


def _fit(header: Header, rows: list[Row]) -> float:
    """The share of the rows that have the header's width."""
    fits = [
        used_width(cells) <= len(header.cells) and used_width(header.cells) <= len(cells)
        for line, cells in rows
        if line >= header.line
    ]
    return statistics.fmean(fits)


def column_names(source: DataFile, header: Header | None, settings: TableFormat) -> list[str]:
    """One for each cell of the header. A name may come twice."""
    key = source.setting("header")
    if header is None:
        if isinstance(settings.header, int):
            raise source.error(f"has nothing on line {settings.header}. Correct {key}.")
        raise source.error("is empty. Give a table with a header and rows.")
    if settings.names and settings.header == "auto":
        advice = (
            f"Set {key} to {header.line} if {source.setting('names')} replaces this line, or to none if it is a row."
        )
        raise source.error(f"may be a header or a row. {advice}", header.line)
    if header.doubt:
        advice = f"Set {key} to the header's line, or to none and list the columns in {source.setting('names')}."
        raise source.error(f"{header.doubt}, so it may not be the header. {advice}", header.line)
    if settings.names:
        if not used_width(header.cells) <= len(settings.names) <= len(header.cells):
            counts = f"has {len(header.cells)} columns, and {source.setting('names')} has {len(settings.names)}"
            raise source.error(f"{counts}. Name each column.", header.line)
        return settings.names
    if not header.line:
        return [f"column_{index + 1}" for index in range(len(header.cells))]
    return [clean_name(cell) or f"{UNNAMED}{index}" for index, cell in enumerate(header.cells)]

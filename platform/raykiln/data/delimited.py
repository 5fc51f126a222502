"""The rows of a CSV or TSV file, in batches of columns.

Arrow is several times quicker than the `csv` module, but counts no lines and lets a stray quote pass. So it reads the
blocks in which each line is a well-formed row, and the `csv` module reads the others and names their faults.
"""

import collections
import functools
import io
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv as arrow_csv

from raykiln.data.cells import trimmed
from raykiln.data.files import DataFile, read_text
from raykiln.data.header import Header
from raykiln.data.rows import Row, settle_quotes, split_rows, used_width
from raykiln.data.settings import Quoting

BLOCK_CHARACTERS = 1 << 21

_Cells = tuple[Any, list[Any]]
"""The rows' lines, and an array of text for each column."""


@dataclass(frozen=True)
class Layout:
    header: Header
    first_line: int
    """The one after the header."""
    delimiter: str
    quotes: Quoting
    spaced: bool
    """Whether a space follows each delimiter."""
    width: int

    @classmethod
    def of(cls, head: list[str], header: Header, delimiter: str, quotes: Quoting, width: int) -> "Layout":
        text = head[max(header.line - 1, 0)]
        if quotes == "auto" and (delimiter != "\t" or (header.line and '"' in text)):
            quotes = "csv"
        first = header.line + 1 + sum(cell.count("\n") for cell in header.cells)
        return cls(header, first, delimiter, quotes, 0 < text.count(f"{delimiter} ") == text.count(delimiter), width)


def delimited_batches(source: DataFile, encoding: str, layout: Layout) -> Iterator[_Cells]:
    # Each column of a block has a fixed cost, so a wide table gets larger blocks.
    characters = BLOCK_CHARACTERS * min(layout.width // 100 + 1, 8)
    blocks, line = _blocks(source, encoding, layout.first_line - 1, characters), layout.first_line
    while block := next(blocks, ""):
        if layout.quotes == "auto" and '"' in block:
            block += next(blocks, "")  # The first quote may be near its end.
            layout = replace(layout, quotes=_quotes(source, line, block, layout.width))
        if columns := _regular(block, layout):
            count = len(columns[0])
            yield _without_blanks(np.arange(line, line + count), columns, layout)
            line += count
            continue
        # A quoted cell may run on into the next block, which is then read in this way too.
        waiting, rows, size = collections.deque(io.StringIO(block)), [], 0
        lines = _Lines(waiting, blocks)
        for row in split_rows(source, lines, line, layout.delimiter, layout.quotes, spaced=layout.spaced):
            rows.append(row)
            if not waiting or lines.characters - size > characters:
                yield _without_blanks(*_columns(source, rows, layout), layout)
                rows, size = [], lines.characters
            if not waiting:
                break
        line += lines.count


@dataclass
class _Lines:
    """The lines that wait, and after them those of further blocks."""

    waiting: collections.deque[str]
    blocks: Iterator[str]
    count: int = 0
    characters: int = 0

    def __iter__(self) -> "_Lines":
        return self

    def __next__(self) -> str:
        if not self.waiting:
            self.waiting.extend(io.StringIO(next(self.blocks)))
        self.count += 1
        self.characters += len(self.waiting[0])
        return self.waiting.popleft()


def _blocks(source: DataFile, encoding: str, skipped: int, characters: int) -> Iterator[str]:
    """The text after the first `skipped` lines, in pieces that end with a line."""
    parts, size = list[str](), 0
    for text in read_text(source, encoding):
        if skipped:
            *above, text = text.split("\n", skipped)
            if skipped := skipped - len(above):
                continue
        size += len(text)
        if size >= characters and (end := text.rfind("\n") + 1):
            yield "".join([*parts, text[:end]])
            parts, size, text = [], 0, text[end:]
        parts.append(text)
    # DOS ended a file with this character.
    if rest := "".join(parts).removesuffix("\x1a"):
        yield rest if rest.endswith("\n") else f"{rest}\n"


def _quotes(source: DataFile, line: int, text: str, width: int) -> Quoting:
    start = text.rfind("\n", 0, text.index('"')) + 1
    earlier = list(io.StringIO(text[:start]))
    return settle_quotes(source, line + len(earlier), earlier, io.StringIO(text[start:]), width, slice(None))


def _regular(block: str, layout: Layout) -> list[Any] | None:
    """The columns, if each line is one row of the header's width."""
    is_quoted, data = layout.quotes == "csv" and '"' in block, block.encode()
    if is_quoted:
        mark = f"[{layout.delimiter}\n]"
        pattern = f'^(?:(?:"(?:[^"\n]|"")*"|[^"{layout.delimiter}\n]*){mark})*$'
        if layout.spaced or not pc.match_substring_regex(pa.scalar(data), pattern).as_py():
            return None
    # An end of line after a last delimiter makes one more column, which must then be empty.
    width = layout.width + block.endswith(f"{layout.delimiter}\n") * (
        not is_quoted and block.count(layout.delimiter, 0, block.index("\n")) == layout.width
    )
    names = list(map(str, range(width)))
    try:
        table = arrow_csv.read_csv(
            pa.py_buffer(data),
            arrow_csv.ReadOptions(column_names=names, use_threads=False, block_size=len(data) + 1),
            arrow_csv.ParseOptions(delimiter=layout.delimiter, quote_char=is_quoted and '"', ignore_empty_lines=False),
            arrow_csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), check_utf8=False),
        )
    except pa.ArrowInvalid:
        return None
    columns = [column.chunk(0) if column.num_chunks == 1 else column.combine_chunks() for column in table.columns]
    if width > layout.width and pc.max(pc.binary_length(columns.pop())).as_py():
        return None
    return [pc.ascii_ltrim(column, " ") for column in columns] if layout.spaced else columns


def _columns(source: DataFile, rows: list[Row], layout: Layout) -> _Cells:
    width, fewest = layout.width, used_width(layout.header.cells) if layout.header.line else layout.width
    for line, cells in rows:
        if len(cells) != width:
            if (used := used_width(cells)) > width or (used and len(cells) < fewest):
                raise _ragged(source, line, len(cells), layout)
            cells[:] = (cells + [""] * width)[:width]
    columns = zip(*(cells for _, cells in rows), strict=True)
    return np.array([line for line, _ in rows]), [pa.array(column, pa.string()) for column in columns]


def _ragged(source: DataFile, line: int, count: int, layout: Layout) -> Exception:
    if count > layout.width:
        fix = f"Quote a cell that holds {layout.delimiter!r}"
    else:
        fix = f"Give each empty cell its {layout.delimiter!r}, remove the line if it is a note"
    keys = "{}, {} or {}".format(*map(source.setting, ("delimiter", "header", "quotes")))
    other = f"line {layout.header.line}, the header," if layout.header.line else "the first row"
    cells = f"{count} cell{'s' * (count > 1)}"
    return source.error(f"has {cells} where {other} has {layout.width}. {fix}, or correct {keys}.", line)


def _without_blanks(lines: Any, columns: list[Any], layout: Layout) -> _Cells:
    """Nor the header again, as files that were joined have it."""
    unwanted = [[""] * layout.width]
    if layout.width > 1 and layout.header.line:
        unwanted.append([cell.strip() for cell in layout.header.cells])
    first = trimmed(columns[0])
    for cells in unwanted:
        if pc.any(pc.equal(first, cells[0])).as_py():
            same = (pc.equal(trimmed(column), cell) for column, cell in zip(columns, cells, strict=False))
            kept = pc.invert(functools.reduce(pc.and_, same))
            lines, columns = lines[np.asarray(kept)], [column.filter(kept) for column in columns]
    return lines, columns

"""The documents in a text, JSON or CSV file.

These are parsed line by line, so that an error can name its line and a large file is never whole in memory.
"""

import functools
import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from raykiln.data.files import read_lines, read_text
from raykiln.errors import InputError
from raykiln.kinds.llm.data.delimited import MOST_OFFERED, column_cells, no_such_field
from raykiln.kinds.llm.data.settings import DataSettings
from raykiln.kinds.llm.data.sources import Source
from raykiln.kinds.llm.hf.chat import Chat, turns_of

_DECODER = json.JSONDecoder(strict=False)
# Files that were joined with `cat` can have a byte-order mark at the start of any line.
_GAP = re.compile("[\ufeff \t\n]*")
Document = Iterable[str]
"""A document's text, in chunks of any size."""
Blame = Callable[[str], InputError]
"""Makes an error of a message, with the row's place before it."""

_DEEPEST_OFFERED = 5


def read_documents(source: Source, data: DataSettings) -> Iterator[Document]:
    """A text file is one document, and each row of a table is one."""
    if source.format == "text":
        yield read_text(source, data.encoding)
    elif source.format == "csv":
        yield from ([cell] for cell in column_cells(source, data))
    else:
        for line, value in _json_values(source, data.encoding):
            if source.suffix == ".json" and _is_rows_by_id(value, data.text_field):
                value = list(value.values())
            is_array = isinstance(value, list)
            field = _field_in_wrapper(source, value, data.text_field) if source.suffix == ".json" else data.text_field
            error = functools.partial(source.error, line=None if is_array else line)
            for row in value if is_array else [value]:
                yield from row_documents(row, field, error)


def _json_values(source: Source, encoding: str) -> Iterator[tuple[int, Any]]:
    """Each with its first line. Only a file whose first value spans lines is read whole."""
    lines, first = enumerate(read_lines(source, encoding), start=1), True
    for number, line in lines:
        if _GAP.fullmatch(line):
            continue
        opens = line.lstrip("\ufeff \t").startswith("[") or line.rstrip()[-1:] in "{[,"
        whole = first and (opens or (source.suffix == ".json" and not line.rstrip().endswith("}")))
        text, end, start, first = line + "".join(rest for _, rest in lines) if whole else line, 0, 0, False
        place = number
        while (gap := _GAP.match(text, end)) and gap.end() < len(text):
            place, start = place + text.count("\n", start, gap.end()), gap.end()
            try:
                value, end = _DECODER.raw_decode(text, start)
            except (ValueError, RecursionError) as error:
                place = number + getattr(error, "lineno", 1) - 1 if whole else number
                found = getattr(error, "msg", "it is too large or too deep")
                advice = "Correct it there." if whole else "Each line must hold one object."
                raise source.error(f"is not valid JSON: {found}. {advice}", place) from None
            yield place, value


def _is_rows_by_id(value: Any, field: str) -> bool:
    """Such as {"a": {"text": ...}, "b": {"text": ...}}."""
    rows = value.values() if isinstance(value, dict) and field not in value else ()
    return len(rows) > 1 and all(isinstance(row, dict) and field in row for row in rows)


def _field_in_wrapper(source: Source, value: Any, field: str) -> str:
    """In an object such as {"version": 1, "rows": [...]}, the field is that of its rows."""
    if not isinstance(value, dict) or any(f"{field}.".startswith(f"{key}.") for key in value):
        return field
    lists = {key: rows[0] for key, rows in value.items() if isinstance(rows, list) and rows}
    paths = [
        f"{key}.{field}"
        for key, row in lists.items()
        if isinstance(row, dict) and row.keys() & {field, field.partition(".")[0]}
    ]
    if len(paths) > 1:
        raise source.error(f"has several lists of rows. Set data.text_field to one of {', '.join(paths[:20])}.")
    return paths[0] if paths else field


def row_documents(row: Any, field: str, error: Blame) -> Iterator[Document]:
    """A dot in `field` goes into an object, or into each object of a list."""
    if not isinstance(row, dict):
        raise error(f'holds a row that is not an object like {{"{field}": "..."}}.')
    try:
        values = list(_values(row, field))
    except KeyError:
        raise error(no_such_field(field, text_fields(row) or row)) from None
    for value in values:
        # pandas' `to_json` writes a column as {"0": ..., "1": ...}.
        is_column = isinstance(value, dict) and value and all(key.isdecimal() for key in value)
        yield from (cell_document(cell, field, error) for cell in (value.values() if is_column else [value]))


def _values(node: Any, path: str) -> Iterator[Any]:
    if isinstance(node, list):
        for each in node:
            yield from _values(each, path)
    elif isinstance(node, dict):
        # A key may have dots of its own.
        key = max((key for key in node if f"{path}.".startswith(f"{key}.")), key=len, default=path)
        yield from [node[key]] if key == path else _values(node[key], path[len(key) + 1 :])
    elif node is not None:
        raise KeyError(path)


def cell_document(value: Any, field: str, error: Blame) -> Document:
    """An empty cell is an empty document, which is skipped."""
    turns = turns_of(value)
    if turns is None and not isinstance(value, str | None):
        inner = ", ".join(text_fields({field: value}))
        advice = (
            f"Set data.text_field to one of {inner}." if inner else "Check data.text_field, or give each text a row."
        )
        raise error(f"has {str(value)[:40]} in {field!r}, which is not text. {advice}")
    try:
        (json.dumps(turns, ensure_ascii=False, default=str) if turns else value or "").encode()
    except UnicodeError:
        raise error("holds half of a surrogate pair, which is not a character. Remove it.") from None
    return Chat(turns, error) if turns else [(value or "").replace("\r\n", "\n").replace("\r", "\n")]


def text_fields(row: dict[str, Any]) -> list[str]:
    """The names by which text can be read from the row."""

    def paths(node: Any, path: tuple[str, ...]) -> Iterator[str]:
        if isinstance(node, str) or turns_of(node):
            yield ".".join(path)
        elif len(path) < _DEEPEST_OFFERED:
            inner = node[0] if isinstance(node, list) and node else node
            for key, value in inner.items() if isinstance(inner, dict) else ():
                yield from paths(value, (*path, key))

    return list(itertools.islice(paths(row, ()), MOST_OFFERED))

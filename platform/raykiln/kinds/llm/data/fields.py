"""The documents in one row of a table, found by `data.text_field`."""

import itertools
import json
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from raykiln.errors import InputError, suggest
from raykiln.kinds.llm.data.chat import Chat, turns_of

Document = Iterable[str]
"""A document's text, in chunks of any size."""
Blame = Callable[[str], InputError]
"""Makes an error of a message, with the row's place before it."""

_MOST_OFFERED = 20
_DEEPEST_OFFERED = 5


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

    return list(itertools.islice(paths(row, ()), _MOST_OFFERED))


def no_such_field(field: str, names: Iterable[str]) -> str:
    offered = [name[:60] for name in itertools.islice(names, _MOST_OFFERED)]
    return f"has no field {field!r}. Set data.text_field. {suggest(field, offered)}"

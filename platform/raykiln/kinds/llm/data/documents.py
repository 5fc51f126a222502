"""The documents in a text, JSON or CSV file.

These are parsed line by line, so that an error can name its line and a large file is never whole in memory.
"""

import functools
import json
import re
from collections.abc import Iterator
from typing import Any

from raykiln.kinds.llm.data.decoding import read_lines, read_text
from raykiln.kinds.llm.data.delimited import column_cells
from raykiln.kinds.llm.data.fields import Document, row_documents
from raykiln.kinds.llm.data.settings import DataSettings
from raykiln.kinds.llm.data.sources import Source

_DECODER = json.JSONDecoder(strict=False)
# Files that were joined with `cat` can have a byte-order mark at the start of any line.
_GAP = re.compile("[\ufeff \t\n]*")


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

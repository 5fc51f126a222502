"""Print a run's metrics and its log a piece at a time, as they may not fit in memory."""

import io
import itertools
import json
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

from rich.cells import cell_len, set_cell_size

from raykiln.runs.series import Point, Series, side_by_side
from raykiln.terminal import answer_stream, columns, printable, say, show

T = TypeVar("T")

_BATCH = 4096


def print_log(parts: Iterable[str]) -> None:
    """Each state of a progress bar gets a line."""
    line_ends = io.IncrementalNewlineDecoder(None, translate=True)
    for part in parts:
        _write(printable(line_ends.decode(part)))
    _write(line_ends.decode("", final=True))


def print_log_json(run_id: str, parts: Iterator[str]) -> None:
    first = next(parts, "")  # A log that cannot be read leaves the error as the only JSON value.
    _write(f'{{"id": {json.dumps(run_id)}, "logs": "')
    for part in itertools.chain([first], parts):
        _write(json.dumps(part)[1:-1])
    _write('"}\n')


def print_points_json(series: Series, names: Iterable[str]) -> None:
    _write("{")
    for place, name in enumerate(dict.fromkeys(names)):
        _write(f"{', ' * bool(place)}{json.dumps(name)}: [")
        for number, batch in enumerate(_batches(series[name])):
            points = [(step, value if math.isfinite(value) else None) for step, value in batch]
            _write(", " * bool(number) + json.dumps(points)[1:-1])
        _write("]")
    _write("}\n")


def print_points(series: Series, names: Sequence[str]) -> None:
    """A row for each step, and a column for each name."""
    header = ["step", *map(printable, names)]
    widths = list(map(cell_len, header))
    for column, name in enumerate(names, start=1):
        for batch in _batches(series[name]):
            widths[0] = max(widths[0], len(str(batch[0][0])), len(str(batch[-1][0])))
            widths[column] = max(widths[column], *(len(show(value)) for _, value in batch))
    say("  ".join(map(set_cell_size, header, widths)).rstrip())
    for rows in _batches(side_by_side([series[name] for name in names])):
        cells = ((str(step), *map(show, values)) for step, values in rows)
        _write("".join("  ".join(map(str.ljust, row, widths)).rstrip() + "\n" for row in cells))


def print_summary(series: Series) -> None:
    rows = [(name, *map(show, _summary(points))) for name, points in series.items()]
    say(columns([("METRIC", "POINTS", "FIRST", "LAST", "MIN", "MAX"), *rows]))


def _summary(points: Iterator[Point]) -> tuple[float, ...]:
    count, (_, first) = 1, next(points)
    last = low = high = first
    for batch in _batches(points):
        values = [value for _, value in batch]
        count, last, low, high = count + len(values), values[-1], min(low, *values), max(high, *values)
    return count, first, last, low, high


def _batches(items: Iterator[T]) -> Iterator[list[T]]:
    return iter(lambda: list(itertools.islice(items, _BATCH)), [])


def _write(text: str) -> None:
    print(text, end="", file=answer_stream(), flush=True)

"""A run's metrics by name and step, in memory that does not grow with the run."""

import itertools
import marshal
import math
import operator
import os
import tempfile
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

from raykiln.runs.journal import JournalReader
from raykiln.storage.store import Store, naming_refusals

Point = tuple[int, float]
P = TypeVar("P", bound=Sequence[float])

_MOST_UNSORTED = 100_000
_BLOCK_POINTS = 4096
_BYTES_IN_MEMORY = 4 << 20


class _Block(NamedTuple):
    """Points in order of step, in the file. Of two blocks that have one step, that at the higher offset is later."""

    first_step: int
    last_step: int
    offset: int
    size: int


class Series(Mapping[str, Iterator[Point]]):
    """Each look-up gives a new iterator over a metric's points, in order of step and one per step.

    A redone step can come any time later in the journal, so the points are sorted through a temporary file.
    """

    def __init__(self) -> None:
        self._unsorted: dict[str, dict[int, float]] = defaultdict(dict)
        self._unsorted_count = 0
        self._blocks: dict[str, list[_Block]] = {}
        self._file = tempfile.SpooledTemporaryFile(_BYTES_IN_MEMORY, prefix="raykiln-")  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def add(self, step: int, metrics: Mapping[str, float]) -> None:
        """A value replaces an earlier one of the same step."""
        for name, value in metrics.items():
            self._unsorted[name][step] = value
        self._unsorted_count += len(metrics)
        if self._unsorted_count >= _MOST_UNSORTED:
            self._write_blocks()

    def __iter__(self) -> Iterator[str]:
        return iter(sorted(self._blocks.keys() | self._unsorted.keys()))

    def __len__(self) -> int:
        return len(self._blocks.keys() | self._unsorted.keys())

    def __getitem__(self, name: str) -> Iterator[Point]:
        self._write_blocks()
        return itertools.chain.from_iterable(self._merged(sorted(self._blocks[name])))

    def _write_blocks(self) -> None:
        for name, by_step in self._unsorted.items():
            points = sorted(by_step.items())
            for start in range(0, len(points), _BLOCK_POINTS):
                block, offset = points[start : start + _BLOCK_POINTS], self._file.seek(0, os.SEEK_END)
                with naming_refusals(Path(tempfile.gettempdir())):
                    size = self._file.write(marshal.dumps(block))
                self._blocks.setdefault(name, []).append(_Block(block[0][0], block[-1][0], offset, size))
        self._unsorted.clear()
        self._unsorted_count = 0

    def _merged(self, blocks: list[_Block]) -> Iterator[list[Point]]:
        overlap: dict[int, tuple[int, float]] = {}
        for block, next_step in zip(blocks, [*(each.first_step for each in blocks[1:]), math.inf], strict=True):
            self._file.seek(block.offset)
            points = marshal.loads(self._file.read(block.size))
            if not overlap and block.last_step < next_step:
                yield points
                continue
            for step, value in points:
                if step not in overlap or overlap[step][0] < block.offset:
                    overlap[step] = block.offset, value
            yield [(step, overlap.pop(step)[1]) for step in sorted(overlap) if step < next_step]


def read_series(segments: Store, wanted: Callable[[str], bool] | None = None) -> Series:
    """Where a step was redone, the latest attempt wins."""
    series = Series()
    for entry in JournalReader(segments).new_entries():
        metrics = entry.metrics
        series.add(entry.step, {name: metrics[name] for name in filter(wanted, metrics)} if wanted else metrics)
    return series


def read_last_points(segments: Store) -> dict[str, list[Point]]:
    """Each metric's curve, cut down to its point with the highest step."""
    last: dict[str, Point] = {}
    for entry in JournalReader(segments).new_entries():
        for name, value in entry.metrics.items():
            if name not in last or entry.step >= last[name][0]:
                last[name] = entry.step, value
    return {name: [point] for name, point in sorted(last.items())}


def side_by_side(curves: Sequence[Iterator[Point]]) -> Iterator[tuple[int, list[float | None]]]:
    """Each step that some curve has, with every curve's value there or None."""
    heads = [next(curve, None) for curve in curves]
    while steps := [head[0] for head in heads if head]:
        step, values = min(steps), list[float | None]()
        for index, head in enumerate(heads):
            if head and head[0] == step:
                values.append(head[1])
                heads[index] = next(curves[index], None)
            else:
                values.append(None)
        yield step, values


def outline(points: Iterable[P], most: int) -> list[P]:
    """A line to draw: all of `points` if there are `most` at most, or else no more than that and with every spike.

    It has the first and the last point, and the lowest and the highest of each stretch. The values must be finite.
    """
    rest = iter(points)
    if len(start := list(itertools.islice(rest, most + 1))) <= most:
        return start
    rest, last, width, stretches = itertools.chain(start, rest), start[-1], 2, list[list[P]]()
    while stretch := list(itertools.islice(rest, width)):
        if len(stretches) == (most - 2) // 4 * 2:
            stretches = [_extremes(one + other) for one, other in zip(stretches[::2], stretches[1::2], strict=True)]
            stretch += itertools.islice(rest, width)
            width *= 2
        stretches.append(_extremes(stretch))
        last = stretch[-1]
    kept = [point for stretch in stretches for point in stretch]
    return [start[0]] * (kept[0] is not start[0]) + kept + [last] * (kept[-1] is not last)


def _extremes(points: list[P]) -> list[P]:
    values = list(map(operator.itemgetter(1), points))
    return [points[index] for index in sorted({values.index(min(values)), values.index(max(values))})]

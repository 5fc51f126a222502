"""The journal of a run's metrics and texts.

Each attempt writes numbered entries into immutable segments, `<attempt>.<first>-<end>.jsonl`. Small
segments are merged into larger ones as they pile up, so that a long run keeps few files.
"""

import contextlib
import json
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass, field, replace
from types import TracebackType
from typing import NamedTuple, Self

from raykiln.runs.clock import Clock
from raykiln.runs.store import Store

_FLUSH_SECONDS = 0.5
_MERGE_COUNT = 16


@dataclass(frozen=True)
class Entry:
    step: int
    time: float
    metrics: dict[str, float] = field(default_factory=dict)
    texts: dict[str, str] = field(default_factory=dict)
    files: tuple[str, ...] = ()
    """Paths under the run's artifacts."""


@dataclass(frozen=True)
class Progress:
    """Where an attempt stands. Unlike the journal, it is overwritten."""

    step: int
    total_steps: int
    seconds_left: float | None = None
    shown: dict[str, float] = field(default_factory=dict)
    """The few figures to show beside the progress bar, by label."""
    attempt: int = 0
    """Filled in by the journal."""


class _Segment(NamedTuple):
    attempt: int
    first: int
    end: int

    @property
    def name(self) -> str:
        return f"{self.attempt:06}.{self.first:010}-{self.end:010}.jsonl"

    @classmethod
    def parse(cls, name: str) -> "_Segment":
        return cls(*map(int, name.removesuffix(".jsonl").replace("-", ".").split(".")))


class Journal:
    """The writing side. Logging costs a list append: a thread does the writing."""

    def __init__(
        self, segments: Store, progress: Store, artifacts: Store, attempt: int, clock: Clock | None = None
    ) -> None:
        self._artifacts, self._clock = artifacts, clock
        self.on_progress: Callable[[Progress], None] | None = None
        self._segments, self._progress_store, self._attempt = segments, progress, attempt
        self._pending: list[Entry] = []
        self._progress: Progress | None = None
        self._written_progress: Progress | None = None
        own = [each for each in _list_segments(segments) if each.attempt == attempt]
        self._count = max((segment.end for segment in own), default=0)
        self._levels: list[list[_Segment]] = []
        self._writing = threading.Lock()
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._flush_until_closed, daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, kind: object, error: object, traceback: TracebackType | None) -> None:
        self._closed.set()
        self._thread.join()
        # The fault that ends the block says more than a failure to write after it.
        with contextlib.suppress(*[OSError] * (error is not None)):
            self.flush()

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        self._pending.append(Entry(step, time.time(), {name: float(value) for name, value in metrics.items()}))

    def log_text(self, step: int, name: str, text: str) -> None:
        self._pending.append(Entry(step, time.time(), texts={name: text}))

    def log_picture(self, step: int, name: str, png: bytes) -> None:
        self.log_file(step, f"pictures/{name}/step-{step:07}.png", png)

    def log_file(self, step: int, path: str, data: bytes) -> None:
        self._artifacts.write(path, data)
        self._pending.append(Entry(step, time.time(), files=(path,)))

    def set_progress(self, progress: Progress) -> None:
        self._progress = progress
        if self._clock:
            self._clock.reach(progress.step)
        if self.on_progress:
            self.on_progress(progress)

    def saving(self) -> contextlib.AbstractContextManager[None]:
        """Counts the block as time for which a checkpoint held up the work."""
        return self._clock.saving() if self._clock else contextlib.nullcontext()

    def flush(self) -> None:
        """Write all that was logged. Call this before a checkpoint, as a resume never redoes those steps."""
        with self._writing:
            if entries := self._pending[:]:
                segment = _Segment(self._attempt, self._count, self._count + len(entries))
                lines = (
                    json.dumps({key: value for key, value in vars(each).items() if value not in ({}, ())})
                    for each in entries
                )
                self._segments.write(segment.name, "".join(f"{line}\n" for line in lines).encode())
                del self._pending[: len(entries)]
                self._count = segment.end
                self._keep(segment, level=0)
            if (progress := self._progress) and progress is not self._written_progress:
                self._progress_store.write_json(
                    f"{self._attempt:06}.json", asdict(replace(progress, attempt=self._attempt))
                )
                self._written_progress = progress
            if self._clock:
                self._clock.write()

    def _keep(self, segment: _Segment, level: int) -> None:
        if level == len(self._levels):
            self._levels.append([])
        parts = self._levels[level]
        parts.append(segment)
        if len(parts) >= _MERGE_COUNT:
            merged = _Segment(self._attempt, parts[0].first, segment.end)
            self._segments.write(merged.name, b"".join(self._segments.read(part.name) for part in parts))
            self._levels[level] = []
            for part in parts:
                self._segments.remove(part.name)
            self._keep(merged, level + 1)

    def _flush_until_closed(self) -> None:
        while not self._closed.wait(_FLUSH_SECONDS):
            try:
                self.flush()
            except OSError:
                continue  # The entries stay pending. If the fault lasts, the caller's next flush raises it.


def _list_segments(store: Store) -> list[_Segment]:
    segments = [_Segment.parse(name) for name in store.names() if name.endswith(".jsonl")]
    return sorted(segments, key=lambda segment: (segment.attempt, segment.first, -segment.end))


class JournalReader:
    """The reading side. It may read while a run writes, and yields each entry once."""

    def __init__(self, segments: Store) -> None:
        self._segments = segments
        self._counts: dict[int, int] = {}

    def new_entries(self) -> Iterator[Entry]:
        """The entries since the last call, attempt by attempt."""
        # A merge can remove segments under the reader. They are then in a larger one, in the next listing.
        for last_try in (False, False, True):
            try:
                for segment in _list_segments(self._segments):
                    count = self._counts.get(segment.attempt, 0)
                    if segment.first > count and not last_try:
                        raise FileNotFoundError(segment.name)
                    if segment.end > count:
                        lines = self._segments.read(segment.name).splitlines()
                        self._counts[segment.attempt] = segment.end
                        yield from (Entry(**json.loads(line)) for line in lines[max(0, count - segment.first) :])
            except FileNotFoundError:
                continue
            return


def read_metrics(segments: Store) -> dict[str, list[tuple[int, float]]]:
    """One value per metric and step. Where a step was redone, the latest attempt wins."""
    series: dict[str, dict[int, float]] = {}
    for entry in JournalReader(segments).new_entries():
        for name, value in entry.metrics.items():
            series.setdefault(name, {})[entry.step] = value
    return {name: sorted(points.items()) for name, points in sorted(series.items())}


def read_latest_texts(segments: Store) -> dict[str, str]:
    entries = JournalReader(segments).new_entries()
    return {name: text for entry in entries for name, text in entry.texts.items()}

"""The journal of a run's metrics and texts.

Each attempt writes numbered entries into immutable segments, `<attempt>.<first>-<end>.jsonl`. Small
segments are merged into larger ones as they pile up, so that a long run keeps few files.
"""

import contextlib
import json
import logging
import re
import threading
import time
from collections.abc import Callable, Generator, Iterator, Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import NamedTuple, Self

from raykiln.runs.clock import Clock
from raykiln.runs.lease import numbered_files
from raykiln.storage.outages import BRIEF_SECONDS, waiting_up_to
from raykiln.storage.store import Store

logger = logging.getLogger(__name__)

TIMINGS = ("perf/", "seconds/")
"""The groups of metrics that differ between two runs of one job."""
_REMOTE_CLOCK_TURNS = 6
_MERGE_COUNT = 16
_SEGMENT_NAME = re.compile(r"(\d{6})\.(\d{10})-(\d{10})\.jsonl")


@dataclass(frozen=True)
class Entry:
    step: int
    time: float
    metrics: dict[str, float] = field(default_factory=dict)
    texts: dict[str, str] = field(default_factory=dict)
    files: tuple[str, ...] = ()
    """Paths under the run's artifacts."""
    params: dict[str, str] = field(default_factory=dict)
    """For MLflow, besides the job's. So are the tags."""
    tags: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Progress:
    """Where an attempt stands. Unlike the journal, it is overwritten."""

    step: int
    total_steps: int | None
    """None if the job does not know its length."""
    seconds_left: float | None = None
    shown: dict[str, float] = field(default_factory=dict)
    """The few figures to show beside the progress bar, by label."""
    attempt: int = 0
    """Filled in by the journal, as is the next."""
    entries: int = field(default=0, compare=False)
    """How many the attempt has written, so that a reader misses the last segment if it is gone."""


class _Segment(NamedTuple):
    attempt: int
    first: int
    end: int

    @property
    def name(self) -> str:
        return f"{self.attempt:06}.{self.first:010}-{self.end:010}.jsonl"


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

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self._closed.set()
        self._thread.join()
        # The fault that ends the block says more than a failure to write after it.
        if error is None:
            self.flush()
        else:
            with contextlib.suppress(OSError), waiting_up_to(BRIEF_SECONDS):
                self.flush()

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        self._pending.append(Entry(step, time.time(), {name: float(value) for name, value in metrics.items()}))

    def add(self, entry: Entry) -> None:
        """For what another process has logged, with its own time."""
        self._pending.append(entry)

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

    def flush(self, *, with_clock: bool = True) -> None:
        """Write all that was logged. Call this before a checkpoint, as a resume never redoes those steps."""
        with self._writing:
            if entries := self._pending[:]:
                segment = _Segment(self._attempt, self._count, self._count + len(entries))
                rows = ({key: value for key, value in vars(each).items() if value not in ({}, ())} for each in entries)
                self._segments.write(segment.name, "".join(f"{json.dumps(row)}\n" for row in rows).encode())
                del self._pending[: len(entries)]
                self._count = segment.end
                self._keep(segment, level=0)
            if (progress := self._progress) and (entries or progress is not self._written_progress):
                values = asdict(replace(progress, attempt=self._attempt, entries=self._count))
                self._progress_store.write_json(f"{self._attempt:06}.json", values)
                self._written_progress = progress
            if self._clock and with_clock:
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
        remote = self._segments.remote
        for turn, pause in enumerate(self._segments.write_pauses()):
            if self._closed.wait(pause):
                return
            try:
                with waiting_up_to(BRIEF_SECONDS):
                    self.flush(with_clock=not remote or turn % _REMOTE_CLOCK_TURNS == 0)
            except OSError:
                continue  # The entries stay pending. If the fault lasts, the caller's next flush raises it.


def _list_segments(store: Store) -> list[_Segment]:
    found = filter(None, map(_SEGMENT_NAME.fullmatch, store.names()))
    segments = [_Segment(*map(int, each.groups())) for each in found]
    return sorted(segments, key=lambda segment: (segment.attempt, segment.first, -segment.end))


def read_progress(store: Store) -> list[Progress]:
    """Each attempt's last, without those that are damaged."""
    found = (store.read_note(name, lambda values: Progress(**values)) for name in numbered_files(store))
    return list(filter(None, found))


def missing_and_stray(segments: Store, progress: Store) -> list[str]:
    """The faults of a journal that show without reading it, in words."""
    # The counts are read first, as they are written last.
    written = {each.attempt: each.entries for each in read_progress(progress)}
    listed = _list_segments(segments)
    while (gaps := _gaps(listed, written)) and listed != (listed := _list_segments(segments)):
        pass  # A merge was under way.
    strays = [name for name in segments.names() if not _SEGMENT_NAME.fullmatch(name)]
    return [
        *(_describe_gap(segments, gap) for gap in gaps),
        *(f"{segments / name} is no part of the journal, and is not read. Move it elsewhere." for name in strays),
    ]


def _gaps(listed: list[_Segment], written: Mapping[int, int]) -> list[_Segment]:
    gaps, counts = [], dict[int, int]()
    for segment in (*listed, *(_Segment(attempt, count, count) for attempt, count in written.items())):
        if segment.first > (count := counts.get(segment.attempt, 0)):
            gaps.append(_Segment(segment.attempt, count, segment.first))
        counts[segment.attempt] = max(count, segment.end)
    return gaps


def _describe_gap(segments: Store, gap: _Segment) -> str:
    missing = f"{gap.end - gap.first:,} entries of attempt {gap.attempt} are missing"
    return f"The journal has a gap: {missing}, as {segments / gap.name} is gone. Restore it from a copy."


class JournalReader:
    """The reading side. It may read while a run writes, and yields each entry once. It logs a spoilt line."""

    def __init__(self, segments: Store) -> None:
        self._segments = segments
        self._counts: dict[int, int] = {}

    def new_entries(self) -> Iterator[Entry]:
        """The entries since the last call, attempt by attempt."""
        # A merge can remove segments under the reader. They are then in a larger one, in the next listing.
        before = None
        while True:
            listed = _list_segments(self._segments)
            if (yield from self._read(listed, settled=listed == before)):
                return
            before = listed

    def _read(self, listed: list[_Segment], settled: bool) -> Generator[Entry, None, bool]:
        """False if it met a gap that a new listing may close."""
        for segment in listed:
            count = self._counts.get(segment.attempt, 0)
            if segment.first > count and not settled:
                return False
            if segment.end > count:
                try:
                    lines = self._segments.read(segment.name).splitlines()
                except FileNotFoundError:
                    if not settled:
                        return False
                    lines = []
                self._counts[segment.attempt] = segment.end
                yield from self._parse(segment, lines, skipped=max(0, count - segment.first))
        return True

    def _parse(self, segment: _Segment, lines: list[bytes], skipped: int) -> Iterator[Entry]:
        place, spoilt = self._segments / segment.name, []
        for number, line in enumerate(lines[skipped:], start=skipped + 1):
            try:
                yield _entry(line)
            except (ValueError, TypeError, AttributeError):
                spoilt.append(number)
        if spoilt:
            more = f", as are {len(spoilt) - 1:,} more lines" * (len(spoilt) > 1)
            logger.warning("%s:%d is damaged%s. The rest of the journal is read.", place, spoilt[0], more)
        if len(lines) < (whole := segment.end - segment.first):
            logger.warning("The journal has a gap: %s has %d of its %d lines.", place, len(lines), whole)


def _entry(line: bytes) -> Entry:
    entry = Entry(**json.loads(line))
    numbers = (entry.time, *entry.metrics.values())
    texts = (*entry.texts.values(), *entry.files, *entry.params.values(), *entry.tags.values())
    if type(entry.step) is not int or not set(map(type, numbers)) <= {int, float} or set(map(type, texts)) - {str}:
        raise ValueError
    return entry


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

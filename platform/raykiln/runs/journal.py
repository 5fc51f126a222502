"""The journal of a run's metrics and texts.

Each attempt writes numbered entries into immutable segments, `<attempt>.<first>-<end>.jsonl`. Small
segments are merged into larger ones as they pile up, so that a long run keeps few files. Merging ends at
`_FULL_BYTES`, so that no write takes longer as the run goes on.
"""

import contextlib
import itertools
import json
import logging
import re
import threading
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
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
_FULL_BYTES = 8 << 20
_READ_BYTES = 4 << 20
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
        """The segments that may still be merged, by how often they have been."""
        self._bytes_in_levels = 0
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
                self._segments.write(segment.name, data := "".join(f"{json.dumps(row)}\n" for row in rows).encode())
                del self._pending[: len(entries)]
                self._count = segment.end
                self._bytes_in_levels += len(data)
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
        if self._bytes_in_levels >= _FULL_BYTES:
            parts = sorted(itertools.chain(*self._levels))
            self._levels, self._bytes_in_levels = [], 0
            if len(parts) > 1:
                self._merge(parts)
                self._remove(parts)
        elif len(parts) >= _MERGE_COUNT:
            merged = self._merge(parts)
            self._levels[level] = []
            self._keep(merged, level + 1)
            self._remove(parts)

    def _merge(self, parts: list[_Segment]) -> _Segment:
        merged = _Segment(self._attempt, parts[0].first, parts[-1].end)
        self._segments.write(merged.name, b"".join(self._segments.read(part.name) for part in parts))
        return merged

    def _remove(self, parts: list[_Segment]) -> None:
        for part in parts:
            self._segments.remove(part.name)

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
    return _segments_among(store.names())


def _segments_among(names: Iterable[str]) -> list[_Segment]:
    found = filter(None, map(_SEGMENT_NAME.fullmatch, names))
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
    listed = _segments_among(names := segments.names())
    while (gaps := _gaps(listed, written)) and listed != (listed := _list_segments(segments)):
        pass  # A merge was under way.
    strays = [name for name in names if not _SEGMENT_NAME.fullmatch(name)]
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


@dataclass
class _Position:
    """How far a reader is in one attempt."""

    entries: int = 0
    size: int = 0
    """In bytes."""
    starts: dict[int, int] = field(default_factory=dict)
    """The size at each segment's first entry. A merge keeps the bytes, so this finds the place in a merged one."""


class JournalReader:
    """The reading side. It may read while a run writes, and yields each entry once. It logs a spoilt line."""

    def __init__(self, segments: Store, containing: bytes = b"") -> None:
        """Lines without `containing` are passed over, which is much quicker than parsing them."""
        self._segments, self._containing = segments, containing
        self._positions: dict[int, _Position] = {}
        self.attempt = 0
        """Of the entry that it yielded last."""

    def new_entries(self) -> Iterator[Entry]:
        """The entries that no earlier call has yielded, attempt by attempt."""
        # A merge can remove segments under the reader. They are then in a larger one, in the next listing.
        before = None
        while True:
            listed = _list_segments(self._segments)
            if (yield from self._read(listed, settled=listed == before)):
                break
            before = listed
        firsts = {segment[:2] for segment in listed}
        for attempt, position in self._positions.items():
            position.starts = {first: size for first, size in position.starts.items() if (attempt, first) in firsts}

    def _read(self, listed: list[_Segment], settled: bool) -> Generator[Entry, None, bool]:
        """False if it met a gap that a new listing may close."""
        for segment in listed:
            position = self._positions.setdefault(segment.attempt, _Position())
            if segment.first > position.entries:
                if not settled:
                    return False
                position.entries, position.starts = segment.first, {}
            if segment.end <= position.entries:
                continue
            try:
                yield from self._parse(segment, position)
            except FileNotFoundError:
                if not settled:
                    return False
            if (found := position.entries - segment.first) < (whole := segment.end - segment.first):
                place = self._segments / segment.name
                logger.warning("The journal has a gap: %s has %d of its %d lines.", place, found, whole)
            if found != whole:
                position.entries, position.starts = segment.end, {}
        return True

    def _parse(self, segment: _Segment, position: _Position) -> Iterator[Entry]:
        if segment.first == position.entries:
            position.starts[segment.first] = position.size
        if segment.first in position.starts:
            lines = self._lines(segment, position.size - position.starts[segment.first])
        else:
            lines = itertools.islice(self._lines(segment, 0), position.entries - segment.first, None)
        first_spoilt = spoilt = 0
        for line in lines:
            position.entries += 1
            position.size += len(line)
            if self._containing not in line:
                continue
            try:
                entry = _entry(line)
            except (ValueError, TypeError, AttributeError):
                first_spoilt, spoilt = first_spoilt or position.entries - segment.first, spoilt + 1
                continue
            self.attempt = segment.attempt
            yield entry
        if spoilt:
            place, more = self._segments / segment.name, f", as are {spoilt - 1:,} more lines" * (spoilt > 1)
            logger.warning("%s:%d is damaged%s. The rest of the journal is read.", place, first_spoilt, more)

    def _lines(self, segment: _Segment, offset: int) -> Iterator[bytes]:
        """With their ends. Release 0.1.0 merged without a limit, so a segment may hold a whole run."""
        rest = b""
        while len(data := self._segments.read(segment.name, offset, _READ_BYTES)) == _READ_BYTES:
            *lines, rest = (rest + data).splitlines(keepends=True)
            offset += _READ_BYTES
            yield from lines
        yield from (rest + data).splitlines(keepends=True)


def _entry(line: bytes) -> Entry:
    entry = Entry(**json.loads(line))
    numbers = (entry.time, *entry.metrics.values())
    texts = (*entry.texts.values(), *entry.files, *entry.params.values(), *entry.tags.values())
    if type(entry.step) is not int or not set(map(type, numbers)) <= {int, float} or set(map(type, texts)) - {str}:
        raise ValueError
    return entry


def read_metrics(segments: Store) -> dict[str, list[tuple[int, float]]]:
    """One value per metric and step. Where a step was redone, the latest attempt wins. It holds every point."""
    series: dict[str, dict[int, float]] = {}
    for entry in JournalReader(segments).new_entries():
        for name, value in entry.metrics.items():
            series.setdefault(name, {})[entry.step] = value
    return {name: sorted(points.items()) for name, points in sorted(series.items())}


def read_latest_texts(segments: Store) -> dict[str, str]:
    entries = JournalReader(segments, containing=b'"texts"').new_entries()
    return {name: text for entry in entries for name, text in entry.texts.items()}

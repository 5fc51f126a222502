"""Where a run's time went."""

import contextlib
import time
from collections.abc import Iterator

from raykiln.runs.record import AttemptRecord
from raykiln.storage.store import Store

ACTIVITIES = ("queued", "starting", "training", "saving", "redoing")
"""`starting` is all that an attempt does before its first step and after its last."""


class Clock:
    """Splits the time between a kind's reports of progress. Each attempt's sums are a file in `store`."""

    def __init__(self, store: Store, attempt: int, furthest_step: int) -> None:
        self._store, self._name, self._furthest_step = store, _file_name(attempt), furthest_step
        self._seconds = {"training": 0.0, "saving": 0.0, "redoing": 0.0} | _clocked(store, attempt)
        self._written = dict(self._seconds)
        self._mark: float | None = None

    def reach(self, step: int) -> None:
        now = time.monotonic()
        if self._mark is not None:
            self._seconds["redoing" if step <= self._furthest_step else "training"] += now - self._mark
        self._mark = now

    @contextlib.contextmanager
    def saving(self) -> Iterator[None]:
        started = time.monotonic()
        yield
        self._seconds["saving"] += (spent := time.monotonic() - started)
        if self._mark is not None:
            self._mark += spent

    def write(self) -> None:
        if (seconds := dict(self._seconds)) != self._written:
            self._store.write_json(self._name, seconds)
            self._written = seconds


def seconds_of(attempt: AttemptRecord, store: Store, now: float | None) -> dict[str, float]:
    """By activity. `now` is given for an attempt that is still going."""
    end = attempt.ended_at or now or attempt.started_at or attempt.queued_at
    start = attempt.started_at or end
    clocked = _clocked(store, attempt.number)
    seconds = {"queued": start - attempt.queued_at, "starting": end - start - sum(clocked.values()), **clocked}
    return {name: round(max(0.0, seconds.get(name, 0.0)), 3) for name in ACTIVITIES}


def _clocked(store: Store, attempt: int) -> dict[str, float]:
    return store.read_note(_file_name(attempt), dict) or {}


def _file_name(attempt: int) -> str:
    return f"{attempt:06}.json"

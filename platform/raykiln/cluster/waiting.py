"""Wait for a service while it makes progress, and say what is being waited for."""

import contextlib
import logging
import math
import os
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future, wait
from pathlib import Path
from typing import TypeVar

import psutil

from raykiln.errors import InputError, ServiceError
from raykiln.terminal import show_duration

T = TypeVar("T")

logger = logging.getLogger(__name__)

PATIENCE_VARIABLE = "RAYKILN_PATIENCE_SECONDS"
_PATIENCE_SECONDS = 180
_PATIENCES_IN_ALL = 10
"""A process that spins looks like one that works, and the kernel accepts connections for a frozen one."""
_LOOK_SECONDS = 1.0
_NOTICE_SECONDS = 30.0
_WORKING_CORES = 0.25
"""An idle Ray uses less than this."""


class Slow(ServiceError):
    """The service is there, and did not answer in time. It must not be taken for dead."""


class Paused(Slow):
    """One of the service's processes is stopped, as by SIGSTOP or a debugger."""


def patience() -> float:
    """How many seconds a service may go without progress."""
    given = os.environ.get(PATIENCE_VARIABLE) or _PATIENCE_SECONDS
    with contextlib.suppress(ValueError):
        if 0 < float(given) < 1e6:
            return float(given)
    raise InputError(f"{PATIENCE_VARIABLE} is {given!r}. Give a number of seconds above 0 and below a million.")


def in_background(work: Callable[[], T]) -> Future[T]:
    """In a thread that, unlike an executor's, does not hold up the program's exit."""
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return outcome


class Activity:
    """What the processes of a service on this machine are doing."""

    def __init__(self, processes: Callable[[], Iterable[psutil.Process]], log: Path | None = None) -> None:
        self._processes, self.log = processes, log
        self._looked_at = -math.inf
        self._cpu_seconds: dict[int, float] = {}
        self._runnable: set[int] = set()
        self._log_bytes = 0

    def alive(self) -> bool:
        return bool(self._states())

    def paused(self) -> list[int]:
        return sorted(pid for pid, (status, _) in self._states().items() if status == psutil.STATUS_STOPPED)

    def advanced(self) -> bool:
        """Whether, since the last look, it has computed, has waited for a core or a disk, or has added to its log."""
        states, now = self._states(), time.monotonic()
        cpu_seconds = {pid: seconds for pid, (_, seconds) in states.items()}
        waiting = (psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP)
        runnable = {pid for pid, (status, _) in states.items() if status in waiting}
        log_bytes = self.log.stat().st_size if self.log and self.log.exists() else 0
        used = sum(seconds - self._cpu_seconds.get(pid, 0) for pid, seconds in cpu_seconds.items())
        computed = used > _WORKING_CORES * (now - self._looked_at)
        # An idle process is runnable now and then, but seldom at two looks in a row.
        advanced = computed or bool(runnable & self._runnable) or log_bytes > self._log_bytes
        self._looked_at, self._cpu_seconds, self._runnable, self._log_bytes = now, cpu_seconds, runnable, log_bytes
        return advanced and all(status != psutil.STATUS_STOPPED for status, _ in states.values())

    def _states(self) -> dict[int, tuple[str, float]]:
        states: dict[int, tuple[str, float]] = {}
        for process in self._processes():
            with contextlib.suppress(psutil.Error), process.oneshot():
                if (status := process.status()) != psutil.STATUS_ZOMBIE:
                    states[process.pid] = (status, sum(process.cpu_times()[:2]))
        return states


def slow(words: str, activity: Activity | None) -> Slow:
    """With the advice that fits a service that is here, and perhaps paused, or elsewhere."""
    if pids := activity and activity.paused():
        return Paused(f"{words} {_resuming(pids)}")
    look = "It accepts connections, so it is busy or frozen: look at its machine's load, and at any tunnel to it."
    if activity:
        look = f"This machine's load is {os.getloadavg()[0]:.0f}." + (f" See {activity.log}." if activity.log else "")
    return Slow(f"{words} {look}")


def _resuming(pids: list[int]) -> str:
    return f"It is paused: let it go on with `kill -CONT {' '.join(map(str, pids))}`."


class Wait:
    """One wait, as for "the embedded Ray to start". It ends in `Slow` once the service has stopped making progress."""

    def __init__(
        self,
        what: str,
        activity: Activity | None,
        *,
        notify: Callable[[str], None] = logger.warning,
        notice_after: float = _NOTICE_SECONDS,
        seconds: float | None = None,
    ) -> None:
        self._what, self._activity, self._notify = what, activity, notify
        self.seconds = seconds or patience()
        self._began = self._progress_at = self._looked_at = time.monotonic()
        self._notice_at = self._began + min(notice_after, self.seconds / 2)
        self._look_seconds = min(_LOOK_SECONDS, self.seconds / 10)

    def note_connection(self) -> None:
        """A service elsewhere shows no more than that it takes connections, so that counts as its progress."""
        if not self._activity:
            self._progress_at = time.monotonic()

    def outcome_of(self, work: Callable[[], T]) -> Future[T]:
        """A slow request is left to finish, as to repeat it would only add to the load."""
        outcome, progress_at = in_background(work), self._progress_at
        while not wait([outcome], self._look_seconds).done:
            self.note_connection()
            self._look()
        if not self._activity:
            self._progress_at = progress_at  # Only the caller can tell whether the connection was made.
        return outcome

    def pause(self, seconds: float) -> None:
        time.sleep(min(seconds, self._look_seconds))
        self._look()

    def _look(self) -> None:
        if (now := time.monotonic()) - self._looked_at < self._look_seconds:
            return
        self._looked_at = now
        if self._activity and self._activity.advanced():
            self._progress_at = now
        waited, bound = show_duration(now - self._began), f"{self.seconds:g} s without progress"
        longest = self.seconds * _PATIENCES_IN_ALL
        if (stalled := now - self._progress_at > self.seconds) or now - self._began > longest:
            words = f"Gave up waiting for {self._what}, after {bound if stalled else waited}."
            raise slow(f"{words} To wait longer, raise {PATIENCE_VARIABLE}.", self._activity)
        if now >= self._notice_at:
            self._notice_at = now + _NOTICE_SECONDS
            paused = f" {_resuming(pids)}" if (pids := self._activity and self._activity.paused()) else ""
            limits = f"The limit is {bound}, and {show_duration(longest)} in all."
            self._notify(f"Waiting for {self._what}, {waited} so far. {limits}{paused}")

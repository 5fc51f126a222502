"""Write to a run's log, and read it while it grows."""

import codecs
import contextlib
import logging
import re
import threading
import time
from collections.abc import Callable, Iterator
from types import SimpleNamespace

from raykiln.errors import InputError
from raykiln.storage.outages import BRIEF_SECONDS, waiting_up_to
from raykiln.storage.store import Store

_PART_BYTES = 1 << 18
_READ_BYTES, _TAIL_READ_BYTES = 1 << 20, 1 << 16
_RECENT_FILE = ".recent.json"
"""In a bucket, it names a part near the log's end. Listing all the parts takes longer as the run goes on."""
_RECENT_PARTS = 16
_LINE_END = re.compile(rb"\n|\r(?!\n)")
activity_logger = logging.getLogger("raykiln.activity")

_REPORT_SECONDS = 5.0


def log_to_stderr() -> None:
    """Send Raykiln's own messages to standard error, which the driver collects from itself and the workers."""
    _log_only_to(logging.StreamHandler())


@contextlib.contextmanager
def logging_to(write: Callable[[str], None]) -> Iterator[None]:
    """Hand each of Raykiln's own messages to `write`, and to no one else, until the block ends."""
    logger = logging.getLogger("raykiln")
    handlers, propagate, level = logger.handlers, logger.propagate, logger.level

    def write_if_possible(text: str) -> None:
        with contextlib.suppress(OSError):  # A full disk is reported by what cannot do without it.
            write(text)

    _log_only_to(logging.StreamHandler(SimpleNamespace(write=write_if_possible)))
    try:
        yield
    finally:
        logger.handlers, logger.propagate = handlers, propagate
        logger.setLevel(level)


def _log_only_to(handler: logging.Handler) -> None:
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    logger = logging.getLogger("raykiln")
    logger.handlers, logger.propagate = [handler], False
    logger.setLevel(logging.INFO)


class LogWriter:
    """In a folder each line is appended at once. An object cannot grow, so there a thread writes numbered parts."""

    def __init__(self, logs: Store) -> None:
        self._logs = logs
        self._pending: list[tuple[int, bytes]] = []
        self._attempt, self._part, self._text = 0, 0, b""
        self._flushing = threading.Lock()
        self._closed = threading.Event()
        self._flusher = threading.Thread(target=self._keep_flushing, daemon=True)
        if logs.remote:
            self._flusher.start()

    def write(self, attempt: int, data: bytes) -> None:
        if self._logs.remote:
            self._pending.append((attempt, data))
        else:
            self._logs.append(f"attempt-{attempt:03}.log", data)

    def close(self) -> None:
        self._closed.set()
        if self._logs.remote:
            self._flusher.join()
        self.flush()

    def _keep_flushing(self) -> None:
        for pause in self._logs.write_pauses():
            if self._closed.wait(pause):
                return
            with waiting_up_to(BRIEF_SECONDS):
                self.flush()

    def flush(self) -> None:
        with self._flushing, contextlib.suppress(OSError):  # What was not written stays pending.
            while pending := self._pending[:]:
                lines = [data for attempt, data in pending if attempt == pending[0][0]]
                if pending[0][0] != self._attempt or len(self._text) > _PART_BYTES:
                    self._attempt, self._part, self._text = pending[0][0], self._part + 1, b""
                text = b"".join([self._text, *lines])
                self._logs.write(_part_name(self._attempt, self._part), text)
                is_new, self._text = not self._text, text
                del self._pending[: len(lines)]
                if is_new and self._part % _RECENT_PARTS == 0:
                    self._logs.write_json(_RECENT_FILE, _part_name(self._attempt, self._part - _RECENT_PARTS // 2))


def _part_name(attempt: int, number: int) -> str:
    return f"attempt-{attempt:03}.{number:06}.log"


class LogReader:
    def __init__(self, logs: Store, tail: int | None = None) -> None:
        """With `tail`, it begins that many lines before the log's present end."""
        if tail is not None and tail < 0:
            raise InputError(f"tail is {tail}, and counts lines. Give 0 or more.")
        self._logs = logs
        self._first, offset = ("", 0) if tail is None else _start_of_last_lines(logs, tail)
        self._offsets = {self._first: offset}
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def new_text(self) -> Iterator[str]:
        """What was logged since the last call, attempt by attempt, in pieces of bounded size."""
        for name, size in _sizes(self._logs, self._first).items():
            while (offset := self._offsets.get(name, 0)) < size and (
                data := self._logs.read(name, offset, _READ_BYTES)
            ):
                self._offsets[name] = offset + len(data)
                yield self._decoder.decode(data)
            if self._logs.remote and name.count(".") > 1:  # The parts before a numbered one are complete.
                self._first = name


def read_tail(logs: Store, size: int) -> str:
    """The whole lines among the log's last `size` bytes."""
    data = b""
    for _, _, block in _blocks_from_the_end(logs):
        if len(data := block + data) > size:
            return data[-size - 1 :].partition(b"\n")[2].decode(errors="replace")
    return data.decode(errors="replace")


def _start_of_last_lines(logs: Store, count: int) -> tuple[str, int]:
    """A file, and an offset in it. A progress bar's carriage return ends a line too."""
    following = b""
    for name, offset, block in _blocks_from_the_end(logs):
        starts = [end.end() for end in _LINE_END.finditer(block + following) if end.end() <= len(block)]
        if not following and starts[-1:] != [len(block)]:
            starts.append(len(block))  # The last line has no end yet.
        if count < len(starts):
            return name, offset + starts[-1 - count]
        count, following = count - len(starts), block[:1]
    return "", 0


def _blocks_from_the_end(logs: Store) -> Iterator[tuple[str, int, bytes]]:
    """Each with its file and its offset."""
    for name, size in _files_from_the_end(logs):
        for end in range(size, 0, -_TAIL_READ_BYTES):
            offset = max(0, end - _TAIL_READ_BYTES)
            yield name, offset, logs.read(name, offset, end - offset)


def _files_from_the_end(logs: Store) -> Iterator[tuple[str, int]]:
    recent = logs.read_note(_RECENT_FILE, str) or ""
    yield from reversed(_sizes(logs, recent).items())
    if recent:
        yield from (each for each in reversed(_sizes(logs).items()) if _order(each[0]) < _order(recent))


def _sizes(logs: Store, first: str = "") -> dict[str, int]:
    """The log's files in order, from `first` on."""
    # By the alphabet, attempt 1000 comes before attempt 999.
    sizes = logs.files(after=first.removesuffix(".log") if logs.remote and first < "attempt-900" else "")
    names = (name for name in sizes if not name.startswith(".") and _order(name) >= _order(first))
    return {name: sizes[name] for name in sorted(names, key=_order)}


def _order(name: str) -> tuple[int, str]:
    return len(name.partition(".")[0]), name


class Activity:
    """Says what a long preflight is doing. The driver shows it as the run's reason for waiting."""

    def __init__(self, doing: str, total: int | None = None) -> None:
        """Amounts are in characters or bytes."""
        self._doing, self._total, self._done, self._reported_at = doing, total, 0, time.monotonic()
        activity_logger.info("%s", doing)

    def advance(self, amount: int) -> None:
        self._done += amount
        if time.monotonic() - self._reported_at >= _REPORT_SECONDS:
            self._reported_at = time.monotonic()
            share = f" of {self._total / 1e6:,.0f}" if self._total else ""
            activity_logger.info("%s: %s%s MB", self._doing, f"{self._done / 1e6:,.0f}", share)

"""Write to a run's log, and read it while it grows."""

import codecs
import contextlib
import logging
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from types import SimpleNamespace

from raykiln.storage.outages import BRIEF_SECONDS, waiting_up_to
from raykiln.storage.store import Store

_PART_BYTES = 1 << 18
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
                self._logs.write(f"attempt-{self._attempt:03}.{self._part:06}.log", text)
                self._text = text
                del self._pending[: len(lines)]


class LogReader:
    def __init__(self, logs: Store) -> None:
        self._logs = logs
        self._offsets: dict[str, int] = {}
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def new_text(self) -> Iterator[str]:
        """What was logged since the last call, attempt by attempt."""
        sizes = self._logs.files()
        for name in _in_order(sizes):
            offset = self._offsets.get(name, 0)
            if sizes[name] > offset and (data := self._logs.read(name, offset)):
                self._offsets[name] = offset + len(data)
                yield self._decoder.decode(data)


def read_tail(logs: Store, size: int) -> str:
    """The whole lines among the log's last `size` bytes."""
    sizes, data = logs.files(), b""
    for name in reversed(_in_order(sizes)):
        if sizes[name]:
            data = logs.read(name, max(0, sizes[name] - (size + 1 - len(data)))) + data
        if len(data) > size:
            return data.partition(b"\n")[2].decode(errors="replace")
    return data.decode(errors="replace")


def _in_order(names: Iterable[str]) -> list[str]:
    return sorted(names, key=lambda name: (len(name.partition(".")[0]), name))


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

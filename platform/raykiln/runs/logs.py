"""Write to a run's log, and read it while it grows."""

import codecs
import logging
from collections.abc import Iterator

from raykiln.runs.store import Store


def log_to_stderr() -> None:
    """Send Raykiln's own messages to standard error, which the driver collects from itself and the workers."""
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    logger = logging.getLogger("raykiln")
    logger.handlers, logger.propagate = [handler], False
    logger.setLevel(logging.INFO)


class LogReader:
    def __init__(self, logs: Store) -> None:
        self._logs = logs
        self._offsets: dict[str, int] = {}
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def new_text(self) -> Iterator[str]:
        """What was logged since the last call, attempt by attempt."""
        for name in sorted(self._logs.names(), key=lambda name: (len(name), name)):
            offset = self._offsets.get(name, 0)
            if data := self._logs.read(name, offset):
                self._offsets[name] = offset + len(data)
                yield self._decoder.decode(data)

"""The loop that saves and stops."""

import contextlib
import time
from collections.abc import Iterator

from raykiln.errors import TrainingError


@contextlib.contextmanager
def naming_step(step: int) -> Iterator[None]:
    try:
        yield
    except TrainingError as error:
        raise type(error)(f"At step {step}: {error}") from error


class Stopwatch:
    """Seconds by activity."""

    def __init__(self) -> None:
        self._seconds: dict[str, float] = {}

    @contextlib.contextmanager
    def timing(self, activity: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self._seconds[activity] = self._seconds.get(activity, 0.0) + time.perf_counter() - started

    def take(self) -> dict[str, float]:
        """The times since the last call, as metrics."""
        taken, self._seconds = self._seconds, {}
        return {f"seconds/{activity}": seconds for activity, seconds in taken.items()}

"""What a method's loop does after each step: show its progress, save a checkpoint, and stop if it is asked to."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator

from raykiln.engines.saver import Saver
from raykiln.engines.tasks.saved import Saved
from raykiln.errors import Stopped, TrainingError
from raykiln.runs.attempt import Attempt
from raykiln.runs.journal import Journal, Progress
from raykiln.spec.job import Job


class TaskLoop(Saver):
    """Inside `with`, call `end_step` after each step. It raises `Stopped` once a stop's checkpoint counts."""

    def __init__(
        self, attempt: Attempt[Job], journal: Journal, *, holds_model: bool = True, look_seconds: float = 0.0
    ) -> None:
        """Quick steps show progress and look for a stop only every `look_seconds`, and at each checkpoint."""
        super().__init__(attempt, journal)
        self._show, self._holds_model, self._look_seconds = journal.set_progress, holds_model, look_seconds
        self._looked_at = -math.inf
        self._newest: tuple[int, Callable[[], Saved]] | None = None

    def end_step(self, progress: Progress, saved: Callable[[], Saved]) -> None:
        """`saved` gives the state after this step. The last step is always saved, and never stops."""
        step, last = progress.step, progress.step == progress.total_steps
        self._newest, due = (step, saved), last or self.due(step)
        if due or time.monotonic() - self._looked_at >= self._look_seconds:
            self._show(progress)
            self._looked_at = time.monotonic()
            if not last:
                self.stop_if_asked()
        if due:
            self.save(step, saved)

    def stop_if_asked(self) -> None:
        """A long step may call it too, if that leaves what `saved` gives for the step before as it was."""
        if self._attempt.stop_requested():
            if self._newest:
                self.save(*self._newest)
            self.finish()
            raise Stopped

    def save(self, step: int, saved: Callable[[], Saved]) -> None:
        self.start(step, lambda: saved().snapshot(self._holds_model))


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

"""Write checkpoints in the background. The work pauses only while each worker copies its own state."""

import contextlib
import logging
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple, Self

from raykiln.errors import RaykilnError
from raykiln.runs.attempt import Attempt
from raykiln.runs.journal import Journal
from raykiln.spec.job import Job
from raykiln.storage.store import Store

logger = logging.getLogger(__name__)


class Snapshot(NamedTuple):
    """A worker's copy of its state, which later steps leave alone."""

    write: Callable[[Store], dict[str, str]]
    """Writes the worker's files into a checkpoint's folder, and gives each one's SHA-256 by its name."""
    state: Mapping[str, Any]
    """What the manifest holds beside the digests."""


class Saver:
    """One checkpoint is under way at a time. Where there are several workers, all make each call together."""

    def __init__(
        self, attempt: Attempt[Job], journal: Journal | None, gather: Callable[[Any], list[Any]] | None = None
    ) -> None:
        """The worker with the journal writes the manifest. `gather` gives every worker's value to each of them."""
        self._attempt, self._journal, self._gather = attempt, journal, gather
        self._saving = journal.saving if journal else contextlib.nullcontext
        self._saved_at, self._saved_step = time.monotonic(), attempt.checkpoint.step if attempt.checkpoint else -1
        self._thread = ThreadPoolExecutor(1)
        self._writing: tuple[int, Mapping[str, Any], Future[dict[str, str]]] | None = None
        self._committing: Future[None] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        with self._thread:
            if error is None:  # After an error, the other workers may not be there to gather from.
                self.finish()

    def due(self, step: int) -> bool:
        """Whether the job asks for a checkpoint now. It also raises the error of one that failed in the background."""
        if self._committing and self._committing.done():
            self._committing.result()
        return self._attempt.job.checkpoint.due(step, time.monotonic() - self._saved_at)

    def start(self, step: int, take: Callable[[], Snapshot]) -> None:
        """`take` is called once the last checkpoint is written, so it may use that one's memory again."""
        if step == self._saved_step:
            return
        self.finish()
        with self._saving():
            write, state = take()
        writing = self._thread.submit(write, self._attempt.folder.checkpoints.folder(step, self._attempt.number))
        if self._gather:
            self._writing = (step, state, writing)
        else:
            self._committing = self._thread.submit(lambda: self._write_manifest(step, writing.result(), state))
        self._saved_at, self._saved_step = time.monotonic(), step

    def written(self) -> bool:
        """Whether this worker's files wait for `commit`."""
        return self._writing is not None and self._writing[2].done()

    def commit(self) -> None:
        """Wait for every worker's files, and write the manifest behind the next steps. A lone worker never needs it."""
        if self._writing is None or self._gather is None:
            return
        (step, state, writing), self._writing = self._writing, None
        try:
            own: dict[str, str] | RaykilnError = writing.result()
        except RaykilnError as error:
            own = error
        files: dict[str, str] = {}
        for outcome in self._gather(own):
            if isinstance(outcome, RaykilnError):
                raise outcome
            files |= outcome
        self._committing = self._thread.submit(self._write_manifest, step, files, state)

    def finish(self) -> None:
        """Return once the checkpoint that is under way counts."""
        with self._saving():
            self.commit()
            if self._committing:
                self._committing.result()

    def _write_manifest(self, step: int, files: Mapping[str, str], state: Mapping[str, Any]) -> None:
        if self._journal:
            self._journal.flush()
            attempt = self._attempt
            attempt.folder.checkpoints.commit(step, attempt.number, files, state, attempt.job.checkpoint.keep)
            logger.info("Step %d: saved a checkpoint.", step)

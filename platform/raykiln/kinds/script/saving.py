"""Copy a script's checkpoint folder into the run's checkpoints, each of which counts only once it is whole."""

import contextlib
import logging
import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import PurePosixPath
from typing import Any

from raykiln.errors import StorageError, WorkerLost
from raykiln.kinds.script.node import FILES, LIVE, Node
from raykiln.kinds.script.nodes import Nodes
from raykiln.kinds.script.settings import ScriptJob
from raykiln.kinds.script.watched_folder import Changes, Item, Listing
from raykiln.runs.attempt import Attempt
from raykiln.runs.checkpoints import Checkpoint
from raykiln.runs.journal import Journal
from raykiln.spec.values import seconds

logger = logging.getLogger(__name__)

_LOOK_SECONDS = 0.5
_QUIET_SECONDS = 2.0
"""A checkpoint is often several files, with pauses between them."""
_PATIENT_SECONDS = 20.0
"""A folder that is never quiet for that long is then copied at any moment when no file in it is being written."""
_WARNING_SECONDS = 600.0
_LAST_TRIES = 3
"""A network file system may show a node's last changes to the others late."""


class FolderSaver:
    def __init__(
        self, attempt: Attempt[ScriptJob], nodes: Nodes, journal: Journal, step: Callable[[], int], restored: bool
    ) -> None:
        """`step` gives the script's newest. `restored` says that the folder began as the attempt's checkpoint."""
        self._attempt, self._nodes, self._journal, self._step = attempt, nodes, journal, step
        self._checkpoints = attempt.folder.checkpoints
        self._last = attempt.checkpoint if restored else None
        self._must_save = not restored and attempt.checkpoint is not None
        self._saved_at, self._saved_step = -math.inf, self._checkpoints.last_step()

    @contextlib.contextmanager
    def in_the_background(self) -> Iterator[None]:
        over = threading.Event()
        thread = threading.Thread(target=self._keep_saving, args=(over,), daemon=True)
        thread.start()
        try:
            yield
        finally:
            over.set()
            thread.join()

    def finish(self) -> None:
        """Once no rank is left."""
        with self._journal.saving():
            if not any(self._save(final=True) for _ in range(_LAST_TRIES)):
                raise StorageError("Another program changes the script's checkpoint folder. End it.")
        if not (store := self._attempt.folder.store).remote:
            # Renamed first, as the next attempt would take what is left of it for the whole.
            store.remove(gone := f".{LIVE}.saved")
            with contextlib.suppress(FileNotFoundError):
                store.path(LIVE).rename(store.path(gone))
            store.remove(gone)

    def _keep_saving(self, over: threading.Event) -> None:
        due_since, warned_at = math.inf, -math.inf
        while not over.wait(_LOOK_SECONDS):
            cause = "the script keeps writing to it"
            try:
                looks = self._nodes.each(Node.look) if self._is_due() else []
                due_since = min(due_since, time.monotonic()) if any(unsaved for unsaved, _ in looks) else math.inf
                by_steps = isinstance(self._attempt.job.checkpoint.every, int)
                enough = 0 if by_steps or time.monotonic() - due_since > _PATIENT_SECONDS else _QUIET_SECONDS
                is_quiet = all(quiet is not None and quiet >= enough for _, quiet in looks)
                if due_since < math.inf and is_quiet and self._save(final=False):
                    due_since = math.inf
            except WorkerLost:
                return  # The attempt's own thread finds that too.
            except Exception as error:
                cause, due_since = str(error), time.monotonic() - _WARNING_SECONDS
            if time.monotonic() - max(due_since, warned_at) >= _WARNING_SECONDS:
                logger.warning("The script's checkpoint folder is not saved yet, and will be tried again: %s", cause)
                warned_at = time.monotonic()

    def _is_due(self) -> bool:
        if isinstance(every := self._attempt.job.checkpoint.every, int):
            return abs(self._step() - (self._saved_step or 0)) >= every
        return time.monotonic() - self._saved_at >= seconds(every)

    def _save(self, *, final: bool) -> bool:
        """False if the script changed the folder meanwhile."""
        changes: list[Changes] = self._nodes.each(Node.take_changes, final)
        if any(changes) or self._must_save:
            if not self._commit(changes):
                return False
            self._nodes.each(Node.mark_saved)
        if self._attempt.folder.store.remote:
            for seat in reversed(range(self._nodes.count)):
                self._nodes.each(Node.save_outputs, seat)
        return True

    def _commit(self, changes: Sequence[Changes]) -> bool:
        # Checkpoints are ordered by their steps, and a script's may stand still or go back.
        step = self._step() if self._saved_step is None else max(self._step(), self._saved_step + 1)
        number, folder = self._attempt.number, self._checkpoints.folder(step, self._attempt.number)
        kept, written, names_by_node = merge(_listing_of(self._last), changes)
        try:
            saved = self._nodes.each(Node.save, names_by_node, folder)
            if None in saved:
                folder.parent.remove(folder.name)
                return False
            files = {f"{FILES}/{name}": digest for digests in saved for name, digest in digests.items()}
            if self._last:
                unchanged = [f"{FILES}/{name}" for name, item in kept.items() if item.size is not None]
                folder.copy_from(self._last.store, unchanged, link=True)
                files |= {name: self._last.files[name] for name in unchanged}
        except StorageError:
            with contextlib.suppress(OSError):
                folder.parent.remove(folder.name)
            raise
        state = _state_of(kept | written)
        self._journal.flush()
        self._saved_step = step
        self._checkpoints.commit(step, number, files, state, self._attempt.job.checkpoint.keep)
        self._last, self._must_save = Checkpoint(folder, step, number, files, state), False
        self._saved_at = time.monotonic()
        logger.info("Step %d: saved the script's checkpoint folder.", step)
        return True


def merge(before: Listing, changes: Sequence[Changes]) -> tuple[Listing, Listing, list[list[str]]]:
    """What stays of `before`, what is new, and the files that each node must give, as if they shared one folder.

    What one node removes is gone for all. Of a name that several wrote, the first node's counts.
    """
    removed = {name for each in changes for name in each.removed}
    written, names_by_node = Listing(), []
    for each in changes:
        names_by_node.append([name for name in each.files() if name not in written])
        written = each.written | written
    stays = (name for name in before if name not in written and name not in removed)
    kept = {name: before[name] for name in stays if removed.isdisjoint(map(str, PurePosixPath(name).parents))}
    return kept, written, names_by_node


def _state_of(listing: Listing) -> dict[str, Any]:
    return {
        "modified_ns": {name: item.modified_ns for name, item in listing.items() if item.size is not None},
        "links": {name: item.target for name, item in listing.items() if item.target},
        "folders": [name for name, item in listing.items() if item == Item()],
    }


def _listing_of(checkpoint: Checkpoint | None) -> Listing:
    if checkpoint is None:
        return {}
    files = {name: Item(0, at) for name, at in checkpoint.state["modified_ns"].items()}
    links = {name: Item(target=target) for name, target in checkpoint.state["links"].items()}
    return files | links | dict.fromkeys(checkpoint.state["folders"], Item())

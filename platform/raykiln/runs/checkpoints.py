"""Checkpoint folders. One counts only once its manifest, written last, is there."""

import hashlib
import itertools
import json
import logging
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from raykiln.errors import InputError, StorageError
from raykiln.storage.outages import side_by_side
from raykiln.storage.store import Store

logger = logging.getLogger(__name__)

_MANIFEST = "manifest.json"
_DAMAGED = "damaged"
"""Marks a checkpoint that failed its checksums, so that it does not count towards `keep`."""
BEST = "best_checkpoint"
"""In a checkpoint's state: the `step` and `attempt` of the checkpoint that has scored best so far, which is kept."""
FINISHED = "run_finished"
"""In a checkpoint's state: true if the run takes no further step."""
_LAST_FILE = "last-checkpoint.json"
_NAME = re.compile(r"step-\d+\.attempt-\d+")
_STREAMS = 16
"""More than a head has cores, as one stream from a bucket or a network disk is slower than one core hashes."""


@dataclass(frozen=True)
class Checkpoint:
    store: Store
    step: int
    attempt: int
    files: dict[str, str]
    """File name to SHA-256."""
    state: dict[str, Any]
    """What the kind keeps beside its files."""

    @property
    def is_model(self) -> bool:
        """Whether it holds the run's model as of its step, which it does unless an earlier one scored better."""
        return bool((self.state.get(BEST) or {"step": self.step})["step"] == self.step)

    def plainly_damaged(self) -> bool:
        """What can be told without reading the files."""
        return self.store.exists(_DAMAGED) or bool(self.missing_files())

    def seems_damaged(self) -> bool:
        """For a client. Checksums would bring a bucket's files to its machine, so there the driver checks those."""
        return bool(self.missing_files() if self.store.remote else self.damaged_files())

    def missing_files(self) -> list[str]:
        return [name for name in self.files if not self.store.exists(name)]

    def damaged_files(self) -> list[str]:
        """Each worker wrote a file, so they are read side by side: one stream would slow a resume with every worker."""

        def is_damaged(name: str) -> bool:
            return not self.store.exists(name) or self.store.digest(name) != self.files[name]

        return list(itertools.compress(self.files, side_by_side(is_damaged, self.files, _STREAMS)))


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@dataclass(frozen=True)
class Checkpoints:
    store: Store
    notes: Store
    """Where the last checkpoint's step is noted, so that it is missed even if its whole folder goes."""

    def folder(self, step: int, attempt: int) -> Store:
        """Where the files of a new checkpoint go, before `commit`."""
        return self.store / f"step-{step:09}.attempt-{attempt:06}"

    def last_step(self) -> int | None:
        """That of the last checkpoint that was saved, without a look at its files."""
        return self.notes.read_note(_LAST_FILE, lambda note: int(note["step"]))

    def ever_saved(self) -> bool:
        """Whether the run has had a checkpoint, whatever has become of it."""
        return self.notes.exists(_LAST_FILE) or any(map(self.has_manifest, self.names()))

    def commit(self, step: int, attempt: int, files: Mapping[str, str], state: Mapping[str, Any], keep: int) -> None:
        """Make a checkpoint count, and only then remove the older ones beyond `keep`, all but the best."""
        folder = self.folder(step, attempt)
        if missing := Checkpoint(folder, step, attempt, dict(files), {}).missing_files():
            advice = "Check that every node mounts this storage, and that nothing else deletes from it."
            raise StorageError(f"{folder / missing[0]} was written, and is not there. {advice}")
        manifest = {"step": step, "attempt": attempt, "files": dict(files), "state": dict(state)}
        folder.write_json(_MANIFEST, manifest | {"digest": _digest_of(manifest)})
        folder.settle()
        self.notes.write_json(_LAST_FILE, {"step": step})
        # A worker that has outlived its attempt must leave the next attempt's alone.
        older = [name for name in self.names() if name < folder.name and _attempt_of(name) <= attempt]
        kept = [each for each in self._committed(older, logger.warning) if not each.plainly_damaged()][: keep - 1]
        # The best as of each, for a run that has to fall back on it. At most one of those is not kept anyway.
        bests = map(self.best_name, [state, *(each.state for each in kept)])
        for name in set(older) - {*(each.store.name for each in kept), *bests}:
            self.discard(name)

    def discard(self, name: str) -> None:
        """The manifest goes first, so that what a kill leaves does not count."""
        if not (self.store / name).is_link():
            self.store.remove(f"{name}/{_MANIFEST}")
        self.store.remove(name)

    def has_manifest(self, name: str) -> bool:
        return self.store.exists(f"{name}/{_MANIFEST}")

    def committed(self) -> Iterator[Checkpoint]:
        """The checkpoints that have a manifest, newest first."""
        return self._committed(self.names(), logger.warning)

    def model_as_of(self, checkpoint: Checkpoint) -> Checkpoint | None:
        """The best checkpoint up to this one, or this one in a run that ranks none. None if it is damaged or gone."""
        if checkpoint.is_model:
            return None if checkpoint.damaged_files() else checkpoint
        return self.best_in(checkpoint.state)

    def best_in(self, state: Mapping[str, Any]) -> Checkpoint | None:
        """The one that a checkpoint's state names as the best, if it is whole."""
        name = self.best_name(state)
        found = next(self._committed([name] if name else [], logger.warning), None)
        return found if found and not found.damaged_files() else None

    def newest_whole(self) -> Checkpoint | None:
        """The newest checkpoint whose files match their checksums."""
        return self._newest_whole(logger.warning, mark=False)

    def choose(self) -> tuple[Checkpoint | None, list[str]]:
        """For the run's driver: where to go on from, and warnings about the newer ones that cannot be used."""
        warnings: list[str] = []
        if (chosen := self._newest_whole(warnings.append, mark=True)) is None:
            if self.ever_saved():
                raise self._all_damaged()
            return None, []
        if (last := self.last_step() or 0) > chosen.step and not warnings:
            warnings.append(f"The checkpoint of step {last} is gone.")
        return chosen, [f"{each} The run goes on from step {chosen.step}." for each in warnings]

    def require_usable(self) -> None:
        """For a client: refuse what `choose` would, before anything starts."""
        if self.ever_saved() and all(each.seems_damaged() for each in self._committed(self.names(), logger.debug)):
            raise self._all_damaged()

    def remove_unfinished(self) -> None:
        """Call this only while no worker writes. One that has lost its manifest since it was saved stays."""
        last = self.last_step()
        for name in self.names():
            if not self.has_manifest(name) and (last is None or _step_of(name) > last):
                self.store.remove(name)

    def best_name(self, state: Mapping[str, Any]) -> str | None:
        return self.folder(best["step"], best["attempt"]).name if (best := state.get(BEST)) else None

    def _all_damaged(self) -> InputError:
        found = f": {', '.join(names)}" if (names := self.names()) else ""
        return InputError(
            f"Every checkpoint in {self.store} is damaged or gone{found}. Nothing was removed. Restore one from a "
            f"copy and resume, or start a new run from the job.yaml in {self.store.parent}."
        )

    def _newest_whole(self, warn: Callable[[str], None], *, mark: bool) -> Checkpoint | None:
        for checkpoint in self._committed(self.names(), warn):
            if not (damaged := checkpoint.damaged_files()):
                if mark:
                    checkpoint.store.remove(_DAMAGED)  # It may have been restored from a copy.
                return checkpoint
            warn(f"Skipping checkpoint {checkpoint.store.name}: {damaged[0]} is damaged or gone.")
            if mark:
                checkpoint.store.write(_DAMAGED, b"")
        return None

    def _committed(self, names: list[str], warn: Callable[[str], None]) -> Iterator[Checkpoint]:
        for name in names:
            try:
                if (manifest := self.store.read_json(f"{name}/{_MANIFEST}")) is not None:
                    if (digest := manifest.pop("digest", None)) and digest != _digest_of(manifest):
                        raise ValueError("it has changed")
                    checkpoint = Checkpoint(self.store / name, **manifest)
                    if checkpoint.store != self.folder(checkpoint.step, checkpoint.attempt):
                        raise ValueError("it is another step's")
                    yield checkpoint
            except (ValueError, TypeError, AttributeError):
                warn(f"Skipping checkpoint {name}: its manifest is damaged.")

    def names(self) -> list[str]:
        return [name for name in reversed(self.store.names()) if _NAME.fullmatch(name)]


def _digest_of(manifest: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(manifest).encode()).hexdigest()


def _step_of(name: str) -> int:
    return int(name.partition(".")[0].removeprefix("step-"))


def _attempt_of(name: str) -> int:
    return int(name.rpartition("-")[2])

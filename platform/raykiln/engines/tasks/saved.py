"""Checkpoints and models that are one JSON value and some named arrays."""

import contextlib
import hashlib
import json
import logging
import time
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load, save

from raykiln.errors import InputError
from raykiln.runs.attempt import Attempt
from raykiln.runs.folder import RunFolder
from raykiln.runs.journal import Journal
from raykiln.runs.trained import (
    WEIGHTS_FILE,
    Pinned,
    damage,
    damaged_files,
    final_checkpoint,
    has_finished,
    model_folder,
    pinned,
    read_checksums,
    require_checkpoint,
)
from raykiln.spec.job import Job
from raykiln.storage.store import Store

logger = logging.getLogger(__name__)

_VALUES_FILE, _ARRAYS_FILE = _FILES = "model.json", WEIGHTS_FILE
_HOLDS_MODEL = "holds_model"


@dataclass(frozen=True)
class Saved:
    values: dict[str, Any]
    arrays: Mapping[str, np.ndarray]

    def write(self, folder: Store) -> None:
        for name, data in self.files().items():
            folder.write(name, data)

    def files(self) -> dict[str, bytes]:
        arrays = save({name: np.array(array, order="C") for name, array in self.arrays.items()})
        return {_ARRAYS_FILE: arrays, _VALUES_FILE: f"{json.dumps(self.values, indent=2)}\n".encode()}

    @classmethod
    def read(cls, folder: Store) -> "Saved":
        values, arrays = folder.read_note(_VALUES_FILE, dict), _arrays_in(folder)
        if values is None or arrays is None:
            name = _VALUES_FILE if values is None else _ARRAYS_FILE
            raise InputError(f"{folder / name} is damaged or gone. Restore it from a copy.")
        return cls(values, arrays)


def _arrays_in(folder: Store) -> dict[str, np.ndarray] | None:
    with contextlib.suppress(FileNotFoundError, SafetensorError):
        return load(folder.read(_ARRAYS_FILE))
    return None


def read_model(run: RunFolder) -> Saved:
    """The final model, or the newest checkpoint if the run has not finished."""
    if (files := whole_files(run)) != model_folder(run) and has_finished(run):
        logger.warning("The model in %s is damaged or gone, so the last checkpoint's is used.", model_folder(run))
    return Saved.read(files)


def whole_files(run: RunFolder) -> Store:
    """The model's folder if it is whole, or else a checkpoint that holds the model."""
    folder = model_folder(run)
    if isinstance(run, Pinned) or not (has_finished(run) or folder.exists(_VALUES_FILE)):
        return require_checkpoint(pinned(run)).store
    sealed = bool(read_checksums(folder))
    damaged = damaged_files(folder) if sealed else [name for name in _FILES if not folder.exists(name)]
    if sealed and not damaged:
        return folder
    checkpoint = final_checkpoint(run)
    # Attempt 0 is a fork's copy of another run's checkpoint.
    if checkpoint and checkpoint.attempt and checkpoint.state.get(_HOLDS_MODEL, True) and set(damaged) <= set(_FILES):
        agreeing = _agreement(folder, Saved.read(checkpoint.store))
        if not damaged and agreeing == [True, True]:  # A run from before the checksums.
            return folder
        # One that agrees with neither file is an older run's, and holds only its method's progress.
        if any(agreeing) or not agreeing:
            return checkpoint.store
    if damaged:
        raise damage(folder, damaged[0], ". No whole checkpoint of the last step holds it")
    return folder


def _agreement(folder: Store, checkpoint: Saved) -> list[bool]:
    """For each of the model's files that can be read, whether all that it holds is in the checkpoint."""
    agreeing = []
    if (values := folder.read_note(_VALUES_FILE, dict)) is not None:
        agreeing.append(json.dumps(values) == json.dumps({key: checkpoint.values.get(key) for key in values}))
    if (arrays := _arrays_in(folder)) is not None:
        kept = {name: array for name, array in checkpoint.arrays.items() if name in arrays}
        agreeing.append(save(arrays) == save(kept))
    return agreeing


class Saver:
    """Saves an attempt's checkpoints as its job asks. Inside `with`, they are written in the background."""

    def __init__(self, attempt: Attempt[Job], journal: Journal, *, holds_model: bool = True) -> None:
        """Without `holds_model`, the checkpoints hold a method's progress, from which no model can be read."""
        self._state = {} if holds_model else {_HOLDS_MODEL: False}
        self._attempt, self._journal = attempt, journal
        self._saved_at = time.monotonic()
        self._saved_step = attempt.checkpoint.step if attempt.checkpoint else -1
        self._thread: ThreadPoolExecutor | None = None
        self._writing: Future[None] | None = None

    def __enter__(self) -> Self:
        self._thread = ThreadPoolExecutor(1)
        return self

    def __exit__(self, *error: object) -> None:
        with self._journal.saving():
            self._finish()

    def due(self, step: int) -> bool:
        if self._writing and self._writing.done():
            self._finish()
        return self._attempt.job.checkpoint.due(step, time.monotonic() - self._saved_at)

    def save(self, step: int, saved: Saved) -> None:
        if step == self._saved_step:
            return
        with self._journal.saving():
            self._finish()
            if self._thread:
                self._writing = self._thread.submit(self._write, step, saved.files())
            else:
                self._write(step, saved.files())
        self._saved_at, self._saved_step = time.monotonic(), step

    def _finish(self) -> None:
        writing, self._writing = self._writing, None
        if writing:
            writing.result()

    def _write(self, step: int, files: Mapping[str, bytes]) -> None:
        checkpoints, number = self._attempt.folder.checkpoints, self._attempt.number
        for name, data in files.items():
            checkpoints.folder(step, number).write(name, data)
        digests = {name: hashlib.sha256(data).hexdigest() for name, data in files.items()}
        self._journal.flush()
        checkpoints.commit(step, number, digests, self._state, self._attempt.job.checkpoint.keep)

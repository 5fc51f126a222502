"""Checkpoints and models that are one JSON value and some named arrays."""

import hashlib
import json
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
from raykiln.runs.store import Store
from raykiln.runs.trained import model_folder, require_checkpoint
from raykiln.spec.job import Job

_VALUES_FILE, _ARRAYS_FILE = "model.json", "model.safetensors"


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
        try:
            if (values := folder.read_json(_VALUES_FILE)) is not None:
                return cls(values, load(folder.read(_ARRAYS_FILE)))
        except (ValueError, FileNotFoundError, SafetensorError):
            pass
        raise InputError(f"{_VALUES_FILE} or {_ARRAYS_FILE} in {folder} is damaged or gone. Restore it from a copy.")


def read_model(run: RunFolder) -> Saved:
    """The final model, or the newest checkpoint if the run has not finished."""
    if model_folder(run).exists(_VALUES_FILE):
        return Saved.read(model_folder(run))
    return Saved.read(require_checkpoint(run).store)


class Saver:
    """Saves an attempt's checkpoints as its job asks. Inside `with`, they are written in the background."""

    def __init__(self, attempt: Attempt[Job], journal: Journal) -> None:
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
        checkpoints.commit(step, number, digests, {}, self._attempt.job.checkpoint.keep)

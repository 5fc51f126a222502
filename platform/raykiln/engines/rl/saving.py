"""Checkpoints and models that are one JSON value and some named arrays."""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file, save_file

from raykiln.errors import InputError
from raykiln.runs.attempt import Attempt
from raykiln.runs.checkpoints import file_digest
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
        with folder.writing(_ARRAYS_FILE) as path:
            save_file({name: np.array(array, order="C") for name, array in self.arrays.items()}, path)
        folder.write_json(_VALUES_FILE, self.values)

    @classmethod
    def read(cls, folder: Store) -> "Saved":
        try:
            if (values := folder.read_json(_VALUES_FILE)) is not None:
                return cls(values, load_file(folder.path(_ARRAYS_FILE)))
        except (ValueError, FileNotFoundError, SafetensorError):
            pass
        raise InputError(f"{_VALUES_FILE} or {_ARRAYS_FILE} in {folder} is damaged or gone. Restore it from a copy.")


def read_model(run: RunFolder) -> Saved:
    """The final model, or the newest checkpoint if the run has not finished."""
    if model_folder(run).exists(_VALUES_FILE):
        return Saved.read(model_folder(run))
    return Saved.read(require_checkpoint(run).store)


class Saver:
    """Saves an attempt's checkpoints as its job asks."""

    def __init__(self, attempt: Attempt[Job], journal: Journal) -> None:
        self._attempt, self._journal = attempt, journal
        self._saved_at = time.monotonic()
        self._saved_step = attempt.checkpoint.step if attempt.checkpoint else -1

    def due(self, step: int) -> bool:
        return self._attempt.job.checkpoint.due(step, time.monotonic() - self._saved_at)

    def save(self, step: int, saved: Saved) -> None:
        if step == self._saved_step:
            return
        self._journal.flush()
        checkpoints, number = self._attempt.folder.checkpoints, self._attempt.number
        saved.write(folder := checkpoints.folder(step, number))
        files = {name: file_digest(folder.path(name)) for name in (_VALUES_FILE, _ARRAYS_FILE)}
        checkpoints.commit(step, number, files, {}, self._attempt.job.checkpoint.keep)
        self._saved_at, self._saved_step = time.monotonic(), step

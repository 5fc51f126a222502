"""Checkpoints and models that are one JSON value and some named arrays."""

import contextlib
import functools
import hashlib
import json
import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load, save

from raykiln.engines.saver import Snapshot
from raykiln.errors import InputError
from raykiln.runs.folder import RunFolder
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
from raykiln.storage.store import Store

logger = logging.getLogger(__name__)

_VALUES_FILE, _ARRAYS_FILE = _FILES = "model.json", WEIGHTS_FILE
_HOLDS_MODEL = "holds_model"


@dataclass(frozen=True)
class Saved:
    values: dict[str, Any]
    arrays: Mapping[str, np.ndarray]

    def write(self, folder: Store) -> None:
        _write(self.files(), folder)

    def snapshot(self, holds_model: bool) -> Snapshot:
        """Without `holds_model`, the checkpoint holds a method's progress, from which no model can be read."""
        return Snapshot(functools.partial(_write, self.files()), {} if holds_model else {_HOLDS_MODEL: False})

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


def _write(files: Mapping[str, bytes], folder: Store) -> dict[str, str]:
    for name, data in files.items():
        folder.write(name, data)
    return {name: hashlib.sha256(data).hexdigest() for name, data in files.items()}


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

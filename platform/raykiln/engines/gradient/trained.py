"""A run's trained weights, whole."""

import contextlib
import logging
from collections.abc import Iterator, Mapping, Sequence

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from raykiln.engines.gradient.buffers import load_buffers
from raykiln.engines.gradient.slices import SliceReader
from raykiln.engines.gradient.tensor_file import InTurn, TensorFile, bytes_of, write_tensors
from raykiln.errors import InputError, StorageError
from raykiln.runs.checkpoints import Checkpoint
from raykiln.runs.folder import RunFolder
from raykiln.runs.trained import (
    WEIGHTS_FILE,
    Pinned,
    damage,
    final_checkpoint,
    has_finished,
    model_folder,
    pinned,
    read_checksums,
    require_checkpoint,
    require_whole,
    write_checksums,
)
from raykiln.storage.store import Store

logger = logging.getLogger(__name__)


def export_weights(run: RunFolder, checkpoint: Checkpoint) -> None:
    """Join a checkpoint's slices into one file, and record its checksum."""
    folder = model_folder(run)
    digest = _join(checkpoint, folder)
    write_checksums(folder, read_checksums(folder) | {WEIGHTS_FILE: digest})


def _join(checkpoint: Checkpoint, folder: Store) -> str:
    reader = SliceReader(checkpoint)
    return write_tensors(folder, WEIGHTS_FILE, reader.outline(), reader.in_turn)


def write_weights(folder: Store, weights: Mapping[str, torch.Tensor], in_turn: InTurn = dict.values) -> None:
    write_tensors(folder, WEIGHTS_FILE, weights, in_turn)


def copy_weights(run: RunFolder, target: Store) -> None:
    """Write what `read_weights` gives into `target`, without holding it all."""
    if (folder := whole_model(run)).exists(WEIGHTS_FILE) and not isinstance(run, Pinned):
        target.copy_from(folder, [WEIGHTS_FILE])
    else:
        _join(require_checkpoint(pinned(run)), target)


def weights_in_turn(folder: Store, model: torch.nn.Module) -> Iterator[torch.Tensor]:
    """The saved value of each of the model's parameters, read when it is asked for."""
    file = None
    with contextlib.suppress(OSError, ValueError, KeyError, MemoryError, OverflowError):
        file = TensorFile(folder, WEIGHTS_FILE)
    if file is None or file.size != folder.files().get(WEIGHTS_FILE):
        raise _damaged(folder, WEIGHTS_FILE)
    _require_fitting(model, file.shapes)
    return map(file.read, [name for name, _ in model.named_parameters()])


def _damaged(folder: Store, name: str) -> InputError:
    return InputError(f"{folder / name} is damaged or gone. Restore it from a copy.")


def weights_in(folder: Store) -> dict[str, torch.Tensor]:
    return tensors_in(folder, WEIGHTS_FILE)


def tensors_in(folder: Store, name: str) -> dict[str, torch.Tensor]:
    if folder.exists(name):
        with contextlib.suppress(SafetensorError), folder.reading(name) as path:
            path.open("rb").close()  # The library reports any failure to open a file as its absence.
            return load_file(path)
    raise _damaged(folder, name)


def read_weights(run: RunFolder) -> dict[str, torch.Tensor]:
    """The parameters and buffers of the run's best checkpoint, or of its newest if it has no best.

    It also checks the files that `describe_model` wrote, so call it before reading those.
    """
    if (folder := whole_model(run)).exists(WEIGHTS_FILE) and not isinstance(run, Pinned):
        return weights_in(folder)
    return SliceReader(require_checkpoint(pinned(run))).weights()


def whole_model(run: RunFolder) -> Store:
    """The model's folder, with every file checked. Damaged weights are written again from their checkpoint."""
    folder = require_whole(model_folder(run), besides=[WEIGHTS_FILE])
    checksums, present = read_checksums(folder), folder.exists(WEIGHTS_FILE)
    if WEIGHTS_FILE in checksums:
        if present and folder.digest(WEIGHTS_FILE) == checksums[WEIGHTS_FILE]:
            return folder
    elif not (present or has_finished(run)):
        return folder
    checkpoint = final_checkpoint(run)
    # A run from before the checksums has only its checkpoint to be compared with.
    if present and WEIGHTS_FILE not in checksums and (checkpoint is None or _holds(folder, checkpoint)):
        return folder
    if checkpoint is None:
        raise damage(folder, WEIGHTS_FILE, ". No whole checkpoint of its step is left to rebuild it from")
    try:
        export_weights(run, checkpoint)
    except StorageError as error:
        found = f"{folder / WEIGHTS_FILE} is damaged or gone, and could not be rebuilt from the checkpoint"
        raise StorageError(f"{found}: {error}") from error
    logger.warning("%s was damaged or gone. It is rebuilt from %s.", folder / WEIGHTS_FILE, checkpoint.store.name)
    return folder


def _holds(folder: Store, checkpoint: Checkpoint) -> bool:
    try:
        own, saved = weights_in(folder), SliceReader(checkpoint).weights()
    except InputError:
        return False
    forms = [{name: (each.shape, each.dtype) for name, each in weights.items()} for weights in (own, saved)]
    return forms[0] == forms[1] and all(torch.equal(bytes_of(own[name]), bytes_of(saved[name])) for name in own)


def _require_fitting(model: torch.nn.Module, shapes: Mapping[str, Sequence[int]]) -> None:
    for name, tensor in model.named_parameters():
        if (saved := list(shapes[name]) if name in shapes else "missing") != list(tensor.shape):
            found = f"{name} is {list(tensor.shape)} in the model, and {saved} in its saved weights"
            raise InputError(f"The weights do not fit the model: {found}. Restore the model's files from a copy.")


def load_trained(model: torch.nn.Module, weights: dict[str, torch.Tensor]) -> None:
    # Not `load_state_dict`, which wants a tied parameter under both of its names, and each buffer's old shape.
    _require_fitting(model, {name: each.shape for name, each in weights.items()})
    parameters = dict(model.named_parameters())
    for name, tensor in parameters.items():
        tensor.detach().copy_(weights[name])
    tied_too = dict(model.named_parameters(remove_duplicate=False))
    buffers = {name: each for name, each in weights.items() if name not in tied_too}
    load_buffers(model, buffers, next((tensor.device for tensor in parameters.values()), torch.device("cpu")))
    model.eval()

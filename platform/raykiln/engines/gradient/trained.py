"""A run's trained weights, whole."""

from collections.abc import Mapping

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from raykiln.engines.gradient.slices import SliceReader
from raykiln.engines.gradient.tensor_file import write_tensors
from raykiln.errors import InputError
from raykiln.runs.checkpoints import Checkpoint
from raykiln.runs.folder import RunFolder
from raykiln.runs.store import Store
from raykiln.runs.trained import model_folder, require_checkpoint

WEIGHTS_FILE = "model.safetensors"


def export_weights(run: RunFolder, checkpoint: Checkpoint) -> None:
    """Join the final checkpoint's slices into one file."""
    write_weights(model_folder(run), SliceReader(checkpoint).weights())


def write_weights(folder: Store, weights: Mapping[str, torch.Tensor]) -> None:
    write_tensors(folder, WEIGHTS_FILE, weights)


def weights_in(folder: Store) -> dict[str, torch.Tensor]:
    try:
        with folder.reading(WEIGHTS_FILE) as path:
            return load_file(path)
    except (FileNotFoundError, SafetensorError):
        raise InputError(f"{folder / WEIGHTS_FILE} is damaged or gone. Restore it from a copy.") from None


def read_weights(run: RunFolder) -> dict[str, torch.Tensor]:
    """The final weights, or those of the newest checkpoint if the run has not finished."""
    if model_folder(run).exists(WEIGHTS_FILE):
        return weights_in(model_folder(run))
    return SliceReader(require_checkpoint(run)).weights()


def load_trained(model: torch.nn.Module, weights: dict[str, torch.Tensor]) -> None:
    # Not `load_state_dict`, which wants a tied parameter under both of its names.
    for name, tensor in model.named_parameters():
        tensor.detach().copy_(weights[name])
    model.eval()

"""A run's trained weights, whole."""

import torch
from safetensors.torch import load_file, save_file

from raykiln.engines.gradient.slices import SliceReader
from raykiln.runs.checkpoints import Checkpoint
from raykiln.runs.folder import RunFolder
from raykiln.runs.trained import model_folder, require_checkpoint

_WEIGHTS_FILE = "model.safetensors"


def export_weights(run: RunFolder, checkpoint: Checkpoint) -> None:
    """Join the final checkpoint's slices into one file."""
    weights = SliceReader(checkpoint).weights()
    with model_folder(run).writing(_WEIGHTS_FILE) as path:
        save_file(weights, path)


def read_weights(run: RunFolder) -> dict[str, torch.Tensor]:
    """The final weights, or those of the newest checkpoint if the run has not finished."""
    if model_folder(run).exists(_WEIGHTS_FILE):
        return load_file(model_folder(run).path(_WEIGHTS_FILE))
    return SliceReader(require_checkpoint(run)).weights()


def load_trained(model: torch.nn.Module, weights: dict[str, torch.Tensor]) -> None:
    # Not `load_state_dict`, which wants a tied parameter under both of its names.
    for name, tensor in model.named_parameters():
        tensor.detach().copy_(weights[name])
    model.eval()

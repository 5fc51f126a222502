"""A model that is a torch network, with a description from which it is built again."""

import abc
from typing import Any, Self

import safetensors.torch
import torch

from raykiln.engines.devices import current_gpu
from raykiln.plugins.protocol import Model
from raykiln.runs.trained import WEIGHTS_FILE, read_description
from raykiln.storage.store import Store

_SHAPE_FILE = "shape.json"


class NetworkModel(Model):
    """Write `build`, `predict` and `evaluate`. Saving, loading and the move to a GPU follow."""

    def __init__(self, **shape: Any) -> None:
        """`shape` is the arguments of `build`, as values that JSON takes."""
        self.shape = shape
        self.network = self.build(**shape)

    @abc.abstractmethod
    def build(self, *shape: Any, **named: Any) -> Any:
        """The untrained `nn.Module`."""

    def describe(self, folder: Store) -> None:
        """Write all that `load` needs but the weights."""
        folder.write_json(_SHAPE_FILE, self.shape)

    def save(self, folder: Store) -> None:
        self.describe(folder)
        # Copies, as safetensors refuses tied weights.
        weights = {name: each.cpu().contiguous().clone() for name, each in self.network.state_dict().items()}
        folder.write(WEIGHTS_FILE, safetensors.torch.save(weights))

    @classmethod
    def load(cls, folder: Store, *leading: Any) -> Self:
        """`leading` is for a subclass whose constructor takes something before the shape."""
        with torch.random.fork_rng(devices=[]):  # Loading a model leaves the caller's draws as they were.
            model = cls(*leading, **read_description(folder, _SHAPE_FILE, dict))
        model.network.load_state_dict(safetensors.torch.load(folder.read(WEIGHTS_FILE)))
        model.network.eval()
        return model

    @property
    def device(self) -> torch.device:
        device: torch.device = next(self.network.parameters()).device
        return device

    def use_gpu(self) -> None:
        if gpu := current_gpu():
            self.network.to(gpu)

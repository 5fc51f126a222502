"""The files of a checkpoint: one safetensors file per worker, of tensors named `field|parameter|offset`.

A field is `weight` or a piece of optimiser state. An offset counts elements in row-major order. Any
range can be read back, so the worker count and the ZeRO stage are free to change.
"""

import math
from collections import defaultdict

import torch
from safetensors import safe_open

from raykiln.errors import RaykilnError
from raykiln.runs.checkpoints import Checkpoint

WEIGHT = "weight"


def slice_key(field: str, name: str, offset: int) -> str:
    return f"{field}|{name}|{offset}"


class SliceReader:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._index: dict[tuple[str, str], list[tuple[int, int, str, safe_open]]] = defaultdict(list)
        for file_name in checkpoint.files:
            file = safe_open(checkpoint.store.path(file_name), framework="pt")
            for key in file.keys():  # noqa: SIM118
                field, name, offset = key.split("|")
                self._index[field, name].append((int(offset), file.get_slice(key).get_shape()[0], key, file))

    def read_into(self, target: torch.Tensor, field: str, name: str, start: int = 0) -> None:
        """Fill the flat `target` with a parameter's elements from `start` on."""
        filled = 0
        for offset, length, key, file in self._index[field, name]:
            low, high = max(start, offset), min(start + len(target), offset + length)
            if low < high:
                target[low - start : high - start] = file.get_slice(key)[low - offset : high - offset]
                filled += high - low
        if filled != len(target):
            raise RaykilnError(f"{self._checkpoint.store} holds {filled} of {len(target)} values of {name} ({field}).")

    def weights(self) -> dict[str, torch.Tensor]:
        """Every parameter, whole."""
        weights = {}
        for name, shape in self._checkpoint.state["shapes"].items():
            flat = torch.empty(math.prod(shape))
            self.read_into(flat, WEIGHT, name)
            weights[name] = flat.view(shape)
        return weights

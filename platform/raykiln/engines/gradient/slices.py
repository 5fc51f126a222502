"""The files of a checkpoint: one safetensors file per worker, of tensors named `field|parameter|offset`.

A field is `weight` or a piece of optimiser state. An offset counts elements in row-major order. Any
range can be read back, so the worker count and the ZeRO stage are free to change.
Each worker's buffers are there whole, as `buffer|name|rank`.
"""

import math
from collections import defaultdict
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

import torch

from raykiln.engines.gradient.tensor_file import TensorFile
from raykiln.errors import RaykilnError
from raykiln.runs.checkpoints import Checkpoint

_REMOTE_READERS = 16

WEIGHT, BUFFER = "weight", "buffer"


def slice_key(field: str, name: str, offset: int) -> str:
    return f"{field}|{name}|{offset}"


class SliceReader:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._index: dict[tuple[str, str], list[tuple[int, int, str, TensorFile]]] = defaultdict(list)
        self._buffers: dict[int, dict[str, tuple[str, TensorFile]]] = defaultdict(dict)
        self._dtypes: dict[str, torch.dtype] = {}
        for file_name in checkpoint.files:
            file = TensorFile(checkpoint.store, file_name)
            for key, length in file.lengths.items():
                field, name, offset = key.split("|")
                if field == BUFFER:
                    self._buffers[int(offset)][name] = (key, file)
                    continue
                self._index[field, name].append((int(offset), length, key, file))
                if field == WEIGHT:
                    self._dtypes[name] = file.dtypes[key]

    def has(self, field: str, name: str) -> bool:
        return (field, name) in self._index

    def read_into(self, target: torch.Tensor, field: str, name: str, start: int = 0) -> None:
        """Fill the flat `target` with a parameter's elements from `start` on."""
        filled = 0
        for offset, length, key, file in self._index.get((field, name), ()):
            low, high = max(start, offset), min(start + len(target), offset + length)
            if low < high:
                file.read_into(target[low - start : high - start], key, low - offset)
                filled += high - low
        if filled != len(target):
            raise RaykilnError(f"{self._checkpoint.store} holds {filled} of {len(target)} values of {name} ({field}).")

    def read_all(self, wanted: Iterable[tuple[torch.Tensor, str, str, int]]) -> None:
        """Many calls of `read_into`. From a bucket they go side by side, as each waits for the network."""
        with ThreadPoolExecutor(_REMOTE_READERS if self._checkpoint.store.remote else 1) as pool:
            list(pool.map(lambda arguments: self.read_into(*arguments), wanted))

    def buffers(self, rank: int = 0) -> dict[str, torch.Tensor]:
        return {name: file.read(key) for name, (key, file) in self._buffers[rank].items()}

    def weights(self) -> dict[str, torch.Tensor]:
        """Every parameter, whole, and the leader's buffers."""
        shapes = self._checkpoint.state["shapes"]
        weights = {name: torch.empty(math.prod(shape), dtype=self._dtypes.get(name)) for name, shape in shapes.items()}
        self.read_all((flat, WEIGHT, name, 0) for name, flat in weights.items())
        return {name: flat.view(shapes[name]) for name, flat in weights.items()} | self.buffers()

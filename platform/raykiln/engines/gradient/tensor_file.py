"""Flat fp32 tensors in the safetensors format.

The library itself needs a file on this machine. This streams to any store, and reads a range without the rest.
"""

import hashlib
import json
import math
from collections.abc import Iterator, Mapping

import numpy as np
import torch

from raykiln.runs.store import CHUNK_BYTES, Store

_ITEM_BYTES = 4


def write_tensors(store: Store, name: str, tensors: Mapping[str, torch.Tensor]) -> str:
    """Write contiguous tensors from the CPU, and return the file's SHA-256."""
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end, digest = 0, hashlib.sha256()
    for key, tensor in tensors.items():
        assert tensor.dtype == torch.float32, key
        start, end = end, end + _ITEM_BYTES * tensor.numel()
        header[key] = {"dtype": "F32", "shape": list(tensor.shape), "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)

    def chunks() -> Iterator[memoryview]:
        views = (tensor.detach().numpy().reshape(-1).view(np.uint8).data for tensor in tensors.values())
        for view in (memoryview(len(text).to_bytes(8, "little") + text), *views):
            for first in range(0, len(view), CHUNK_BYTES):
                digest.update(chunk := view[first : first + CHUNK_BYTES])
                yield chunk

    store.write_chunks(name, chunks())
    return digest.hexdigest()


class TensorFile:
    def __init__(self, store: Store, name: str) -> None:
        self._store, self._name = store, name
        size = int.from_bytes(store.read(name, 0, 8), "little")
        header = json.loads(store.read(name, 8, size))
        header.pop("__metadata__", None)
        self._starts = {key: 8 + size + each["data_offsets"][0] for key, each in header.items()}
        self.lengths = {key: math.prod(each["shape"]) for key, each in header.items()}

    def read_into(self, target: torch.Tensor, key: str, first: int) -> None:
        """Fill the flat `target` with a tensor's elements from `first` on."""
        for index, part in enumerate(target.split(CHUNK_BYTES // _ITEM_BYTES)):
            offset = self._starts[key] + _ITEM_BYTES * first + CHUNK_BYTES * index
            data = self._store.read(self._name, offset, _ITEM_BYTES * len(part))
            part.copy_(torch.frombuffer(bytearray(data), dtype=torch.float32))

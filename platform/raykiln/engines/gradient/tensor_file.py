"""Tensors in the safetensors format.

The library itself needs a file on this machine. This streams to any store, and reads a range without the rest.
"""

import hashlib
import itertools
import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping

import torch

from raykiln.storage.store import CHUNK_BYTES, Store

DTYPE_NAMES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.complex64: "C64",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}
_DTYPES = {name: dtype for dtype, name in DTYPE_NAMES.items()}


def bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    """A flat view, if the tensor is contiguous."""
    flat = tensor.detach().contiguous().view(-1)
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8)  # One of length 0 or 1 may have any stride.


InTurn = Callable[[dict[str, torch.Tensor]], Iterable[torch.Tensor]]
"""Gives the values for tensors that are only shapes and types, in their order."""


def write_tensors(store: Store, name: str, tensors: Mapping[str, torch.Tensor], in_turn: InTurn = dict.values) -> str:
    """Write tensors from the CPU, and return the file's SHA-256. With `in_turn`, they need not all fit in memory."""
    # The widest first, so that each starts at a multiple of its elements' size.
    ordered = dict(sorted(tensors.items(), key=lambda item: -item[1].element_size()))
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end, digest = 0, hashlib.sha256()
    for key, tensor in ordered.items():
        start, end = end, end + tensor.nbytes
        header[key] = {"dtype": DTYPE_NAMES[tensor.dtype], "shape": list(tensor.shape), "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)

    def chunks() -> Iterator[memoryview]:
        views = (bytes_of(tensor).numpy().data for tensor in in_turn(ordered))
        for view in itertools.chain([memoryview(len(text).to_bytes(8, "little") + text)], views):
            for first in range(0, len(view), CHUNK_BYTES):
                digest.update(chunk := view[first : first + CHUNK_BYTES])
                yield chunk

    store.write_chunks(name, chunks(), 8 + len(text) + end)
    return digest.hexdigest()


class TensorFile:
    def __init__(self, store: Store, name: str) -> None:
        self._store, self._name = store, name
        size = int.from_bytes(store.read(name, 0, 8), "little")
        header = json.loads(store.read(name, 8, size))
        header.pop("__metadata__", None)
        self._starts = {key: 8 + size + each["data_offsets"][0] for key, each in header.items()}
        self.size = 8 + size + max((each["data_offsets"][1] for each in header.values()), default=0)
        """The file's length in bytes, if it is whole."""
        self.shapes = {key: each["shape"] for key, each in header.items()}
        self.lengths = {key: math.prod(shape) for key, shape in self.shapes.items()}
        self.dtypes = {key: _DTYPES[each["dtype"]] for key, each in header.items()}

    def read(self, key: str) -> torch.Tensor:
        tensor = torch.empty(self.shapes[key], dtype=self.dtypes[key])
        if tensor.numel():
            self.read_into(tensor.view(-1), key, 0)
        return tensor

    def read_into(self, target: torch.Tensor, key: str, first: int) -> None:
        """Fill the flat `target` with a tensor's elements from `first` on."""
        dtype = self.dtypes[key]
        for index, part in enumerate(target.split(CHUNK_BYTES // dtype.itemsize)):
            offset = self._starts[key] + dtype.itemsize * first + CHUNK_BYTES * index
            data = self._store.read(self._name, offset, dtype.itemsize * len(part))
            part.copy_(torch.frombuffer(bytearray(data), dtype=dtype))

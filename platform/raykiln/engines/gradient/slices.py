"""The files of a checkpoint: one safetensors file per worker, of tensors named `field|parameter|offset`.

A field is `weight` or a piece of optimiser state. An offset counts elements in row-major order. Any
range can be read back, so the worker count and the ZeRO stage are free to change.
Each worker's buffers are there whole, as `buffer|name|rank`.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

import torch

from raykiln.engines.gradient.tensor_file import TensorFile
from raykiln.errors import RaykilnError
from raykiln.runs.checkpoints import Checkpoint

_REMOTE_READERS = 16
_BYTES_IN_TURN = 1 << 25

WEIGHT, BUFFER = "weight", "buffer"

Wanted = tuple[torch.Tensor, str, str, int]
"""A flat tensor to fill, the field, the parameter, and the offset to read from."""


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

    def read_all(self, wanted: Iterable[Wanted]) -> None:
        """From a bucket the reads go side by side, as each waits for the network."""
        reads = [read for each in wanted for read in self._reads(*each)]
        with ThreadPoolExecutor(_REMOTE_READERS if self._checkpoint.store.remote else 1) as pool:
            list(pool.map(lambda arguments: TensorFile.read_into(*arguments), reads))

    def _reads(
        self, target: torch.Tensor, field: str, name: str, start: int
    ) -> Iterator[tuple[TensorFile, torch.Tensor, str, int]]:
        filled = 0
        for offset, length, key, file in self._index.get((field, name), ()):
            low, high = max(start, offset), min(start + len(target), offset + length)
            if low < high:
                yield file, target[low - start : high - start], key, low - offset
                filled += high - low
        if filled != len(target):
            raise RaykilnError(f"{self._checkpoint.store} holds {filled} of {len(target)} values of {name} ({field}).")

    def buffers(self, rank: int = 0) -> dict[str, torch.Tensor]:
        return {name: file.read(key) for name, (key, file) in self._buffers[rank].items()}

    def outline(self) -> dict[str, torch.Tensor]:
        """What `weights` gives, with the parameters on the meta device."""
        shapes = self._checkpoint.state["shapes"].items()
        hollow = {name: torch.empty(shape, dtype=self._dtypes.get(name), device="meta") for name, shape in shapes}
        return hollow | self.buffers()

    def in_turn(self, outline: dict[str, torch.Tensor]) -> Iterator[torch.Tensor]:
        """The values of these weights, of which only a few are in memory at a time."""
        ready: list[torch.Tensor] = []
        wanted: list[Wanted] = []
        for count, (name, tensor) in enumerate(outline.items(), 1):
            ready.append(torch.empty(tensor.shape, dtype=tensor.dtype) if tensor.is_meta else tensor)
            wanted += [(ready[-1].view(-1), WEIGHT, name, 0)] if tensor.is_meta else []
            if count == len(outline) or sum(each.nbytes for each in ready) >= _BYTES_IN_TURN:
                self.read_all(wanted)
                yield from ready
                ready, wanted = [], []

    def weights(self) -> dict[str, torch.Tensor]:
        """Every parameter, whole, and the leader's buffers."""
        outline = self.outline()
        return dict(zip(outline, self.in_turn(outline), strict=True))

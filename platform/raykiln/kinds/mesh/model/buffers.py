"""Where a tile's tensors get their memory, and how arrays reach the device."""

import math
import mmap
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

Allocate = Callable[[Sequence[int], torch.dtype], Tensor | None]
"""Gives an operation its `out`. Only tensors that outlast their step need one."""


def by_torch(shape: Sequence[int], dtype: torch.dtype) -> None:
    """No `out`, so the operation allocates. That suits compiled code, and a GPU, whose allocator reuses blocks."""


class BufferPool:
    """A caching allocator for the CPU: a block is handed out again once no tensor uses it.

    With malloc, kept tensors lie between short-lived ones, and the holes cost a gigabyte at a million points.
    It also returns them to the kernel after each step, and the next step faults every page in again.
    """

    def __init__(self) -> None:
        self._free: defaultdict[int, list[mmap.mmap]] = defaultdict(list)

    def __call__(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor | None:
        size = math.prod(shape) * dtype.itemsize
        if size < mmap.PAGESIZE:
            return None
        # The points, which are last, are rounded up to a power of two. So meshes of any size share a few lengths of
        # block, and the pages that are never touched cost nothing.
        length = size // shape[-1] << (shape[-1] - 1).bit_length()
        free = self._free[length]
        block = free.pop() if free else mmap.mmap(-1, length, mmap.MAP_PRIVATE)
        loan = memoryview(block)[:size]
        weakref.finalize(loan, free.append, block).atexit = False
        return torch.frombuffer(loan, dtype=dtype).view(shape)

    def __reduce__(self) -> tuple[type["BufferPool"], tuple[()]]:
        """A copy of a model starts with an empty pool."""
        return BufferPool, ()


def cast(values: Tensor, dtype: torch.dtype, allocate: Allocate = by_torch) -> Tensor:
    if values.dtype == dtype:
        return values
    out = allocate(values.shape, dtype)
    return values.to(dtype) if out is None else out.copy_(values)


def staged(array: np.ndarray, device: torch.device) -> Tensor:
    """On the host, and pinned for a GPU: a copy from pageable memory would wait for the kernels before it."""
    tensor = torch.from_numpy(array)
    if device.type != "cuda":
        return tensor
    with torch.cuda.device(device):  # A new thread would pin through GPU 0, and leave a context there.
        return tensor.pin_memory()

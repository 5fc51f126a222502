"""The workers of one attempt, as one of them sees them.

What they send each other goes as JSON and safetensors. Their ports take no token, so nothing is unpickled.
"""

import json
import resource
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any

import numpy as np
import safetensors.torch
import torch
import torch.distributed as dist

from raykiln.errors import RaykilnError

_TAG = "raykiln.type"


def _part(count: int, index: int, parts: int) -> range:
    return range(count * index // parts, count * (index + 1) // parts)


@dataclass(frozen=True)
class World:
    rank: int
    size: int
    device: torch.device
    shards: int = 1
    shard_group: dist.ProcessGroup | None = None
    """The workers of this replica, if it has several."""
    host_group: dist.ProcessGroup | None = None
    """For workers on GPUs: all of them again, over the CPU, so that exchanging a few numbers waits for no kernel."""
    patience: timedelta | None = None
    """How long a worker waits for the others in a collective."""

    @property
    def leads(self) -> bool:
        return self.rank == 0

    @property
    def replicas(self) -> int:
        return self.size // self.shards

    def in_groups(self, shards: int, timeout: timedelta | None = None) -> "World":
        """The world with each `shards` neighbours, which Ray puts on one node where it can, as a replica."""
        if shards == 1:
            return self
        return replace(self, shards=shards, shard_group=dist.new_subgroups(shards, timeout=timeout)[0])

    def share(self, count: int) -> range:
        """This worker's part of `count` items."""
        return _part(count, self.rank, self.size)

    def replica_share(self, count: int) -> range:
        """This replica's part of `count` samples."""
        return _part(count, self.rank // self.shards, self.replicas)

    def shard_share(self, count: int) -> range:
        """This worker's part of one sample's `count` items."""
        return _part(count, self.rank % self.shards, self.shards)

    def gather(self, values: Sequence[float]) -> list[list[float]]:
        """For each of `values`, every worker's value of it."""
        if self.size == 1:
            return [[float(value)] for value in values]
        own = torch.tensor(values, dtype=torch.float64, device=self._host_device)
        parts = [torch.empty_like(own) for _ in range(self.size)]
        dist.all_gather(parts, own, self.host_group)
        return torch.stack(parts, dim=1).tolist()  # [value, worker]

    def gather_objects(self, value: Any) -> list[Any]:
        """Every worker's `value`, which must be plain data."""
        own = as_tensor(to_bytes(value))
        lengths = [int(length) for length in self.gather([len(own)])[0]]
        parts = [torch.zeros(max(lengths), dtype=torch.uint8, device=self._host_device) for _ in lengths]
        parts[self.rank][: len(own)] = own
        if self.size > 1:
            dist.all_gather(parts, parts[self.rank].clone(), self.host_group)
        return [from_bytes(part[:length].cpu().numpy().tobytes()) for part, length in zip(parts, lengths, strict=True)]

    def from_leader(self, value: Any) -> Any:
        """The leader's `value`, which must be plain data."""
        if self.size == 1:
            return value
        own = as_tensor(to_bytes(value if self.leads else None))
        length = int(self.gather([len(own)])[0][0])
        data = (own if self.leads else torch.empty(length, dtype=torch.uint8)).to(self._host_device)
        dist.broadcast(data, 0, self.host_group)
        return from_bytes(data.cpu().numpy().tobytes())

    @property
    def _host_device(self) -> torch.device:
        return torch.device("cpu") if self.host_group else self.device

    def add_up(self, tensor: torch.Tensor) -> None:
        """Replace the tensor by its sum over the workers. An offloaded optimiser's are not on the worker's device."""
        total = tensor.to(self.device)
        dist.all_reduce(total)
        if total is not tensor:
            tensor.copy_(total)

    def peak_memory_mib(self) -> float:
        """This worker's peak: of its GPU's memory if it has one, else of its resident set."""
        if self.device.type != "cpu":
            return torch.get_device_module(self.device).max_memory_allocated(self.device) / 2**20
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10


def to_bytes(value: Any) -> bytes:
    """JSON's values, tensors, arrays and Raykiln's errors. A tuple arrives as a list, and a key as text."""
    tensors: dict[str, torch.Tensor] = {}

    def describe(part: Any) -> Any:
        if isinstance(part, np.generic):
            return part.item()
        if isinstance(part, RaykilnError):
            return {_TAG: "error", "class": type(part).__name__, "message": str(part)}
        if not isinstance(part, torch.Tensor | np.ndarray):
            raise TypeError(f"Workers exchange numbers, text, lists, dicts and tensors, not a {type(part).__name__}.")
        tensor = torch.from_numpy(part.copy()) if isinstance(part, np.ndarray) else part.detach().cpu()
        tensors[name := str(len(tensors))] = tensor.clone(memory_format=torch.contiguous_format)
        return {_TAG: "array" if isinstance(part, np.ndarray) else "tensor", "name": name}

    structure = as_tensor(json.dumps(value, default=describe).encode())
    return safetensors.torch.save({**tensors, "structure": structure})


def from_bytes(data: bytes) -> Any:
    tensors = safetensors.torch.load(data)

    def rebuild(part: dict[str, Any]) -> Any:
        if _TAG not in part:
            return part
        if part[_TAG] == "error":
            return {each.__name__: each for each in _family(RaykilnError)}[part["class"]](part["message"])
        return tensors[part["name"]].numpy() if part[_TAG] == "array" else tensors[part["name"]]

    return json.loads(tensors["structure"].numpy().tobytes(), object_hook=rebuild)


def as_tensor(data: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def _family(error: type[RaykilnError]) -> Iterator[type[RaykilnError]]:
    yield error
    for child in error.__subclasses__():
        yield from _family(child)

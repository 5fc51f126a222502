"""The workers of one attempt, as one of them sees them."""

import resource
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist


@dataclass(frozen=True)
class Team:
    rank: int
    size: int
    device: torch.device

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def share(self, count: int) -> range:
        """This worker's part of `count` items."""
        return range(count * self.rank // self.size, count * (self.rank + 1) // self.size)

    def gather(self, values: Sequence[float]) -> list[list[float]]:
        """For each of `values`, every worker's value of it."""
        if self.size == 1:
            return [[float(value)] for value in values]
        own = torch.tensor(values, dtype=torch.float64, device=self.device)
        parts = [torch.empty_like(own) for _ in range(self.size)]
        dist.all_gather(parts, own)
        return torch.stack(parts, dim=1).tolist()  # [value, worker]

    def gather_objects(self, value: Any) -> list[Any]:
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value)
        return values

    def peak_memory_mib(self) -> float:
        """This worker's peak: of its GPU's memory if it has one, else of its resident set."""
        if self.device.type == "cuda":
            return torch.cuda.max_memory_allocated(self.device) / 2**20
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10

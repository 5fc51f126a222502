"""How ZeRO spreads a model over the workers, and the memory that this takes. It imports nothing heavy."""

import contextlib
from dataclasses import dataclass
from pathlib import Path

import psutil

from raykiln.engines.gradient.settings import TrainSettings

_SMALLEST_BUCKET, _LARGEST_BUCKET, _MOST_GATHERED = 1 << 22, 50_000_000, 10**9
_UNSHARDED_BUCKET = 500_000_000
"""DeepSpeed's own, under stage 0."""


@dataclass(frozen=True)
class Layout:
    """A model's parameters under one ZeRO stage."""

    parameters: int
    workers: int
    stage: int
    offload: bool = False

    @property
    def bucket(self) -> int:
        """The gradient elements that are reduced at once."""
        return min(self.parameters + 1024, max(_SMALLEST_BUCKET, min(self.parameters // 16, _LARGEST_BUCKET)))

    @property
    def gathered(self) -> int:
        """The weights that stage 3 may hold whole beyond those in use. DeepSpeed's default keeps any model below 1B."""
        return min(self.parameters // (2 * self.workers), _MOST_GATHERED)

    @property
    def reduces_to_owners(self) -> bool:
        """Sending each gradient only to its owner halves the bytes. It repays its many calls when shards are large."""
        return self.parameters // self.workers >= _SMALLEST_BUCKET

    def state_bytes(self, moments: float = 2) -> tuple[float, float]:
        """A worker's peak without activations, on its device and on its host. `moments` are for each parameter."""
        whole, shard = 4 * self.parameters, 4 * self.parameters / self.workers
        checkpoint, buckets = (1 + moments) * shard, 2 * 4 * self.bucket
        if self.stage == 0:
            return (2 + moments) * whole + min(whole, 4 * _UNSHARDED_BUCKET) * (self.workers > 1), checkpoint
        # The optimiser has its own copy of its shard of the weights, and of the gradients.
        optimiser = (2 + moments) * shard
        weights = shard + 4 * self.gathered if self.stage == 3 else whole
        device = weights + buckets + {1: whole, 2: 0, 3: shard / 2}[self.stage]
        if not self.offload:
            return device + optimiser, checkpoint
        # Under stages 1 and 2, the new weights go back through one more buffer.
        moved = 1.5 * shard * (self.stage == 3)
        return device - moved, checkpoint + optimiser + (moved or shard)


def stages_to_try(train: TrainSettings) -> range:
    """The fastest first. Stage 1 also gathers the weights in each step, and 2 and 3 exchange in each micro-batch."""
    return range(int(train.offload), 4) if train.zero == "auto" else range(train.zero, train.zero + 1)


def usual_layout(train: TrainSettings, parameters: int, workers: int, memory_bytes: float) -> Layout:
    """For a model whose activations are unknown, and get most of the memory. Stage 3 asks more of a task."""
    stages = [stage for stage in stages_to_try(train) if stage < 3 or stage == train.zero]
    layouts = [Layout(parameters, workers, stage, train.offload) for stage in stages]
    fitting = (each for each in layouts if workers == 1 or each.state_bytes()[0] <= memory_bytes / 4)
    return next(fitting, layouts[-1])


def host_memory_bytes() -> int:
    """This machine's, or its container's."""
    limits = [int(psutil.virtual_memory().total)]
    for name in ("memory.max", "memory/memory.limit_in_bytes"):  # Of cgroup v2 and v1.
        with contextlib.suppress(OSError, ValueError):  # No container, or no limit.
            limits.append(int(Path("/sys/fs/cgroup", name).read_text()))
    return min(limits)

"""The machines that a job's own cluster needs."""

import math
import re
from dataclasses import dataclass

from raykiln.errors import InputError
from raykiln.spec.job import Job
from raykiln.spec.placement import Node, requested

HEAD_GIB = 8
"""For Ray's own processes and the driver, which prepares the data."""
_CPU_WORKERS_ON_A_NODE = 4
_GIB_PER_CPU, _GIB_PER_GPU = 4, 32


@dataclass(frozen=True)
class Nodes:
    count: int
    cpus: int
    gpus: int
    """Like `cpus`, of each node."""

    @property
    def memory_gib(self) -> int:
        """For the workers of one node."""
        return max(self.cpus * _GIB_PER_CPU, self.gpus * _GIB_PER_GPU)

    @classmethod
    def of(cls, job: Job, gpus_per_node: int | None) -> "Nodes":
        """For the most workers that the job takes. A sweep gets room for `tune.concurrency` trials."""
        placement = requested(job, [Node(1, gpus_per_node or 0)])[0]
        trials = job.tune.concurrency if job.tune and job.tune.concurrency != "auto" else 1
        workers, gpus = placement.workers * trials, placement.gpus_per_worker
        holders = placement.parts()[0].workers * trials if gpus else 0
        most = 8 if gpus_per_node is None else gpus_per_node
        if gpus > most:
            raise InputError(f"A worker needs {gpus} GPUs, and a node has {most}. Raise --gpus-per-node.")
        count = math.ceil(holders / (most // gpus) if gpus else workers / _CPU_WORKERS_ON_A_NODE)
        return cls(count, math.ceil(workers / count) * placement.cpus_per_worker, math.ceil(holders / count) * gpus)


def plain_name(name: str) -> str:
    """A name that Kubernetes, Slurm and a shell all take as it is."""
    return re.sub(r"[^a-z0-9]+", "-", name.lower()).lstrip("0123456789-")[:24].rstrip("-") or "job"

"""Fit a job's workers onto a cluster's nodes."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from raykiln.errors import InputError
from raykiln.spec.job import Job

_GPU_TYPE_PREFIX = "accelerator_type:"


@dataclass(frozen=True)
class Node:
    cpus: float
    gpus: float = 0
    gpu_type: str | None = None

    @classmethod
    def from_ray(cls, resources: Mapping[str, float]) -> "Node":
        types = [name.removeprefix(_GPU_TYPE_PREFIX) for name in resources if name.startswith(_GPU_TYPE_PREFIX)]
        return cls(resources.get("CPU", 0), resources.get("GPU", 0), types[0] if types else None)


@dataclass(frozen=True)
class Placement:
    """The workers of one attempt."""

    workers: int
    cpus_per_worker: int = 1
    gpus_per_worker: int = 0
    gpu_type: str | None = None
    gpu_workers: int | None = None
    """How many of the workers have those GPUs, if not all do."""
    borrowed_cpus: int = 0
    """Cores that each worker computes on beside those that it reserves. Other jobs may use them too."""

    @property
    def threads(self) -> int:
        return self.cpus_per_worker + self.borrowed_cpus

    def __str__(self) -> str:
        if len(parts := self.parts()) > 1:
            return ", and ".join(map(str, parts))
        each = _plural(self.cpus_per_worker, "CPU")
        if self.gpus_per_worker:
            each += " and " + _plural(self.gpus_per_worker, f"{self.gpu_type or ''} GPU".strip())
        each += " each" * (self.workers > 1) + f" ({self.threads} threads)" * bool(self.borrowed_cpus)
        return f"{_plural(self.workers, 'worker')} with {each}"

    def parts(self) -> list["Placement"]:
        """The workers in groups of equal ones, those with GPUs first."""
        if not self.gpus_per_worker or self.gpu_workers is None or self.gpu_workers >= self.workers:
            return [self]
        with_gpus = replace(self, workers=self.gpu_workers, gpu_workers=None)
        return [
            with_gpus,
            replace(with_gpus, workers=self.workers - self.gpu_workers, gpus_per_worker=0, gpu_type=None),
        ]

    def bundles(self) -> list[dict[str, float]]:
        """Each worker's resources, as a placement group takes them."""
        bundles = []
        for part in self.parts():
            gpus: dict[str, float] = {"GPU": part.gpus_per_worker} if part.gpus_per_worker else {}
            gpus |= {_GPU_TYPE_PREFIX + part.gpu_type: 0.001} if part.gpu_type else {}
            bundles += [{"CPU": part.cpus_per_worker, **gpus} for _ in range(part.workers)]
        return bundles

    def room_on(self, node: Node) -> int:
        """How many of these workers `node` can hold."""
        if self.gpu_type and self.gpu_type != node.gpu_type:
            return 0
        by_cpu = int(node.cpus // self.cpus_per_worker)
        return min(by_cpu, int(node.gpus // self.gpus_per_worker)) if self.gpus_per_worker else by_cpu


def fits(placements: Iterable[Placement], nodes: Sequence[Node]) -> bool:
    """Whether all of `placements` can run at once."""
    # Workers that need no GPU go last, and onto nodes without one first.
    free = sorted(nodes, key=lambda node: node.gpus)
    parts = [part for placement in placements for part in placement.parts()]
    for placement in sorted(parts, key=lambda each: (not each.gpu_type, -each.gpus_per_worker)):
        left = placement.workers
        for index, node in enumerate(free):
            taken = min(left, placement.room_on(node))
            cpus, gpus = taken * placement.cpus_per_worker, taken * placement.gpus_per_worker
            free[index] = Node(node.cpus - cpus, node.gpus - gpus, node.gpu_type)
            left -= taken
        if left:
            return False
    return True


def requested(job: Job, nodes: Sequence[Node]) -> list[Placement]:
    """The placements that would suit `job` on these nodes, the preferred one first."""
    wanted = job.resources
    cpus, gpus = 1 if wanted.cpus_per_worker == "auto" else wanted.cpus_per_worker, wanted.gpus_per_worker
    if gpus == "auto":
        gpus = int(job.gpu_workers() != 0 and (bool(wanted.gpu_type) or any(node.gpus for node in nodes)))
    holders = job.gpu_workers() if gpus else None
    return [Placement(count, cpus, gpus, wanted.gpu_type, holders) for count in job.worker_counts()]


def place(job: Job, nodes: Sequence[Node], *, embedded: bool = False) -> Placement:
    """The best placement that the cluster can hold when it is idle."""
    choices = requested(job, nodes)
    least = choices[-1]
    room = sum(least.room_on(node) for node in nodes)
    if least.gpu_workers and room >= least.gpu_workers:
        room = sum(int(node.cpus // least.cpus_per_worker) for node in nodes)
    for placement in choices:
        if placement.workers <= room:
            return placement

    types = sorted({node.gpu_type for node in nodes if node.gpu_type})
    if least.gpu_type and least.gpu_type not in types:
        has = f"only {', '.join(types)}" if types else "no GPU of a known type"
        raise InputError.at(
            "resources.gpu_type", f"no node has {least.gpu_type}; the cluster has {has}. Change or remove it."
        )
    cpus, gpus = sum(node.cpus for node in nodes), sum(node.gpus for node in nodes)
    short_of_gpus = least.parts()[0].workers * least.gpus_per_worker > gpus
    if room:
        key, advice = "workers", f"Set it to {room} or fewer"
    elif short_of_gpus:
        key, advice = "gpus_per_worker", "Lower it"
    else:
        key, advice = "cpus_per_worker", "Lower it"
    if short_of_gpus:
        advice += ", or train on CPUs with resources.gpus_per_worker=0"
    elif embedded:
        advice += f", or overcommit the cores with `raykiln up --cpus {least.workers * least.cpus_per_worker}`"
    has = f"{_plural(cpus, 'CPU')} and {_plural(gpus, 'GPU')} on {_plural(len(nodes), 'node')}"
    raise InputError.at(f"resources.{key}", f"{least} can never run on a cluster of {has}. {advice}.")


def as_placed(job: Job, placement: Placement) -> Job:
    """For a plan, which is made on a machine that need not have the GPUs that `auto` has found."""
    resources = job.resources.model_copy(update={"gpus_per_worker": placement.gpus_per_worker})
    return job.model_copy(update={"resources": resources}) if placement.gpus_per_worker else job


def resized(job: Job, placement: Placement, nodes: Sequence[Node]) -> list[Placement]:
    """`placement` with each worker count that the job may have and that these nodes hold, the largest first."""
    choices = (replace(placement, workers=count, borrowed_cpus=0) for count in job.worker_counts())
    room = sum(int(node.cpus // placement.cpus_per_worker) for node in nodes)
    return [each for each in choices if each.workers <= room and fits([each], nodes)]


def _plural(count: float, noun: str) -> str:
    return f"{count:g} {noun}{'' if count == 1 else 's'}"

"""How many threads a worker computes with, where `resources.cpus_per_worker` is `auto`.

Such a worker reserves one CPU and borrows the rest, so no job waits for cores that another took because they were idle.
The count decides how sums round. So it follows from the job and the nodes, and never from what else runs on them.
"""

from collections.abc import Sequence
from dataclasses import replace

from raykiln.spec.job import Job
from raykiln.spec.placement import Node, Placement

MOST_TRIALS_AT_ONCE = 32
"""Under `tune.concurrency: auto`. Each trial's driver is a process on the head."""
_ELEMENTS_PER_THREAD = 32_768
"""torch's grain: it cuts an elementwise operation into no more pieces than there are of this size."""


def may_borrow(job: Job) -> bool:
    return job.BORROWS_CPUS and job.resources.cpus_per_worker == "auto"


def runs_at_once(job: Job) -> int:
    """The most trials that a sweep wants side by side. It is 1 for any other job."""
    if (tune := job.tune) is None:
        return 1
    return min(tune.points * tune.seeds, MOST_TRIALS_AT_ONCE if tune.concurrency == "auto" else tune.concurrency)


def on_own_machine(job: Job, placement: Placement, machine: Node, runs: int = 1) -> Placement:
    """For the embedded cluster and `--local`. The cores are split among `runs` such runs, as a sweep's trials."""
    if placement.gpus_per_worker or not may_borrow(job):
        return on_shared_nodes(job, placement, [machine])
    return _with_threads(placement, int(machine.cpus) // (placement.workers * runs))


def on_shared_nodes(job: Job, placement: Placement, nodes: Sequence[Node]) -> Placement:
    """Only GPU workers borrow. Ray picks their nodes later, so all get the share that any such node has."""
    if not (placement.gpus_per_worker and may_borrow(job)):
        return placement
    shares = (node.cpus * placement.gpus_per_worker // node.gpus for node in nodes if placement.room_on(node))
    return _with_threads(placement, int(min(shares, default=1)))


def kept_busy(placement: Placement, tensor_elements: int | None) -> Placement:
    """A CPU worker borrows no more than tensors of this size give work to. Further threads would only be waited for."""
    if placement.gpus_per_worker or tensor_elements is None:
        return placement
    return _with_threads(placement, min(placement.threads, tensor_elements // _ELEMENTS_PER_THREAD))


def continuing(placement: Placement, earlier: Placement) -> Placement:
    """On the same workers a run takes no more threads than it had, and so rounds as it did."""
    if (placement.workers, placement.gpus_per_worker) != (earlier.workers, earlier.gpus_per_worker):
        return placement
    return _with_threads(placement, min(placement.threads, earlier.threads))


def _with_threads(placement: Placement, threads: int) -> Placement:
    return replace(placement, borrowed_cpus=max(0, threads - placement.cpus_per_worker))

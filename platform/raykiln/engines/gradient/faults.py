"""Judge why a worker failed: the driver retries what the machines caused, and not what the job would cause again.

The driver uses this without torch, and a local run without Ray, so each is imported only where it is needed.
"""

import contextlib
import re
from collections.abc import Iterable, Iterator

from raykiln.engines.gradient.settings import GradientJob
from raykiln.errors import (
    HardwareFault,
    RaykilnError,
    TrainingError,
    WorkerLost,
    hardware_fault,
    is_out_of_memory,
    out_of_memory,
)

_TIMED_OUT = re.compile("Timed out|collective operation timeout")
_NCCL_MISUSED = re.compile("ncclInvalidUsage|ncclInvalidArgument")
_NCCL_CAUSES = (r"^Last error:\s*(?!Exception raised from)(\S.*)", r"^(nccl\w+Error: .*)")
"""NCCL's first line says only where it noticed. The cause comes last, if it knows one, and the kind of error before."""


@contextlib.contextmanager
def judging_faults(job: GradientJob) -> Iterator[None]:
    """In a worker: turn what torch raises for a lack of memory, a broken GPU or a lost peer into Raykiln's errors."""
    import torch.distributed as dist

    try:
        yield
    except (RuntimeError, MemoryError) as error:
        # These two come first, as NCCL reports them as errors of its own.
        if fault := hardware_fault(message := str(error)):
            raise fault from error
        if is_out_of_memory(error):
            raise out_of_memory(job.MEMORY_ADVICE) from error
        # Gloo reports a dead peer and a time-out as a plain RuntimeError, so only its words tell them apart.
        if not (isinstance(error, dist.DistError) or "gloo/transport" in message) or _NCCL_MISUSED.search(message):
            raise
        if _TIMED_OUT.search(message):
            raise WorkerLost(f"a worker hung, and kept the others waiting for {job.hang_seconds()[1]:g} s") from error
        raise WorkerLost(f"a worker lost its connection to another ({_cause_in(message)[:160]})") from error


def _cause_in(message: str) -> str:
    for pattern in _NCCL_CAUSES:
        if found := re.search(pattern, message, re.MULTILINE):
            return found[1].strip()
    return re.sub(r"^\[.*?\] *", "", message).partition("\n")[0]


def root_cause(failures: Iterable[Exception], memory_advice: str = GradientJob.MEMORY_ADVICE) -> RaykilnError:
    """One worker's fault makes the others fail too, in any way at all. A bug that a death hides shows at the retry."""
    import ray.exceptions
    from ray.train.v2._internal.exceptions import WorkerHealthCheckFailedError

    failures = list(failures)
    deaths = [
        each for each in failures if isinstance(each, WorkerHealthCheckFailedError | ray.exceptions.RayActorError)
    ]
    if any(isinstance(getattr(each, "health_check_failure", None), ray.exceptions.OutOfMemoryError) for each in deaths):
        return out_of_memory(memory_advice)
    for failure in failures:
        if isinstance(failure, RaykilnError) and not isinstance(failure, WorkerLost):
            return failure
    for failure in failures:
        if isinstance(failure, HardwareFault):
            return failure
    if deaths:
        return WorkerLost("a worker died", died=True)
    for failure in failures:
        if not isinstance(failure, WorkerLost):
            return TrainingError(f"A worker raised {type(failure).__name__}: {failure}")
    return WorkerLost(str(failures[0]))

"""A plug-in kind with no model. It starts in seconds, so the platform's tests use it."""

import hashlib
import importlib
import os
import time

from raykiln.errors import InputError, Stopped, WorkerLost
from raykiln.kinds import Kind, Objective, Plan, Prepared
from raykiln.runs.journal import Progress
from raykiln.spec.job import Job
from raykiln.spec.values import Count


class CounterJob(Job):
    steps: Count = 3
    pause: float = 0.0
    stride: float = 1.0
    fault: str | None = None
    echo: list[str] = []  # noqa: RUF012
    imports: str | None = None


def preflight(job, workers, cache):
    if job.fault == "input":
        raise InputError.at("fault", "the preflight found it. Remove it.")
    return Prepared(Plan({"steps": job.steps}))


def read_variables(names):
    for name in names:
        print(f"{name} is {os.environ[name]}")
    return {name: hashlib.sha256(os.environ[name].encode()).hexdigest() for name in names}


class Deaf:
    """A worker that never looks for a stop request."""

    def count(self, attempt):
        with attempt.journal() as journal:
            journal.set_progress(Progress(1, 2, shown={"pid": os.getpid()}))
            time.sleep(250)


def run(attempt):
    import ray

    job = attempt.job
    if job.fault == "deaf":
        deaf = ray.remote(Deaf).remote()
        ray.get(deaf.count.remote(attempt))
    with attempt.journal() as journal:
        for step in range(attempt.checkpoint.step + 1 if attempt.checkpoint else 1, job.steps + 1):
            time.sleep(job.pause)
            journal.log(step, {"count": step * job.stride})
            journal.set_progress(Progress(step, job.steps))
            if attempt.stop_requested():
                journal.flush()
                attempt.folder.checkpoints.commit(step, attempt.number, {}, {}, job.checkpoint.keep)
                raise Stopped
    if job.fault == "bug":
        raise ZeroDivisionError("a bug in the kind")
    if job.fault == "loss":
        raise WorkerLost("a worker died")
    result = {"count": job.steps * job.stride}
    if job.echo:
        result["driver"] = read_variables(job.echo)
        result["worker"] = ray.get(ray.remote(read_variables).remote(job.echo))
    if job.imports:
        result["imported"] = importlib.import_module(job.imports).VALUE
    return result


COUNTER = Kind(
    name="counter",
    summary="Count.",
    job=CounterJob,
    template="kind: counter\n",
    objective=Objective("count", "max"),
    preflight="counter_kind:preflight",
    run="counter_kind:run",
)

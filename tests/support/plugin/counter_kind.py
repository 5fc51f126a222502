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
    laggard_waits: bool = False
    """With a stride of 1, its first attempt waits at step 3 until it is asked to stop."""
    echo: list[str] = []  # noqa: RUF012
    imports: str | None = None
    ballast: int = 0
    """Bytes in a checkpoint."""
    on_workers: bool = False
    """Each step asks an actor on every node that has a CPU."""
    dump: bool = False
    """Print the environment and Ray's token."""

    def total_steps(self):
        return self.steps


def preflight(job, workers, cache):
    if job.fault == "input":
        raise InputError.at("fault", "the preflight found it. Remove it.")
    if job.fault == "slow input":
        time.sleep(1000)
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


class Worker:
    def step(self, attempt):
        attempt.require_shared_storage()
        return os.getpid()


def count(attempt, ask_workers):
    job, checkpoints = attempt.job, attempt.folder.checkpoints
    with attempt.journal() as journal:
        for step in range(attempt.checkpoint.step + 1 if attempt.checkpoint else 1, job.steps + 1):
            time.sleep(job.pause)
            pids = {f"pid {index}": pid for index, pid in enumerate(ask_workers())}
            journal.log(step, {"count": step * job.stride * (1 + (job.fault == "amnesia" and attempt.number > 1))})
            journal.set_progress(Progress(step, job.steps, shown=pids))
            while (
                job.laggard_waits and (job.stride, step, attempt.number) == (1, 3, 1) and not attempt.stop_requested()
            ):
                time.sleep(0.01)
            if (stop := attempt.stop_requested()) or job.checkpoint.due(step, 0):
                journal.flush()
                (folder := checkpoints.folder(step, attempt.number)).write("ballast", os.urandom(job.ballast))
                checkpoints.commit(step, attempt.number, {"ballast": folder.digest("ballast")}, {}, job.checkpoint.keep)
            if stop:
                raise Stopped


def count_on_ray(attempt):
    import ray

    job = attempt.job
    if job.fault == "deaf":
        deaf = ray.remote(Deaf).remote()
        ray.get(deaf.count.remote(attempt))
    if job.dump:
        print(dict(os.environ), open(os.environ["RAY_AUTH_TOKEN_PATH"]).read())  # noqa: SIM115
    with_cpus = [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
    nodes = [{"ray.io/node-id": node["NodeID"]} for node in with_cpus if job.on_workers]
    workers = [ray.remote(num_cpus=1, label_selector=node)(Worker).remote() for node in nodes]
    try:
        count(attempt, lambda: ray.get([worker.step.remote(attempt) for worker in workers]))
    except ray.exceptions.RayActorError:
        raise WorkerLost("a worker died", died=True) from None
    except ray.exceptions.RayTaskError as error:
        raise error.cause from None
    finally:
        for worker in workers:
            ray.kill(worker)


def on_a_worker(attempt, function, *arguments):
    if attempt.local:
        return function(*arguments)
    import ray

    return ray.get(ray.remote(function).remote(*arguments))


def run(attempt):
    job = attempt.job
    if not attempt.local or job.on_workers:
        count_on_ray(attempt)
    elif job.fault == "deaf":
        Deaf().count(attempt)
    else:
        count(attempt, list)
    if job.fault == "bug":
        raise ZeroDivisionError("a bug in the kind")
    if job.fault == "loss":
        raise WorkerLost("a worker died", died=True)
    result = {"count": job.steps * job.stride}
    if job.echo:
        result["driver"] = read_variables(job.echo)
        result["worker"] = on_a_worker(attempt, read_variables, job.echo)
    if job.imports:
        result["imported"] = importlib.import_module(job.imports).VALUE
        result["imported_by_worker"] = on_a_worker(attempt, lambda: importlib.import_module(job.imports).VALUE)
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

"""The driver: the Ray job that owns a run. It alone counts attempts, picks checkpoints and sets the status."""

import contextlib
import importlib.metadata
import json
import logging
import os
import pkgutil
import platform
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import replace
from pathlib import Path
from typing import Any

import ray

import raykiln
from raykiln.errors import InputError, RaykilnError, Stopped, TrainingError, WorkerLost, WorkersNotPlaced
from raykiln.kinds import Kind, Prepared, load_kind
from raykiln.launch.admission import Ticket
from raykiln.launch.capture import captured_output
from raykiln.launch.checking import preflight
from raykiln.launch.children import Child
from raykiln.launch.cluster import Admission, cluster_nodes, end_idle_coordinator, end_own_actors
from raykiln.launch.environment import mask, secret_values
from raykiln.launch.hook import collect_garbage_less_often
from raykiln.runs.attempt import Attempt
from raykiln.runs.folder import RECORD_FILE, RunFolder, StopRequest
from raykiln.runs.logs import log_to_stderr
from raykiln.runs.record import AttemptRecord, Record, Status
from raykiln.runs.store import Store
from raykiln.spec.document import locate
from raykiln.spec.job import Job
from raykiln.spec.placement import Node, place, requested
from raykiln.spec.validation import validate
from raykiln.spec.values import seconds
from raykiln.tracking.follower import start_follower

logger = logging.getLogger("raykiln.driver")

_POLL_SECONDS = 0.2
_RENEW_SECONDS = 5.0
_MLFLOW_SECONDS = 40.0
_CHILDREN_SECONDS = 15.0
_VERSIONED = ("torch", "ray", "deepspeed", "mlflow", "datasets", "tokenizers", "numpy")


class Driver:
    """The job runs in a thread. The main thread watches for stops, and ends the process when it is over."""

    def __init__(self, folder: RunFolder, is_child: bool = False) -> None:
        self._folder, self._record = folder, folder.record()
        self._secrets = secret_values(folder.job_document().values["env"]["secrets"], os.environ)
        self._changing = threading.RLock()
        self._admission = Admission()
        self._time_limit: float | None = None
        self._running_since: float | None = None
        self._terminated, self._parent_process = False, os.getppid() if is_child else None

    @property
    def _number(self) -> int:
        return self._record.attempts[-1].number

    def drive(self) -> Status:
        threading.Thread(target=self._renew_lease, daemon=True).start()
        with captured_output(self._mask, lambda data: self._folder.append_log(self._number, data)):
            log_to_stderr()
            self._change(lambda record: record.but(versions=_versions(), reason="checking the data"))
            # One follower mirrors a run and all its children, which spares each of those an import of MLflow.
            follower = None if self._parent_process else start_follower(self._folder)
            try:
                self._end("succeeded", None, result=json.loads(json.dumps(self._watch(), default=float)))
            except Stopped:
                self._end("stopped", (self._folder.stop_request() or StopRequest("the job stopped itself")).reason)
            except InputError as error:
                problems = locate(error, self._record.places).problems
                masked = [replace(problem, message=self._mask(problem.message)) for problem in problems]
                self._end("failed", str(InputError(*masked)), problems=masked)
            except RaykilnError as error:
                self._end("failed", str(error))
            except BaseException as error:
                logger.exception("The job raised an exception.")
                self._end("failed", f"{type(error).__name__}: {error}")
            self._admission.leave()
            if follower:
                # Elsewhere, programs that are not Ray jobs may be using it.
                if self._record.submission.embedded_ray and ray.is_initialized():
                    end_idle_coordinator()
                with contextlib.suppress(subprocess.TimeoutExpired):
                    follower.wait(_MLFLOW_SECONDS)
        with self._changing:
            self._folder.leases.release(self._number)
        return self._record.status

    def _watch(self) -> dict[str, Any]:
        ray.init(address="auto", logging_level=logging.WARNING)
        signal.signal(signal.SIGTERM, lambda *_: setattr(self, "_terminated", True))
        outcome: Future[dict[str, Any]] = Future()

        def work() -> None:
            try:
                outcome.set_result(self._run_job())
            except BaseException as error:
                outcome.set_exception(error)

        threading.Thread(target=work, daemon=True).start()
        while not wait([outcome], _POLL_SECONDS).done:
            if self._parent_process not in (None, os.getppid()):
                os._exit(1)  # The parent's driver died. Its resume takes this run up again.
            if self._terminated:
                self._folder.request_stop(StopRequest("its Ray job was stopped"))
            if self._time_limit and self._running_since and time.monotonic() - self._running_since > self._time_limit:
                self._folder.request_stop(StopRequest("it reached its time limit"))
            # Before the kind runs, there is nothing to save.
            if (request := self._folder.stop_request()) and (request.now or self._record.status == "queued"):
                end_own_actors()
                self._stop_children(request)
                raise Stopped
        return outcome.result()

    def _stop_children(self, request: StopRequest) -> None:
        """Give them time to say that they stopped. They would die with this process."""
        deadline = time.monotonic() + _CHILDREN_SECONDS
        while (
            going := [each for each in self._folder.children() if each.state().active]
        ) and time.monotonic() < deadline:
            for child in going:
                child.request_stop(request)
            time.sleep(_POLL_SECONDS)

    def _run_job(self) -> dict[str, Any]:
        kind = load_kind(self._record.entry)
        job = validate(self._folder.job_document(), kind.job)
        self._time_limit = seconds(job.time_limit) if job.time_limit else None
        if job.tune:
            return self._run_sweep(kind, job)
        prepared = self._prepare(kind, job)
        children = {name: self._finish_child(name, child) for name, child in kind.children(job).items()}
        losses = 0
        while True:
            try:
                return self._attempt(kind, job, prepared, children)
            except WorkersNotPlaced:
                logger.warning("Ray found no room for the workers in time. Waiting again.")
                self._change(lambda record: record.but(status="queued", reason="waiting for free nodes"))
            except WorkerLost as loss:
                losses += 1
                if losses > job.retries:
                    raise WorkerLost(f"{loss}, and the job's {job.retries} retries are used up") from None
                self._open_next_attempt(str(loss))

    def _run_sweep(self, kind: Kind, job: Job) -> dict[str, Any]:
        """A sweep holds no workers. Its trials ask for theirs."""
        plan = pkgutil.resolve_name("raykiln.tuning.checks:check_sweep")(kind, job)
        started = {"status": "running", "reason": None, "plan": plan.facts, "warnings": list(plan.warnings)}
        self._change(lambda record: record.with_attempt(started_at=time.time()).but(**started))
        self._running_since = time.monotonic()
        return dict(pkgutil.resolve_name("raykiln.tuning.sweep:run")(kind, job, self._folder, self._record))

    def _prepare(self, kind: Kind, job: Job) -> Prepared:
        placement = place(job, cluster_nodes(), embedded=self._record.submission.embedded_ray)
        prepared = preflight(kind, job, placement.workers, Store(Path(self._record.submission.cache)))
        earlier = self._record.data_fingerprint
        built_on = any(self._folder.checkpoints.committed()) or self._folder.store.exists("control/children")
        if earlier not in (None, prepared.fingerprint) and built_on:
            raise InputError.at("data", "has changed since the run began. Restore it, or start a new run.")
        for warning in prepared.plan.warnings:
            logger.warning("%s", warning)
        plan, warnings = prepared.plan.facts, list(prepared.plan.warnings)
        self._change(lambda record: record.but(data_fingerprint=prepared.fingerprint, plan=plan, warnings=warnings))
        return prepared

    def _finish_child(self, name: str, job: Job) -> RunFolder:
        """This run holds no workers meanwhile, so it cannot keep its child from getting any."""
        child = Child.of(self._folder, self._record, name)
        self._change(lambda record: record.but(status="running", reason=f"running its {name}, {child.id}"))
        self._running_since = self._running_since or time.monotonic()
        state = child.finish(job, self._folder.stop_request)
        if state.status == "stopped":
            raise Stopped
        if state.status == "failed":
            raise InputError(*state.problems) if state.problems else TrainingError(f"its {name} failed: {state.reason}")
        self._change(lambda record: record.but(status="queued", reason="asking the cluster for room"))
        return child.folder

    def _attempt(self, kind: Kind, job: Job, prepared: Prepared, children: dict[str, RunFolder]) -> dict[str, Any]:
        def ticket(nodes: list[Node]) -> Ticket:
            try:
                placement = place(job, nodes)
            except InputError:  # It fitted at the start, so a node has gone. Wait for it to come back.
                placement = requested(job, nodes)[-1]
            return Ticket(self._record.id, placement, job.priority, self._record.created_at)

        placement = self._admission.wait(
            ticket, lambda why: self._change(lambda record: record.but(reason=why))
        ).placement
        checkpoint = self._folder.checkpoints.newest_whole()
        started = {
            "started_at": time.time(),
            "from_step": checkpoint.step if checkpoint else 0,
            "placement": placement,
        }
        self._change(lambda record: record.with_attempt(**started).but(status="running", reason=None))
        self._running_since = self._running_since or time.monotonic()
        logger.info("Attempt %d starts from step %d on %s.", self._number, started["from_step"], placement)
        attempt = Attempt(job, self._folder, self._number, placement, checkpoint, prepared.data, children)
        return dict(pkgutil.resolve_name(kind.run)(attempt) or {})

    def _open_next_attempt(self, cause: str) -> None:
        logger.warning("Attempt %d ended: %s.", self._number, cause)
        with self._changing:
            now, following = time.time(), self._number + 1
            if self._folder.stop_request() or not self._folder.leases.claim(following):
                raise Stopped
            self._folder.leases.renew(following)
            attempts = [
                *self._record.with_attempt(ended_at=now, outcome=cause).attempts,
                AttemptRecord(number=following, queued_at=now),
            ]
            self._change(lambda record: record.but(status="queued", reason=f"restarting: {cause}", attempts=attempts))

    def _end(self, status: Status, reason: str | None, **changes: Any) -> None:
        logger.info("The run %s%s", status, f": {reason}" if reason else ".")
        self._change(lambda record: record.ended(status, reason and self._mask(reason), time.time(), **changes))

    def _change(self, change: Callable[[Record], Record]) -> None:
        with self._changing:
            # The job's thread may still be going when the main thread has ended the run.
            if self._record.active and (changed := change(self._record)) != self._record:
                self._record = changed
                self._hold_lease()
                self._folder.write_record(changed)

    def _hold_lease(self) -> None:
        if not self._folder.leases.renew(self._number):
            os._exit(1)  # Another driver owns the run now. Ray ends this one's workers with it.

    def _renew_lease(self) -> None:
        while True:
            time.sleep(_RENEW_SECONDS)
            with self._changing, contextlib.suppress(OSError):
                self._hold_lease()

    def _mask(self, text: str) -> str:
        return mask(text, self._secrets)


def _versions() -> dict[str, str]:
    versions = {"raykiln": raykiln.__version__, "python": platform.python_version()}
    for package in _VERSIONED:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return versions


def main(path: str, attempt: str, *flags: str) -> None:
    collect_garbage_less_often()
    folder = RunFolder(Store(Path(path)))
    if not folder.store.exists(RECORD_FILE):
        sys.exit(f"the cluster's head cannot read {path}. Give --storage a folder that every node mounts.")
    if not folder.leases.renew(int(attempt)):
        sys.exit("the run was stopped, or resumed by another driver, before this one started.")
    status = Driver(folder, "--child" in flags).drive()
    # The job's thread cannot be interrupted. Ray ends the workers when their owner is gone.
    os._exit(1 if status == "failed" else 0)


if __name__ == "__main__":
    main(*sys.argv[1:])

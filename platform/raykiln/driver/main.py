"""The driver: the Ray job that owns a run. It alone counts attempts, picks checkpoints and sets the status."""

import contextlib
import json
import logging
import math
import os
import pkgutil
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import Future, wait
from dataclasses import replace
from typing import Any

import ray
import ray.exceptions

import raykiln
from raykiln.checks.inputs import require_same_trial_data
from raykiln.cluster.nodes import end_idle_coordinator, end_own_actors
from raykiln.cluster.versions import installed_versions
from raykiln.cluster.worker_setup import collect_garbage_less_often, forget_variables
from raykiln.driver.capture import captured_output
from raykiln.driver.hang_watch import forget_own_workers
from raykiln.driver.lifecycle import Lifecycle
from raykiln.driver.monitor import Monitor
from raykiln.driver.record_writer import RecordWriter
from raykiln.driver.requirements import require_packages
from raykiln.engines.tasks.parallel_map import using_ray
from raykiln.errors import Diverged, InputError, RaykilnError, ServiceError, Stopped, StorageError, WorkerLost
from raykiln.plugins.interface import Kind, load_kind
from raykiln.queue.admission import Admission
from raykiln.runs.folder import RECORD_FILE, SCHEDULER_JOB_VARIABLE, RunFolder, StopRequest
from raykiln.runs.logs import LogWriter, log_to_stderr
from raykiln.runs.record import Status
from raykiln.spec.document import locate
from raykiln.spec.job import Job
from raykiln.spec.validation import validate
from raykiln.spec.values import seconds
from raykiln.storage.outages import LONG_SECONDS, START_SECONDS, waiting_up_to
from raykiln.storage.store import open_store
from raykiln.tracking.follower import start_follower

logger = logging.getLogger("raykiln.driver")

_POLL_SECONDS, _BUCKET_POLL_SECONDS = 0.2, 1.0
_MLFLOW_SECONDS = 40.0
_CHILDREN_SECONDS = 15.0
_SCRAPE_SECONDS = 25.0
"""A failed run's driver stays this long, so that Prometheus sees its last gauges."""


class Driver:
    """The job runs in a thread. The main thread watches for stops, and ends the process when it is over."""

    def __init__(self, folder: RunFolder, is_child: bool = False) -> None:
        self._folder, self._writer = folder, RecordWriter(folder)
        self._admission = Admission(None if is_child else self._writer.record.submission.job_id)
        self._seconds_allowed = math.inf
        self._monitor: Monitor | None = None
        self._running_since: float | None = None
        self._terminated, self._parent_process = False, os.getppid() if is_child else None

    def drive(self) -> Status:
        writer, log = self._writer, LogWriter(self._folder.logs)
        with contextlib.closing(log), captured_output(writer.mask, lambda data: log.write(writer.number, data)):
            log_to_stderr()
            # One follower mirrors a run and all its children, which spares each of those an import of MLflow.
            follower = None if self._parent_process else start_follower(self._folder)
            self._run_and_record()
            log.flush()  # The follower uploads the log's end.
            self._admission.leave()
            if ray.is_initialized():
                forget_own_workers()
                if not self._parent_process:
                    forget_variables()
            if follower and not writer.record.active:
                # Elsewhere, programs that are not Ray jobs may be using it.
                if writer.record.submission.embedded_ray and ray.is_initialized():
                    end_idle_coordinator()
                with contextlib.suppress(subprocess.TimeoutExpired):
                    follower.wait(_MLFLOW_SECONDS)
        writer.release()
        if (
            self._monitor
            and follower
            and writer.record.status == "failed"
            and not writer.record.submission.embedded_ray
        ):
            end_own_actors()
            time.sleep(_SCRAPE_SECONDS)
        return "failed" if writer.record.active else writer.record.status

    def _run_and_record(self) -> None:
        writer = self._writer
        try:
            writer.reserve_room()
            writer.set(versions={"raykiln": raykiln.__version__, **installed_versions()}, reason="checking the data")
            result = json.loads(json.dumps(self._watch(), default=float))
            writer.end("succeeded", None, result=self._masked(result))
        except Stopped:
            with waiting_up_to(LONG_SECONDS):
                request = self._folder.stop_request() or StopRequest("the job stopped itself")
            writer.end("stopped", request.reason)
        except InputError as error:
            problems = locate(error, writer.record.places).problems
            masked = [replace(problem, message=writer.mask(problem.message)) for problem in problems]
            writer.end("failed", str(InputError(*masked)), problems=masked)
        except StorageError as error:
            with contextlib.suppress(OSError):
                self._folder.checkpoints.remove_unfinished()
            writer.end("failed", f"{error} The earlier checkpoints are whole, so `resume` can then go on.")
        except RaykilnError as error:
            diverged = isinstance(error, Diverged) or self._all_trials_diverged()
            if self._monitor:
                self._monitor.diverged = diverged
            writer.end("failed", str(error), diverged=diverged, own_fault=self._is_own_fault(error))
        except BaseException as error:
            logger.exception("The job raised an exception.")
            writer.end("failed", f"{type(error).__name__}: {error}", own_fault=self._is_own_fault(error))

    def _is_own_fault(self, error: BaseException) -> bool:
        """While its machines are being taken away, a job may fail in any way."""
        request = self._folder.stop_request()
        in_ray = isinstance(error, ray.exceptions.RayError) and not isinstance(error, ray.exceptions.RayTaskError)
        taken_away = self._terminated or (request is not None and request.interruption)
        return not (taken_away or in_ray or isinstance(error, WorkerLost | ServiceError))

    def _all_trials_diverged(self) -> bool:
        with contextlib.suppress(InputError, OSError):
            trials = self._folder.own_children() if self._writer.record.sweep else []
            return bool(trials) and all(trial.record().diverged for trial in trials)
        return False

    def _masked(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self._masked(each) for key, each in value.items()}
        if isinstance(value, list):
            return [self._masked(each) for each in value]
        # An access key's id may be a word, such as the bucket's name.
        is_text = isinstance(value, str) and not value.startswith(str(self._folder.store))
        return self._writer.mask(value) if is_text else value

    def _watch(self) -> dict[str, Any]:
        # Without this, Ray Train's actors ask the machine's newest cluster, whichever it is, if their controller lives.
        own_cluster = {"env_vars": {"RAY_ADDRESS": os.environ["RAY_ADDRESS"]}}
        ray.init(address="auto", logging_level=logging.WARNING, runtime_env=own_cluster)
        self._admission.prepare()
        signal.signal(signal.SIGTERM, lambda *_: setattr(self, "_terminated", True))
        outcome: Future[dict[str, Any]] = Future()

        def work() -> None:
            try:
                with using_ray():
                    outcome.set_result(self._run_job())
            except BaseException as error:
                outcome.set_exception(error)

        threading.Thread(target=work, daemon=True).start()
        while not wait([outcome], _BUCKET_POLL_SECONDS if self._folder.store.remote else _POLL_SECONDS).done:
            if self._parent_process not in (None, os.getppid()):
                os._exit(1)  # The parent's driver died. Its resume takes this run up again.
            if self._terminated:
                self._folder.request_stop(StopRequest("its Ray job was stopped", interruption=True))
            if self._running_since and time.monotonic() - self._running_since > self._seconds_allowed:
                self._folder.request_stop(StopRequest("it reached its time limit"))
            # Before the kind runs, there is nothing to save.
            if (request := self._folder.stop_request()) and (request.now or self._writer.record.status == "queued"):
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
        kind = load_kind(self._writer.record.entry)
        job = validate(self._folder.job_document(), kind.job)
        self._monitor = Monitor(self._writer, job.priority, kind.objective.metric)
        if job.time_limit:
            self._seconds_allowed = seconds(job.time_limit) - self._seconds_in_earlier_tries()
        if self._writer.staged:
            self._writer.set(reason="fetching the data")
            self._writer.staged.require()
            self._writer.set(reason="checking the data")
        if job.tune:
            return self._run_sweep(kind, job)
        return Lifecycle(kind, job, self._writer, self._admission, self._start_the_clock).run()

    def _seconds_in_earlier_tries(self) -> float:
        """The tries of one scheduler's job share a time limit, which they might otherwise never reach."""
        scheduler_job = os.environ.get(SCHEDULER_JOB_VARIABLE)
        first = self._folder.first_attempt_of(scheduler_job) if scheduler_job else None
        return self._writer.record.seconds_run_since(first) if first else 0.0

    def _run_sweep(self, kind: Kind, job: Job) -> dict[str, Any]:
        """A sweep holds no workers. Its trials ask for theirs."""
        staged = self._writer.staged
        here = replace(kind, check=lambda job, workers: kind.check(staged.relocate(job) if staged else job, workers))
        if kind.packages and not self._writer.record.submission.embedded_ray:
            require_packages(kind)
        plan = pkgutil.resolve_name("raykiln.checks.sweep:check_sweep")(here, job)
        require_same_trial_data(self._folder, kind, open_store(self._writer.record.submission.cache), staged)
        started = {"status": "running", "reason": None, "plan": plan.facts, "warnings": list(plan.warnings)}
        self._writer.change(lambda record: record.with_attempt(started_at=time.time()).but(**started))
        self._start_the_clock()
        return dict(
            pkgutil.resolve_name("raykiln.driver.sweeps.sweep:run")(kind, job, self._folder, self._writer.record)
        )

    def _start_the_clock(self) -> None:
        self._running_since = self._running_since or time.monotonic()


def main(path: str, attempt: str, *flags: str) -> None:
    collect_garbage_less_often()
    folder = RunFolder(open_store(path))
    try:
        with waiting_up_to(START_SECONDS):
            if not folder.store.exists(RECORD_FILE):
                advice = "Set --storage to an s3:// address, or to a folder that every node mounts."
                sys.exit(f"the cluster's head cannot read {path}. {advice}")
            if not folder.leases.renew(int(attempt)):
                sys.exit("the run was stopped, or resumed by another driver, before this one started.")
    except StorageError as error:
        sys.exit(f"on the cluster's head, {error}")
    status = Driver(folder, "--child" in flags).drive()
    # The job's thread cannot be interrupted. Ray ends the workers when their owner is gone.
    os._exit(1 if status == "failed" else 0)


if __name__ == "__main__":
    main(*sys.argv[1:])

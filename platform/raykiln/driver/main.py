"""The driver: the Ray job that owns a run. It is the life cycle's backend on a cluster."""

import contextlib
import logging
import os
import re
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from typing import Any, NoReturn

import ray
import ray.exceptions

from raykiln.cluster.nodes import end_own_actors
from raykiln.cluster.worker_setup import collect_garbage_less_often, forget_variables, own_job_id
from raykiln.driver.backend import StopRequests, poll_seconds
from raykiln.driver.closing import close_run
from raykiln.driver.hang_watch import forget_own_workers
from raykiln.driver.lifecycle import Lifecycle
from raykiln.driver.monitor import Monitor
from raykiln.driver.ray_workers import RayWorkers, require_packages
from raykiln.driver.record_writer import RecordWriter
from raykiln.driver.sweeps.sweep import Sweep
from raykiln.driver.takeover import take_run
from raykiln.engines.tasks.parallel_map import using_ray
from raykiln.errors import Stopped, StorageError, StorageUnavailable
from raykiln.plugins.interface import Kind
from raykiln.queue.admission import Admission
from raykiln.queue.shared import NO_STORAGE, Outcome, report_outcome
from raykiln.runs.folder import RECORD_FILE, RunFolder, StopRequest, was_interrupted
from raykiln.runs.logs import LogWriter, log_to_stderr
from raykiln.runs.record import Status
from raykiln.spec.job import Job
from raykiln.spec.threads import runs_at_once
from raykiln.storage.outages import START_SECONDS, waiting_up_to
from raykiln.storage.store import open_store
from raykiln.tracking.follower import MLFLOW_SECONDS, start_follower

_CHILDREN_SECONDS = 15.0
_SCRAPE_SECONDS = 25.0
"""A failed run's driver stays this long, so that Prometheus sees its last gauges."""
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_LONGEST_LINE = 1 << 20


class Driver:
    """The job runs in a thread. The main thread watches for stops, and ends the process when it is over."""

    local = False

    def __init__(self, folder: RunFolder, is_child: bool = False, at_once: int = 1) -> None:
        """`at_once` counts the runs that split the machine's cores: a sweep's trials, or their baselines."""
        # Once another driver owns the run, this one exits, and Ray ends its workers with it.
        self._folder, self._writer = folder, RecordWriter(folder, give_up=lambda: os._exit(1))
        self._lifecycle = Lifecycle(self._writer, self)
        self._admission = Admission(own_job_id())
        self._monitor: Monitor | None = None
        self._runs_at_once = at_once
        self._terminated, self._parent_process = False, os.getppid() if is_child else None

    def drive(self) -> Status:
        writer, log = self._writer, LogWriter(self._folder.logs)
        with contextlib.closing(log), captured_output(writer.mask, lambda data: log.write(writer.number, data)):
            log_to_stderr()
            writer.announce_takeover()
            # One follower mirrors a run and all its children, which spares each of those an import of MLflow.
            follower = None if self._parent_process else start_follower(self._folder)
            self._lifecycle.record_outcome(self._watch)
            log.flush()  # The follower uploads the log's end.
            # Before its room is free, so that a job that waits for this one is not passed by a later one.
            if ray.is_initialized() and not (self._parent_process or writer.record.active):
                report_outcome(own_job_id(), self._outcome())
            self._admission.leave()
            if ray.is_initialized():
                forget_own_workers()
                if not self._parent_process:
                    forget_variables()
            if follower and not writer.record.active:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    follower.wait(MLFLOW_SECONDS)
        writer.release()
        record = writer.record
        if self._monitor and follower and record.status == "failed" and not record.submission.embedded_ray:
            end_own_actors()
            time.sleep(_SCRAPE_SECONDS)
        return "failed" if record.active else record.status

    def begin(self, kind: Kind, job: Job) -> None:
        record = self._writer.record
        self._runs_at_once *= runs_at_once(job)
        objective = kind.objective_of(job)
        self._monitor = Monitor(self._writer, job.priority, objective.metric if objective else "")
        if kind.packages and not (record.submission.embedded_ray or record.parent):
            require_packages(kind)

    def workers(self, job: Job) -> RayWorkers:
        return RayWorkers(job, self._writer, self._admission, self._runs_at_once)

    def drive_child(self, folder: RunFolder, number: int, stop_requests: StopRequests) -> None:
        command = [sys.executable, "-m", "raykiln.driver.main", str(folder.store), str(number)]
        command += ["--child", str(self._runs_at_once)]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as driver:
            while driver.poll() is None:
                if request := stop_requests():
                    with contextlib.suppress(StorageError):
                        folder.request_stop(request)
                time.sleep(poll_seconds(folder))

    def run_trials(self, sweep: Sweep) -> None:
        from raykiln.driver.sweeps.ray_tune import run_on_tune  # Importing Tune takes seconds.

        run_on_tune(sweep)

    def is_own_fault(self, error: BaseException) -> bool:
        in_ray = isinstance(error, ray.exceptions.RayError) and not isinstance(error, ray.exceptions.RayTaskError)
        return not (self._terminated or in_ray)

    def _outcome(self) -> Outcome:
        record, request = self._writer.record, self._folder.stop_request()
        if record.status == "succeeded":
            return "succeeded"
        return "interrupted" if record.has_a_restart_left and was_interrupted(record, request) else "ended"

    def _watch(self) -> dict[str, Any]:
        # Without this, a worker that uses Ray's state API asks the machine's newest cluster, whichever it is.
        own_cluster = {"env_vars": {"RAY_ADDRESS": os.environ["RAY_ADDRESS"]}}
        ray.init(address="auto", logging_level=logging.WARNING, runtime_env=own_cluster)
        if not self._parent_process:
            self._admission.prepare()
        signal.signal(signal.SIGTERM, lambda *_: setattr(self, "_terminated", True))
        outcome: Future[dict[str, Any]] = Future()

        def work() -> None:
            try:
                with using_ray():
                    outcome.set_result(self._lifecycle.work())
            except BaseException as error:
                outcome.set_exception(error)

        threading.Thread(target=work, daemon=True).start()
        while not wait([outcome], poll_seconds(self._folder)).done:
            if self._parent_process not in (None, os.getppid()):
                os._exit(1)  # The parent's driver died. Its resume takes this run up again.
            if self._terminated:
                self._folder.request_stop(StopRequest("its Ray job was stopped", interruption=True))
            if request := self._lifecycle.urgent_stop():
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
            time.sleep(poll_seconds(self._folder))


def main(path: str, attempt: str, child_flag: str = "", at_once: str = "1") -> None:
    collect_garbage_less_often()
    folder = RunFolder(open_store(path))
    try:
        with waiting_up_to(START_SECONDS):
            if not folder.store.exists(RECORD_FILE):
                advice = "Set --storage to an s3:// address, or to a folder that every node mounts."
                # Where other runs lie, this one was removed. Where none do, the disk may not be mounted yet.
                _give_up(
                    f"the cluster's head cannot read {path}. {advice}", 1 if folder.store.parent.names() else NO_STORAGE
                )
            if not (folder.leases.renew(int(attempt)) if child_flag else take_run(folder, int(attempt), own_job_id())):
                print("The run has ended, or was resumed by another driver.")
                if not child_flag:
                    close_run(folder, own_job_id())
                return
    except StorageError as error:
        _give_up(f"on the cluster's head, {error}", NO_STORAGE if isinstance(error, StorageUnavailable) else 1)
    status = Driver(folder, bool(child_flag), int(at_once)).drive()
    # The job's thread cannot be interrupted. Ray ends the workers when their owner is gone.
    os._exit(1 if status == "failed" else 0)


def _give_up(reason: str, code: int) -> NoReturn:
    print(reason, file=sys.stderr)
    sys.exit(code)


@contextlib.contextmanager
def captured_output(clean: Callable[[str], str], write: Callable[[bytes], None]) -> Iterator[None]:
    """Works on the file descriptors, so it catches native code and child processes too."""
    original = os.dup(1)
    read_end, write_end = os.pipe()
    last_line = os.urandom(16).hex().encode() + b"\n"

    def copy() -> None:
        with open(read_end, "rb", closefd=False) as pipe:
            # Child processes hold the pipe open, so its end is marked instead.
            while not (line := pipe.readline(_LONGEST_LINE)).endswith(last_line):
                data = clean(_COLOUR.sub("", line.decode(errors="replace"))).encode()
                # A full disk must not block the pipe, and with it the driver.
                with contextlib.suppress(OSError):
                    write(data)
                with contextlib.suppress(OSError):
                    os.write(original, data)

    copier = threading.Thread(target=copy, daemon=True)
    copier.start()
    for descriptor in (1, 2):
        os.dup2(write_end, descriptor)
    try:
        yield
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
        for descriptor in (1, 2):
            os.dup2(original, descriptor)
        os.write(write_end, last_line)
        copier.join(5)


if __name__ == "__main__":
    main(*sys.argv[1:])

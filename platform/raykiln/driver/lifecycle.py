"""A run from its job file to its last record. It knows nothing of Ray: a backend says where the work happens."""

import bdb
import contextlib
import json
import logging
import math
import os
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import raykiln
from raykiln.checks.resuming import require_same_trial_data
from raykiln.checks.sweep import check_sweep
from raykiln.cluster.machine import installed_versions
from raykiln.driver.attempt_loop import AttemptLoop
from raykiln.driver.backend import Backend
from raykiln.driver.inputs import wait_for_runs
from raykiln.driver.record_writer import RecordWriter
from raykiln.driver.reporting import write_report
from raykiln.driver.sweeps.sweep import run_sweep
from raykiln.engines.tasks.context import items_store
from raykiln.errors import Diverged, InputError, RaykilnError, ServiceError, Stopped, StorageError, WorkerLost
from raykiln.plugins.interface import Kind, load_kind
from raykiln.runs.folder import INTERRUPTED_BY_USER, SCHEDULER_JOB_VARIABLE, StopRequest
from raykiln.spec.document import locate
from raykiln.spec.job import Job
from raykiln.spec.validation import validate
from raykiln.spec.values import seconds
from raykiln.storage.outages import LONG_SECONDS, waiting_up_to
from raykiln.storage.store import open_store
from raykiln.tracking.contents import map_texts

logger = logging.getLogger("raykiln.driver")


class Lifecycle:
    def __init__(self, writer: RecordWriter, backend: Backend) -> None:
        self.writer, self.folder, self._backend = writer, writer.folder, backend
        self._seconds_allowed = math.inf

    def record_outcome(self, supervised_work: Callable[[], dict[str, Any]]) -> BaseException | None:
        """Call the function, which calls `work` and watches for stops. Returns the exception that it ended with."""
        writer = self.writer
        try:
            writer.reserve_room()
            writer.set(versions={"raykiln": raykiln.__version__, **installed_versions()}, reason="checking the data")
            writer.end("succeeded", None, result=map_texts(supervised_work(), self._masked))
        except BaseException as error:
            self._record_error(error)
            return error
        with contextlib.suppress(OSError):
            self.folder.store.remove(items_store(self.folder).name)  # Only a resume needs them.
        return None

    def work(self) -> dict[str, Any]:
        kind = load_kind(self.writer.record.entry)
        job = validate(self.folder.job_document(), kind.job)
        self._backend.begin(kind, job)
        if job.time_limit:
            self._seconds_allowed = seconds(job.time_limit) - self._seconds_in_earlier_tries()
        if self.writer.staged:
            self.writer.set(reason="fetching the data")
            self.writer.staged.require()
            self.writer.set(reason="checking the data")
        given = self._run_sweep(kind, job) if job.tune else AttemptLoop(kind, job, self.writer, self._backend).run()
        result: dict[str, Any] = json.loads(json.dumps(given, default=float))
        write_report(kind, job, self.writer, result)
        return result

    def urgent_stop(self) -> StopRequest | None:
        """Call it often while the work goes on. It enforces the time limit, and gives a stop that cannot wait."""
        if (since := self.writer.running_since) and time.monotonic() - since > self._seconds_allowed:
            self.folder.request_stop(StopRequest("it reached its time limit"))
        request = self.folder.stop_request()
        # Before the kind runs, there is nothing to save.
        return request if request and (request.now or self.writer.record.status == "queued") else None

    def _record_error(self, error: BaseException) -> None:
        writer = self.writer
        if isinstance(error, Stopped | KeyboardInterrupt | bdb.BdbQuit):
            with waiting_up_to(LONG_SECONDS):
                request = self.folder.stop_request()
            unasked = "the job stopped itself" if isinstance(error, Stopped) else INTERRUPTED_BY_USER
            writer.end("stopped", request.reason if request else unasked)
        elif isinstance(error, InputError):
            problems = locate(error, writer.record.places).problems
            masked = [replace(problem, message=writer.mask(problem.message)) for problem in problems]
            writer.end("failed", str(InputError(*masked)), problems=masked)
        elif isinstance(error, StorageError):
            with contextlib.suppress(OSError):
                self.folder.checkpoints.remove_unfinished()
            writer.end("failed", f"{error} The earlier checkpoints are whole, so `resume` can then go on.")
        elif isinstance(error, RaykilnError):
            diverged = isinstance(error, Diverged) or self._all_trials_diverged()
            writer.end("failed", str(error), diverged=diverged, own_fault=self._is_own_fault(error))
        else:
            logger.error("The job raised an exception.", exc_info=error)
            writer.end("failed", f"{type(error).__name__}: {error}", own_fault=self._is_own_fault(error))

    def _is_own_fault(self, error: BaseException) -> bool:
        """While its machines are being taken away, a job may fail in any way."""
        request = self.folder.stop_request()
        taken_away = request is not None and request.interruption
        return self._backend.is_own_fault(error) and not (taken_away or isinstance(error, WorkerLost | ServiceError))

    def _all_trials_diverged(self) -> bool:
        with contextlib.suppress(InputError, OSError):
            trials = self.folder.own_children() if self.writer.record.sweep else []
            return bool(trials) and all(trial.record().diverged for trial in trials)
        return False

    def _masked(self, text: str) -> str:
        # An access key's id may be a word, such as the bucket's name.
        return text if text.startswith(str(self.folder.store)) else self.writer.mask(text)

    def _seconds_in_earlier_tries(self) -> float:
        """The drivers of one submission, or of one scheduler's job, share a limit that they might else never reach."""
        record, scheduler_job = self.writer.record, os.environ.get(SCHEDULER_JOB_VARIABLE)
        submitted = max((each.number for each in record.attempts if each.cause == "resumed"), default=0)
        return record.seconds_run_since(
            (self.folder.first_attempt_of(scheduler_job) if scheduler_job else None) or submitted
        )

    def _run_sweep(self, kind: Kind, job: Job) -> dict[str, Any]:
        """A sweep holds no workers. Its trials ask for theirs."""
        staged = self.writer.staged
        wait_for_runs(staged.relocate(job) if staged else job, self.writer)
        here = replace(kind, check=lambda job, workers: kind.check(staged.relocate(job) if staged else job, workers))
        plan = check_sweep(here, job)
        require_same_trial_data(self.folder, kind, open_store(self.writer.record.submission.cache), staged)
        started = {"status": "running", "reason": None, "plan": plan.facts, "warnings": list(plan.warnings)}
        self.writer.change(lambda record: record.with_attempt(started_at=time.time()).but(**started))
        return run_sweep(kind, job, self.folder, self.writer.record, self._backend)

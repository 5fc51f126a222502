"""A run that another run starts. It is an ordinary one, whose driver ends with the parent's."""

import contextlib
import hashlib
import math
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from raykiln.checks.baselines import KINDS_FILE
from raykiln.driver.backend import Backend, StopRequests, poll_seconds
from raykiln.errors import Diverged, InputError, Stopped, TrainingError
from raykiln.runs.folder import CODE_FILE, RECORD_FILE, RunFolder
from raykiln.runs.record import AttemptRecord, Record
from raykiln.runs.staged import MANIFEST_FILE
from raykiln.spec.job import Job, flatten

_STARTING = "starting the driver"


@dataclass(frozen=True)
class Child:
    parent: Record
    parent_folder: RunFolder
    folder: RunFolder
    entry: str | None = None
    """The import path of its kind, if that may not be its parent's."""

    @classmethod
    def of(cls, folder: RunFolder, record: Record, name: str, entry: str | None = None) -> "Child":
        """The id follows from the name, so a resumed parent finds the child that it had.

        It follows from the parent's time of birth too, as an id may be used again. A stored run may have a child from
        before that was so.
        """
        undated, dated = _id_from(f"{record.id}/{name}"), _id_from(f"{record.id}/{record.created_at!r}/{name}")
        run_id = undated if folder.control.exists(f"children/{undated}") else dated
        return cls(record, folder, folder.beside(run_id), entry)

    @property
    def id(self) -> str:
        return self.folder.store.name

    def state(self) -> Record | None:
        return self.folder.state() if self.folder.store.exists(RECORD_FILE) else None

    def finish(self, job: Job, backend: Backend, stop_request: StopRequests) -> Record:
        """Start the run or take it up again, pass on any stop, and return how it ended."""
        for _ in range(job.retries):
            state = self._drive(job, backend, stop_request)
            # A record that is still open was left by a driver that died.
            if not self.folder.record().active or stop_request():
                return state
        return self._drive(job, backend, stop_request)

    def _drive(self, job: Job, backend: Backend, stop_request: StopRequests) -> Record:
        while (number := self._open(job)) is None:
            if (state := self.state()) and state.status == "succeeded":
                return state
            if request := stop_request():
                self.folder.request_stop(request)
            time.sleep(poll_seconds(self.folder))
        backend.drive_child(self.folder, number, stop_request)
        self.folder.leases.release(number)
        state, request = self.folder.state(), self.folder.stop_request()
        if request and request.interruption and state.status == "stopped":
            # Else a sweep would take the trial for one that was cut short, and never run it again.
            self.parent_folder.request_stop(request)
        return state

    def _open(self, job: Job) -> int | None:
        """The new attempt's number, unless the run has succeeded or another driver has it."""
        state, lease, now = self.state(), self.folder.leases.newest(), time.time()
        if (state and state.status == "succeeded") or (lease and lease.started and lease.alive()):
            return None
        if (number := self.folder.claim_after(lease, state)) is None:
            return None
        if state:
            record = state.reopened(number, self.parent.submission, _STARTING, now)
            if record.code_digest not in (None, self.parent.code_digest):
                record = record.with_attempt(new_code=[f"that of run {self.parent.id}"])
        else:
            inherited = ("user", "submission", "git_commit", "git_dirty")
            record = Record(
                id=self.id,
                name=job.name,
                kind=job.kind if self.entry else self.parent.kind,
                entry=self.entry or self.parent.entry,
                parent=self.parent.id,
                reason=_STARTING,
                created_at=now,
                attempts=[AttemptRecord(number=number, queued_at=now)],
                places=self._places(job),
                **{key: getattr(self.parent, key) for key in inherited},
            )
        for name in (MANIFEST_FILE, CODE_FILE, KINDS_FILE):
            if self.parent_folder.control.exists(name):
                self.folder.control.write(name, self.parent_folder.control.read(name))
            elif self.folder.control.exists(name):
                self.folder.control.remove(name)
        self.folder.write_job(job)
        self.folder.write_record(record.but(code_digest=self.parent.code_digest))
        self.parent_folder.add_child(self.id)
        return number

    def _places(self, job: Job) -> dict[str, str]:
        """The settings in which it differs from its parent count as chosen, as those in the job file do."""
        parents = dict(flatten(self.parent_folder.job_document().values))
        own = [key for key, value in flatten(job.values()) if key in parents and parents[key] != value]
        return dict.fromkeys(own, "") | self.parent.places


def in_line_since(folder: RunFolder) -> float:
    """A child has its parent's place in the queue. A sweep's later trials do not, or it would keep all others out."""
    record = folder.record()
    with contextlib.suppress(InputError, OSError):
        if record.parent and record.inside_its_parent:
            parent = folder.beside(record.parent)
            ends = (each.record().ended_at or math.inf for each in parent.own_children())
            if not (parent.record().sweep and any(end < record.created_at for end in ends)):
                return in_line_since(parent)
    return record.created_at


def require_success(name: str, child: Record) -> None:
    """A run that needs its child ends as that one did."""
    if child.status == "stopped":
        raise Stopped
    if child.status == "failed":
        if child.problems:
            raise InputError(*child.problems)
        raise (Diverged if child.diverged else TrainingError)(f"its {name} failed: {child.reason}")


def with_baselines(result: dict[str, Any], runs: Mapping[str, Record]) -> dict[str, Any]:
    """Each run's numbers that the result has too, or all if it has none of them. The kind may add its own."""
    if not runs:
        return result
    baselines = dict(result.get("baselines") or {})
    for name, run in runs.items():
        numbers = {metric: value for metric, value in (run.result or {}).items() if type(value) in (int, float)}
        shared = {metric: value for metric, value in numbers.items() if metric in result}
        baselines[name] = (shared or numbers) | baselines.get(name, {})
    return result | {"baselines": baselines}


def _id_from(text: str) -> str:
    digest = hashlib.sha256(text.encode()).hexdigest()
    return "abcdef"[int(digest[0], 16) % 6] + digest[1:10]

"""A run that another run starts. It is an ordinary one, whose driver ends with the parent's."""

import hashlib
import time
from dataclasses import dataclass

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

    @classmethod
    def of(cls, folder: RunFolder, record: Record, name: str) -> "Child":
        """The id follows from the name, so a resumed parent finds the child that it had.

        It follows from the parent's time of birth too, as an id may be used again. A stored run may have a child from
        before that was so.
        """
        undated, dated = _id_from(f"{record.id}/{name}"), _id_from(f"{record.id}/{record.created_at!r}/{name}")
        return cls(record, folder, folder.beside(undated if folder.control.exists(f"children/{undated}") else dated))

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
            inherited = ("kind", "entry", "user", "submission", "git_commit", "git_dirty")
            record = Record(
                id=self.id,
                name=job.name,
                parent=self.parent.id,
                reason=_STARTING,
                created_at=now,
                attempts=[AttemptRecord(number=number, queued_at=now)],
                places=dict.fromkeys(self._own_keys(job), "") | self.parent.places,
                **{key: getattr(self.parent, key) for key in inherited},
            )
        for name in (MANIFEST_FILE, CODE_FILE):
            if self.parent_folder.control.exists(name):
                self.folder.control.write(name, self.parent_folder.control.read(name))
            elif self.folder.control.exists(name):
                self.folder.control.remove(name)
        self.folder.write_job(job)
        self.folder.write_record(record.but(code_digest=self.parent.code_digest))
        self.parent_folder.add_child(self.id)
        return number

    def _own_keys(self, job: Job) -> list[str]:
        """The settings in which it differs from its parent. They count as chosen, as those in the job file do."""
        parents = dict(flatten(self.parent_folder.job_document().values))
        return [key for key, value in flatten(job.values()) if key in parents and parents[key] != value]


def require_success(name: str, child: Record) -> None:
    """A run that needs its child ends as that one did."""
    if child.status == "stopped":
        raise Stopped
    if child.status == "failed":
        if child.problems:
            raise InputError(*child.problems)
        raise (Diverged if child.diverged else TrainingError)(f"its {name} failed: {child.reason}")


def _id_from(text: str) -> str:
    digest = hashlib.sha256(text.encode()).hexdigest()
    return "abcdef"[int(digest[0], 16) % 6] + digest[1:10]

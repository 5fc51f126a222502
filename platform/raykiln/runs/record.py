"""What `run.json` holds."""

from typing import Any, Literal

from pydantic import BaseModel, Field

from raykiln.errors import Problem
from raykiln.spec.placement import Placement

FORMAT = 1

Status = Literal["queued", "running", "succeeded", "failed", "stopped", "damaged"]
"""`damaged` is never written: it is how a run is listed whose record cannot be read."""


class AttemptRecord(BaseModel, frozen=True):
    """One try at the job. Times are in seconds since 1970."""

    number: int
    queued_at: float
    started_at: float | None = None
    ended_at: float | None = None
    from_step: int = 0
    placement: Placement | None = None
    outcome: str | None = None
    cause: str | None = None
    """Why it began, if not because of the outcome of the one before."""
    new_code: list[str] = Field(default_factory=list)
    """How the user's modules changed, if the run took new ones at this attempt."""
    warning: str | None = None
    """What the user was told when it was submitted."""


class Submission(BaseModel, frozen=True):
    """Where the run was last handed over, by `submit` or `resume`."""

    address: str
    job_id: str
    """The Ray job's submission id."""
    embedded_ray: bool
    tracking_uri: str
    """Without its password. Empty while a local run has not been sent to any MLflow."""
    embedded_mlflow: bool
    cache: str
    cluster: str | None = None
    """The name of the submitter's profile."""
    workspace: str | None = None
    """MLflow's, if not its default one."""
    registry_uri: str | None = None
    """Without its password. None if the shell named no registry."""
    local: bool = False
    """Whether it runs in the submitter's own process. The cluster above is then the one that it had before, if any."""
    retries: int | None = None
    """The job's, if the cluster's queue holds the run, and so starts another driver when one dies."""


NOWHERE = Submission(address="", job_id="", embedded_ray=True, tracking_uri="", embedded_mlflow=True, cache="")
"""Of a run that no cluster and no MLflow has had."""


class Origin(BaseModel, frozen=True):
    """The checkpoint that a fork began with."""

    run: str
    step: int
    dir: str


class InputModel(BaseModel, frozen=True):
    """A model that the job names, as the run found it."""

    key: str
    model: str
    """What names it, and no other: a folder, `models:/NAME/3`, or a hub id with its commit."""
    location: str
    """Where the nodes read it."""
    digest: str | None = None
    """Of its files. A hub's commit needs none."""
    kind: str | None = None
    run: str | None = None
    step: int | None = None

    def __str__(self) -> str:
        run = f"run {self.run}{f' at step {self.step}' if self.step else ''}"
        return f"{self.model} ({run})" if self.run else self.model


class Record(BaseModel, frozen=True):
    format: int = FORMAT
    id: str
    name: str
    kind: str
    entry: str
    """The import path of the kind, as entry points do not travel with shipped code."""
    status: Status = "queued"
    reason: str | None = None
    """What the run waits for, or why it failed or stopped."""
    problems: list[Problem] = Field(default_factory=list)
    """The mistakes in the input, if those are why the run failed."""
    diverged: bool = False
    """Whether it failed as its numbers were no longer finite, which a resume would only repeat."""
    own_fault: bool = False
    """Whether the job itself failed, and not the machines or the storage under it."""
    driver_died: bool = Field(default=False, exclude=True)
    """Never written: `RunFolder.state` finds it from the lease."""
    retries_used: int = 0
    """For lost workers and dead drivers, since the run was last submitted or resumed."""
    user: str | None = None
    parent: str | None = None
    """The id of the run that started this one. Both lie in one storage."""
    forked_from: Origin | None = None
    inputs: list[InputModel] = Field(default_factory=list)
    sweep: bool = False
    created_at: float
    ended_at: float | None = None
    submission: Submission
    attempts: list[AttemptRecord] = Field(min_length=1)
    places: dict[str, str] = Field(default_factory=dict)
    """Where each key was written, so that the driver's messages can name the line."""
    versions: dict[str, str] = Field(default_factory=dict)
    git_commit: str | None = None
    git_dirty: bool | None = None
    data_fingerprint: str | None = None
    code_digest: str | None = None
    """Of the user's own modules, if the job names any."""
    plan: dict[str, Any] = Field(default_factory=dict)
    warnings: list[str] = Field(default_factory=list)
    result: dict[str, Any] | None = None
    result_warnings: list[str] = Field(default_factory=list)
    """Those of the kind's report."""

    @property
    def active(self) -> bool:
        return self.status in ("queued", "running")

    @property
    def inside_its_parent(self) -> bool:
        """A child that was not resumed on its own has no Ray job but its parent's."""
        return self.parent is not None and self.id not in self.submission.job_id

    @property
    def held_by_a_queue(self) -> bool:
        return self.submission.retries is not None and not self.inside_its_parent

    @property
    def has_a_restart_left(self) -> bool:
        return self.held_by_a_queue and self.retries_used < (self.submission.retries or 0)

    def seconds_run_since(self, number: int) -> float:
        """By the attempts that have ended, from the one of this number on."""
        ended = [(each.started_at, each.ended_at) for each in self.attempts if each.number >= number]
        return sum(max(0.0, end - start) for start, end in ended if start and end)

    def but(self, **changes: Any) -> "Record":
        return self.model_copy(update=changes)

    def with_attempt(self, **changes: Any) -> "Record":
        """The record with its latest attempt changed."""
        return self.but(attempts=[*self.attempts[:-1], self.attempts[-1].model_copy(update=changes)])

    def reopened(self, number: int, submission: Submission, reason: str, now: float) -> "Record":
        """The record of a run that has ended, with a new attempt in the queue."""
        closed = self.with_attempt(outcome=self.attempts[-1].outcome or self.reason)
        attempts = [*closed.attempts, AttemptRecord(number=number, queued_at=now, cause="resumed")]
        cleared = {"problems": [], "diverged": False, "own_fault": False, "driver_died": False, "ended_at": None}
        return self.but(
            status="queued", reason=reason, submission=submission, attempts=attempts, retries_used=0, **cleared
        )

    def ended(self, status: Status, reason: str | None, now: float, **changes: Any) -> "Record":
        record = self.with_attempt(ended_at=now, outcome=reason or status)
        return record.but(status=status, reason=reason, ended_at=now, **changes)

"""Where a run's work happens. The life cycle knows only this, and so is the same on a cluster and in one process."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Protocol

from raykiln.errors import WorkerLost
from raykiln.plugins.interface import Kind
from raykiln.runs.attempt import Attempt
from raykiln.runs.folder import RunFolder, StopRequest
from raykiln.spec.job import Job
from raykiln.spec.placement import Placement

if TYPE_CHECKING:
    from raykiln.driver.sweeps.sweep import Sweep

StopRequests = Callable[[], StopRequest | None]


def poll_seconds(folder: RunFolder) -> float:
    """A bucket charges for each request."""
    return 1.0 if folder.store.remote else 0.1


class Workers(Protocol):
    """One job's workers, over all of its attempts."""

    job: Job
    """The job as they run it."""
    planned: Placement
    """What the preflight plans for."""
    warnings: list[str]
    restart_cause: str | None
    """Why the last attempt was asked to checkpoint and make way for another, if it was."""

    def wait(self) -> Placement:
        """Block until there is room for the next attempt."""

    def give_way(self) -> None:
        """Give up the job's place in the queue until the next `wait`, as it waits for another run first."""

    def watching(self, attempt: Attempt[Job]) -> AbstractContextManager[None]: ...

    def explain(self, loss: WorkerLost) -> WorkerLost:
        """The loss of the last attempt, with its cause if that is better known here."""


class Backend(Protocol):
    local: bool

    def begin(self, kind: Kind, job: Job) -> None:
        """Called once the job is read. It refuses a kind whose packages are missing."""

    def workers(self, job: Job) -> Workers: ...

    def drive_child(self, folder: RunFolder, number: int, stop_requests: StopRequests) -> None:
        """Drive that attempt of a child run to its end, and pass on any stop."""

    def run_trials(self, sweep: "Sweep") -> None: ...

    def is_own_fault(self, error: BaseException) -> bool:
        """False if the error may come from the machines under the job."""

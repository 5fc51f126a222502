"""What a kind is given when it runs."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from raykiln.runs.checkpoints import Checkpoint
from raykiln.runs.drill import arm_drill
from raykiln.runs.folder import RunFolder
from raykiln.runs.journal import Journal
from raykiln.runs.staged import Staged
from raykiln.runs.witness import Witness
from raykiln.spec.job import Job
from raykiln.spec.placement import Placement

JobT = TypeVar("JobT", bound=Job, covariant=True)


@dataclass(frozen=True)
class Attempt(Generic[JobT]):
    """One try at a job. It can be sent to workers."""

    job: JobT
    folder: RunFolder
    number: int
    placement: Placement
    checkpoint: Checkpoint | None = None
    """Where to go on from, as the driver chose it."""
    data: Any = None
    """What the kind's preflight prepared."""
    children: Mapping[str, RunFolder] = field(default_factory=dict)
    """The finished runs that the kind's `children` asked for."""
    witnesses: tuple[Witness | Staged, ...] = ()

    def require_shared_storage(self) -> None:
        """Call it first on a worker. It refuses a node without the driver's storage, and fetches staged files."""
        for witness in self.witnesses:
            witness.require()

    def journal(self) -> Journal:
        """A context manager that logs metrics. Open it in one process at a time."""
        self.require_shared_storage()
        arm_drill(self.folder, self.number, journal := self.folder.journal(self.number))
        return journal

    def newest_checkpoint(self) -> Checkpoint | None:
        """The last one that this attempt saved, or else the one that it started from."""
        own = (each for each in self.folder.checkpoints.committed() if each.attempt == self.number)
        return next(own, self.checkpoint)

    def stop_requested(self) -> bool:
        """Once this is true, save a checkpoint and raise `Stopped`."""
        request = self.folder.stop_request()
        return not request.now if request else self.folder.restart_requested(self.number)

"""One run's folder: the place of each thing in it, and the run's true status."""

import contextlib
import zipfile
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from raykiln.errors import DamagedFile, InputError
from raykiln.runs.checkpoints import Checkpoints
from raykiln.runs.clock import Clock
from raykiln.runs.job_file import job_text
from raykiln.runs.journal import Journal, Progress, missing_and_stray, read_progress
from raykiln.runs.lease import Lease, Leases, numbered_files
from raykiln.runs.record import FORMAT, Record
from raykiln.spec.document import Document, parse_document
from raykiln.spec.job import Job
from raykiln.storage.outages import polling
from raykiln.storage.store import Store, open_store

RECORD_FILE = "run.json"
JOB_FILE = "job.yaml"
CODE_FILE = "code.zip"
STOP_FILE = "control/stop.json"
MIRROR_FILE = "mlflow.json"
NEW_RUNS = ".index/new"
"""In a bucket, beside the runs: an empty note for each. It tells an index that a removed run's id is in use again."""
UNPACKING_FILE = ".unpacking"
"""In a bucket, it marks a folder that `unpack` is filling, or was when it was killed."""
INTERRUPTED_BY_USER = "the user interrupted it"
DRIVER_DIED = "the driver died, or its cluster did"
SCHEDULER_JOB_VARIABLE = "RAYKILN_SCHEDULER_JOB"
"""On the nodes of a RayJob or a Slurm job. It is the same in each of that job's tries."""
_RESOLVED_FILE = "resolved.json"
_MIRRORED_FILE = "mirrored.json"
_SETTLED_FILE = "settled.json"


class NewerFormat(InputError):
    """A later Raykiln wrote the run."""


@dataclass(frozen=True)
class StopRequest:
    reason: str
    now: bool = False
    """End at once, with no checkpoint."""
    interruption: bool = False
    """The machines are being taken away, and nobody chose to end the run."""
    cleanup: bool = False
    """The run is failing, and this only ends its children."""
    behind: bool = False
    """It is a trial that its sweep has given up."""

    @property
    def chosen(self) -> bool:
        return not (self.interruption or self.cleanup)


@dataclass(frozen=True)
class MirrorState:
    """What the mirror knows of the run's place in MLflow."""

    run_id: str | None = None
    experiment_id: str | None = None
    error: str | None = None
    """Why MLflow lags behind the run folder, while it does."""
    dir: str | None = None
    """The folder that this was written in. A copy of that folder has no share in its MLflow run."""


@dataclass(frozen=True)
class RunFolder:
    store: Store

    @property
    def control(self) -> Store:
        return self.store / "control"

    @property
    def clocks(self) -> Store:
        return self.control / "clocks"

    @property
    def leases(self) -> Leases:
        return Leases(self.store / "control/leases")

    @property
    def checkpoints(self) -> Checkpoints:
        return Checkpoints(self.store / "checkpoints", self.control)

    @property
    def metrics(self) -> Store:
        return self.store / "metrics"

    @property
    def system(self) -> Store:
        """A journal of the nodes' load. Its steps count time."""
        return self.store / "system"

    @property
    def logs(self) -> Store:
        return self.store / "logs"

    @property
    def artifacts(self) -> Store:
        return self.store / "artifacts"

    @property
    def outputs(self) -> Store:
        """The artifacts that the user's own program wrote."""
        return self.artifacts / "outputs"

    def beside(self, run_id: str) -> "RunFolder":
        """Another run of the same storage."""
        return RunFolder(self.store.parent / run_id)

    def add_child(self, run_id: str) -> None:
        self.store.write(f"control/children/{run_id}", b"")

    def children(self) -> list["RunFolder"]:
        """The runs that this one started, and the runs that those did."""
        return [each for child in self.own_children() for each in (child, *child.children())]

    def own_children(self) -> list["RunFolder"]:
        """Without those whose record is damaged, and those of the run that this folder is a copy of."""
        found = []
        for child in map(self.beside, (self.control / "children").names()):
            with contextlib.suppress(InputError):
                found += [child] if child.record().parent == self.record().id else []
        return found

    def journal(self, attempt: int) -> Journal:
        progress = self.control / "progress"
        earlier = [each.step for each in read_progress(progress) if each.attempt < attempt]
        clock = Clock(self.clocks, attempt, furthest_step=max(earlier, default=-1))
        return Journal(self.metrics, progress, self.artifacts, attempt, clock)

    def journal_faults(self) -> list[str]:
        return missing_and_stray(self.metrics, self.control / "progress")

    def append_log(self, attempt: int, data: bytes) -> None:
        self.logs.append(f"attempt-{attempt:03}.log", data)

    def progress(self) -> Progress | None:
        store = self.control / "progress"
        found = (store.read_note(name, lambda values: Progress(**values)) for name in reversed(numbered_files(store)))
        return next(filter(None, found), None)

    def write_job(self, job: Job) -> None:
        self.control.write_json(_RESOLVED_FILE, job.values())
        self.store.write(JOB_FILE, job_text(job).encode())

    def job_document(self) -> Document:
        """`job.yaml`, with the values that the run began with for the keys that it leaves open."""
        try:
            raw = self.store.read(JOB_FILE)
        except FileNotFoundError:
            raise InputError(f"{self.store / JOB_FILE} is gone. Restore it from a copy.") from None
        document = parse_document(raw, str(self.store / JOB_FILE), Path.cwd() if self.store.remote else self.store.root)
        document.imply(self.resolved_job() or {})
        return document

    def resolved_job(self) -> dict[str, Any] | None:
        """Every setting as it was last submitted, whatever has happened to `job.yaml` since."""
        return self.control.read_note(_RESOLVED_FILE, dict)

    def write_record(self, record: Record) -> None:
        if self.store.remote and record.status == "queued" and len(record.attempts) == 1:
            (self.store.parent / NEW_RUNS).write(new_run_note(record.created_at, self.store.name), b"")
        self.store.write_json(RECORD_FILE, record.model_dump(mode="json"))

    def record(self) -> Record:
        """`run.json` as it was written. A dead driver leaves it saying `running`: see `state`."""
        values = self.store.read_json(RECORD_FILE)
        try:
            if values["format"] > FORMAT:
                raise NewerFormat(
                    f"{self.store} has format version {values['format']}, and this Raykiln reads up to "
                    f"{FORMAT}. Upgrade Raykiln to open it."
                )
            record = Record.model_validate(values)
        except (ValueError, KeyError, TypeError):
            raise DamagedFile(f"{self.store / RECORD_FILE} is damaged or gone. Restore it from a copy.") from None
        # A copy that lies beside its original cannot share its id, so it goes by its folder's name.
        beside_original = record.id != self.store.name and self.beside(record.id).store.exists(RECORD_FILE)
        is_copy = beside_original and not self.store.same_place(self.beside(record.id).store)
        return record.but(id=self.store.name) if is_copy else record

    def state(self) -> Record:
        """The record, with a status that takes the driver's life into account."""
        # The lease is read first: a driver writes its last record before it lets go.
        lease = self.leases.newest()
        alive = lease is not None and lease.alive()
        record = self.record()
        if lease is not None and lease.attempt < record.attempts[-1].number:
            return record
        if record.active and not alive:
            # A job may wait in a queue for any time. A copy of its folder, whose lease has no place, is in none.
            waits = record.held_by_a_queue and lease and lease.place and lease.awaits_driver(record.attempts[-1].number)
            return record if waits else self._without_driver(record, lease)
        if not record.active and alive and lease and lease.started:
            return record.but(status="running", reason="finishing")
        return record

    def _without_driver(self, record: Record, lease: Lease | None) -> Record:
        dead = record.with_attempt(ended_at=lease.renewed_at if lease else None).but(driver_died=True)
        if not (lease and lease.place and record.has_a_restart_left):
            return dead.but(status="failed", reason="its process died" if record.submission.local else DRIVER_DIED)
        if (request := self.stop_request()) and request.chosen:
            return dead.but(status="stopped", reason=request.reason)
        return dead.but(status="queued", reason=f"restarting: {DRIVER_DIED}")

    def request_stop(self, request: StopRequest) -> None:
        earlier = self.stop_request()
        if earlier is None or (request.now, request.chosen) > (earlier.now, earlier.chosen):
            self.store.write_json(STOP_FILE, asdict(request))

    def stop_request(self) -> StopRequest | None:
        """This is polled, so a short outage of the storage counts as no request, and does not end the run."""
        with polling():
            return self._read_stop_request()
        return None

    def _read_stop_request(self) -> StopRequest | None:
        try:
            return self.store.read_as(STOP_FILE, lambda values: StopRequest(**values))
        except DamagedFile:
            return StopRequest("it was asked to stop")

    def interrupted(self) -> bool:
        return was_interrupted(self.state(), self._read_stop_request())

    def note_scheduler_job(self, name: str, first_attempt: int) -> None:
        self.control.write_json(f"scheduler-jobs/{name}.json", first_attempt)

    def had_a_scheduler(self) -> bool:
        return self.control.exists("scheduler-jobs")

    def first_attempt_of(self, scheduler_job: str) -> int | None:
        """None if that job has not had the run yet."""
        return self.control.read_as(f"scheduler-jobs/{scheduler_job}.json", int)

    def claim_after(self, lease: Lease | None, record: Record | None) -> int | None:
        """Take the attempt that follows these, with no stop pending, and give its number. None if another was first."""
        number = max(lease.attempt if lease else 0, record.attempts[-1].number if record else 0) + 1
        if not self.leases.claim(number):
            return None
        if record and not self.store.exists(RECORD_FILE):
            self.leases.store.remove(f"{number:06}.json")
            raise InputError(f"Run {record.id} has just been removed. To train it anew, run its job file.")
        self.store.remove(STOP_FILE)
        return number

    def request_restart(self, attempt: int) -> None:
        """Ask one attempt to checkpoint and end, while the run goes on."""
        self.control.write(f"restart/{attempt:06}", b"")

    def restart_requested(self, attempt: int) -> bool:
        with polling(), contextlib.suppress(FileNotFoundError):
            self.control.read(f"restart/{attempt:06}")
            return True
        return False

    def settled(self) -> dict[str, Any]:
        """By key, the values that the run chose for settings that were `auto`, and keeps in every attempt."""
        return self.control.read_as(_SETTLED_FILE, dict) or {}

    def settle(self, key: str, value: Any) -> None:
        """Call it in one process only."""
        if (earlier := self.settled()).get(key) != value:
            self.control.write_json(_SETTLED_FILE, earlier | {key: value})

    def note_mirrored(self, at: float) -> None:
        with contextlib.suppress(OSError):
            self.control.write_json(_MIRRORED_FILE, at, durable=False)

    def mirrored_at(self) -> float:
        """MLflow has all that was in the journal at this time."""
        return self.control.read_note(_MIRRORED_FILE, float) or 0.0

    def mirror_state(self) -> MirrorState:
        """Empty if the file is damaged or another folder's. The mirror then looks for the run in MLflow."""
        state = self.store.read_note(MIRROR_FILE, lambda values: MirrorState(**values)) or MirrorState()
        return MirrorState() if state.dir and self.store.is_copy_of(open_store(state.dir)) else state

    def write_mirror_state(self, state: MirrorState) -> None:
        self.store.write_json(MIRROR_FILE, asdict(state) | {"dir": str(self.store)})


def new_run_note(created_at: float, folder: str) -> str:
    """Such names sort by time."""
    return f"{max(0, created_at):017.6f}-{folder}"


def was_interrupted(state: Record, request: StopRequest | None) -> bool:
    """Whether the run has ended for a fault of the infrastructure, and nobody has asked it to stop."""
    if state.status == "stopped":
        return request is not None and request.interruption
    not_its_fault = state.status == "failed" and not (state.own_fault or state.diverged or state.problems)
    return not_its_fault and not (request and request.chosen)


def damaged_files(folder: RunFolder) -> list[str]:
    """As far as that shows without reading the journal and the checkpoints. One that cannot be read counts too."""
    try:
        names = [*folder.store.names(), *(f"control/{name}" for name in folder.control.files())]
    except OSError:
        return ["control"]
    return [name for name in names if not _is_whole(folder, name)]


def _is_whole(folder: RunFolder, name: str) -> bool:
    shapes = {MIRROR_FILE: MirrorState, STOP_FILE: StopRequest, "control/leases/": Lease, "control/progress/": Progress}
    shape = next((shape for start, shape in shapes.items() if name.startswith(start)), None)
    with contextlib.suppress(InputError, OSError):
        if name == f"control/{CODE_FILE}" and not folder.store.remote:
            return zipfile.is_zipfile(folder.store.path(name))
        if name.endswith(".json"):
            folder.store.read_as(name, lambda values: shape and shape(**values))
        return True
    return False

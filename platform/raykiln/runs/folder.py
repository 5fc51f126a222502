"""One run's folder: the place of each thing in it, and the run's true status."""

import contextlib
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import yaml

from raykiln.errors import InputError, StorageError
from raykiln.runs.checkpoints import Checkpoints
from raykiln.runs.clock import Clock
from raykiln.runs.journal import Journal, Progress
from raykiln.runs.lease import Leases
from raykiln.runs.record import FORMAT, Record
from raykiln.runs.store import Store
from raykiln.spec.document import Document, parse_document
from raykiln.spec.job import Job

RECORD_FILE = "run.json"
JOB_FILE = "job.yaml"
DRIVER_DIED = "the driver died, or its cluster did"
PREEMPTED = "a node got a preemption notice"
_STOP_FILE = "control/stop.json"
_MIRRORED_FILE = "mirrored.json"
_MIRROR_FILE = "mlflow.json"
_SETTLED_FILE = "settled.json"


@dataclass(frozen=True)
class StopRequest:
    reason: str
    now: bool = False
    """End at once, with no checkpoint."""


@dataclass(frozen=True)
class MirrorState:
    """What the mirror knows of the run's place in MLflow."""

    run_id: str | None = None
    experiment_id: str | None = None
    error: str | None = None
    """Why MLflow lags behind the run folder, while it does."""


class _JobDumper(yaml.SafeDumper):
    """Quotes all text, as PyYAML would leave bare a name such as 1e3, which a job file reads as a number."""

    def represent_data(self, data: Any) -> yaml.Node:
        if isinstance(data, dict):
            pairs = [(self.represent_str(key), self.represent_data(value)) for key, value in data.items()]
            return yaml.MappingNode("tag:yaml.org,2002:map", pairs, flow_style=False)
        if isinstance(data, str):
            return self.represent_scalar("tag:yaml.org,2002:str", str(data), style='"')
        return super().represent_data(data)


def job_text(job: Job) -> str:
    """The resolved job, as a job file."""
    return yaml.dump(job.stored_values(), Dumper=_JobDumper, allow_unicode=True, width=1 << 20)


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

    def beside(self, run_id: str) -> "RunFolder":
        """Another run of the same storage."""
        return RunFolder(self.store.parent / run_id)

    def add_child(self, run_id: str) -> None:
        self.store.write(f"control/children/{run_id}", b"")

    def children(self) -> list["RunFolder"]:
        """The runs that this one started, and the runs that those did."""
        own = [self.beside(name) for name in (self.store / "control/children").names()]
        return [each for child in own if child.store.exists(RECORD_FILE) for each in (child, *child.children())]

    def journal(self, attempt: int) -> Journal:
        progress = self.control / "progress"
        earlier = [progress.read_json(name) for name in progress.names() if name < f"{attempt:06}"]
        clock = Clock(self.clocks, attempt, furthest_step=max((each["step"] for each in earlier), default=-1))
        return Journal(self.metrics, progress, self.artifacts, attempt, clock)

    def append_log(self, attempt: int, data: bytes) -> None:
        self.logs.append(f"attempt-{attempt:03}.log", data)

    def progress(self) -> Progress | None:
        store = self.control / "progress"
        names = store.names()
        return Progress(**store.read_json(names[-1])) if names else None

    def write_job(self, job: Job) -> None:
        self.store.write(JOB_FILE, job_text(job).encode())

    def job_document(self) -> Document:
        try:
            raw = self.store.read(JOB_FILE)
        except FileNotFoundError:
            raise InputError(f"{self.store / JOB_FILE} is gone. Restore it from a copy.") from None
        return parse_document(raw, str(self.store / JOB_FILE), Path.cwd() if self.store.remote else self.store.root)

    def write_record(self, record: Record) -> None:
        self.store.write_json(RECORD_FILE, record.model_dump(mode="json"))

    def record(self) -> Record:
        """`run.json` as it was written. A dead driver leaves it saying `running`: see `state`."""
        try:
            values = self.store.read_json(RECORD_FILE)
            if values["format"] > FORMAT:
                raise InputError(
                    f"{self.store} has format version {values['format']}, and this Raykiln reads up to "
                    f"{FORMAT}. Upgrade Raykiln to open it."
                )
            return Record.model_validate(values)
        except (ValueError, KeyError, TypeError):
            raise InputError(f"{self.store / RECORD_FILE} is damaged or gone. Restore it from a copy.") from None

    def state(self) -> Record:
        """The record, with a status that takes the driver's life into account."""
        # The lease is read first: a driver writes its last record before it lets go.
        lease = self.leases.newest()
        alive = lease is not None and lease.alive()
        record = self.record()
        if lease is not None and lease.attempt < record.attempts[-1].number:
            return record
        if record.active and not alive:
            last_seen = record.with_attempt(ended_at=lease.renewed_at if lease else None)
            return last_seen.but(status="failed", reason=DRIVER_DIED)
        if not record.active and alive and lease and lease.started:
            return record.but(status="running", reason="finishing")
        return record

    def request_stop(self, request: StopRequest) -> None:
        earlier = self.stop_request()
        if earlier is None or (request.now and not earlier.now):
            self.store.write_json(_STOP_FILE, asdict(request))

    def stop_request(self) -> StopRequest | None:
        """This is polled, so a short outage of the storage counts as no request, and does not end the run."""
        with contextlib.suppress(StorageError):
            if values := self.store.read_json(_STOP_FILE):
                return StopRequest(**values)
        return None

    def clear_stop_request(self) -> None:
        self.store.remove(_STOP_FILE)

    def request_restart(self, attempt: int) -> None:
        """Ask one attempt to checkpoint and end, while the run goes on."""
        self.control.write(f"restart/{attempt:06}", b"")

    def restart_requested(self, attempt: int) -> bool:
        with contextlib.suppress(StorageError):
            return f"{attempt:06}" in (self.control / "restart").names()
        return False

    def settled(self) -> dict[str, Any]:
        """By key, the values that the run chose for settings that were `auto`, and keeps in every attempt."""
        return self.control.read_json(_SETTLED_FILE) or {}

    def settle(self, key: str, value: Any) -> None:
        """Call it in one process only."""
        if (earlier := self.settled()).get(key) != value:
            self.control.write_json(_SETTLED_FILE, earlier | {key: value})

    def note_mirrored(self, at: float) -> None:
        with contextlib.suppress(OSError):
            self.control.write_json(_MIRRORED_FILE, at, durable=False)

    def mirrored_at(self) -> float:
        """MLflow has all that was in the journal at this time."""
        return self.control.read_json(_MIRRORED_FILE) or 0.0

    def mirror_state(self) -> MirrorState:
        return MirrorState(**(self.store.read_json(_MIRROR_FILE) or {}))

    def write_mirror_state(self, state: MirrorState) -> None:
        self.store.write_json(_MIRROR_FILE, asdict(state))

"""Decide what becomes of each job of a pipeline: its run is kept, followed or resumed, or a new one starts."""

import tempfile
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from raykiln.checks.job import LoadedJob, located, submitted_job
from raykiln.checks.pipeline import LoadedPipeline
from raykiln.checks.resuming import changed_keys
from raykiln.client.fingerprints import Fingerprint
from raykiln.client.startup_status import current_state
from raykiln.client.submission import Notify
from raykiln.runs.folder import RECORD_FILE, RunFolder
from raykiln.runs.lookup import open_storage
from raykiln.runs.record import NOWHERE, AttemptRecord, Record
from raykiln.storage.store import Store

Action = Literal["start", "keep", "follow", "resume", "skip"]


@dataclass(frozen=True)
class Decision:
    loaded: LoadedJob
    fingerprint: Fingerprint
    folder: RunFolder
    action: Action
    why: str


def decide(pipeline: LoadedPipeline, job: str, runs: Mapping[str, str], notify: Notify, local: bool) -> Decision:
    """`runs` has the folders of the jobs that it names."""
    storage, loaded = open_storage(pipeline.storage), pipeline.load(job, runs)
    with located(loaded.places):
        fingerprint = Fingerprint.of(job, loaded, runs, notify)
    fingerprint = fingerprint.with_one_worker() if local else fingerprint
    own = fingerprint.in_own_folder(loaded)
    if (storage / own.run_id).exists(RECORD_FILE) or _resumes_only_elsewhere(storage / fingerprint.run_id, loaded):
        fingerprint = own
    if not (folder := RunFolder(storage / fingerprint.run_id)).store.exists(RECORD_FILE):
        return Decision(loaded, fingerprint, folder, "start", fingerprint.why_new(storage, pipeline.name))
    if (record := current_state(folder)).status == "succeeded":
        return Decision(loaded, fingerprint, folder, "keep", "nothing that decides its result has changed")
    if record.active:
        return Decision(loaded, fingerprint, folder, "follow", f"it is still {record.status}")
    why = f"it {record.status}: {(record.reason or '').strip().partition(chr(10))[0][:200]}"
    return Decision(loaded, fingerprint, folder, "resume", why)


def _resumes_only_elsewhere(run: Store, loaded: LoadedJob) -> bool:
    """For a run that another copy of the project left unfinished: a resume holds it to the paths of that copy."""
    if not run.exists(RECORD_FILE) or (folder := RunFolder(run)).state().status not in ("failed", "stopped"):
        return False
    return bool(changed_keys(submitted_job(folder), loaded.job, ("name", "experiment", *loaded.job.RESUMABLE)))


def foresee(pipeline: LoadedPipeline, notify: Notify, local: bool) -> Iterator[tuple[str, Decision, Mapping[str, str]]]:
    """Each job's decision before anything starts, with where the runs before it are.

    A kind's check opens a model unless its run is unfinished. So a queued run in a scratch folder stands in for each
    one that is yet to start or to be resumed, until the iteration ends.
    """
    runs: dict[str, str] = {}
    unfinished: dict[str, str] = {}
    with tempfile.TemporaryDirectory(prefix="raykiln-pipeline-") as scratch:
        for job in pipeline.needs:
            with pipeline.blaming(job):
                decision = decide(pipeline, job, runs, notify, local)
            yield job, decision, runs | unfinished
            if decision.action in ("start", "resume"):
                unfinished[job] = _stand_in(RunFolder(Store(Path(scratch, job))), decision.loaded)
            runs[job] = unfinished[job] if decision.action == "start" else str(decision.folder.store)


def _stand_in(folder: RunFolder, loaded: LoadedJob) -> str:
    job, now = loaded.job, time.time()
    folder.leases.claim(1)
    record = Record(
        id=folder.store.name,
        name=job.name,
        kind=job.kind,
        entry=loaded.entry,
        created_at=now,
        submission=NOWHERE,
        attempts=[AttemptRecord(number=1, queued_at=now)],
    )
    folder.write_record(record)
    return str(folder.store)

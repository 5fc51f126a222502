"""Run folders made without a cluster."""

import secrets

from raykiln.checks.job import load_job
from raykiln.runs.folder import RunFolder
from raykiln.runs.record import AttemptRecord, Record, Submission
from raykiln.storage.store import Store


def make_run(storage, job=None, run_id=None, **changes):
    job = job or load_job({"kind": "llm.pretrain", "data": {"files": "stdlib:os.py"}}).job
    run_id = run_id or secrets.token_hex(5)
    folder = RunFolder((storage if isinstance(storage, Store) else Store(storage)) / run_id)
    submission = Submission(
        address="http://127.0.0.1:1",
        job_id="none",
        embedded_ray=True,
        tracking_uri="http://127.0.0.1:1",
        embedded_mlflow=True,
        cache=str(storage),
    )
    record = Record(
        id=run_id,
        name=job.name,
        kind=job.kind,
        entry="raykiln.kinds.llm.kind:PRETRAIN",
        created_at=1000.0,
        submission=submission,
        attempts=[AttemptRecord(number=1, queued_at=1000.0)],
    )
    folder.write_job(job)
    folder.write_record(record.but(**changes))
    return folder

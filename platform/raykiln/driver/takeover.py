"""A new driver takes its run: one that has waited for its first driver, or one whose driver died."""

import time

from raykiln.driver.backend import poll_seconds
from raykiln.queue.spool import entry_name
from raykiln.runs.folder import DRIVER_DIED, STOP_FILE, RunFolder
from raykiln.runs.lease import RENEWED_SECONDS, UNSTARTED_SECONDS, Lease
from raykiln.runs.record import Record


def take_run(folder: RunFolder, attempt: int, job_id: str) -> bool:
    """Whether this process is now the run's driver. `attempt` is the one that was submitted."""
    while True:
        lease, record = folder.leases.newest(), folder.record()
        if lease is None or not is_submitted_as(record, job_id):
            return False
        if lease.awaits_driver(attempt) and folder.leases.renew(attempt):
            if record.submission.job_id != job_id:
                folder.write_record(_in_job(record, job_id))
            return True
        if not _is_anothers(lease):
            return _take_over(folder, lease, job_id)
        time.sleep(5 * poll_seconds(folder))


def is_submitted_as(record: Record, job_id: str) -> bool:
    """False once the run was resumed by hand."""
    return entry_name(record.submission.job_id) == entry_name(job_id)


def _is_anothers(lease: Lease) -> bool:
    """A dead driver's on another machine counts until it lapses. A bare claim is a resume's only while it is new."""
    is_new = time.time() < lease.expires_at - UNSTARTED_SECONDS + RENEWED_SECONDS
    return lease.alive() and (lease.started or is_new)


def _take_over(folder: RunFolder, lease: Lease, job_id: str) -> bool:
    record, request = folder.record(), folder.stop_request()
    # A head that is shut down, and not killed, leaves its drivers the time to stop their runs.
    cut_short = not (request and request.chosen) if record.active else folder.interrupted()
    number = max(lease.attempt, record.attempts[-1].number) + 1
    if not (cut_short and record.has_a_restart_left and folder.leases.claim(number)):
        return False
    folder.leases.renew(number)
    if request and not request.chosen:
        folder.store.remove(STOP_FILE)
    if record.active:
        record = record.with_attempt(ended_at=lease.renewed_at).but(reason=DRIVER_DIED)
    restarted = record.reopened(number, record.submission, f"restarting: {record.reason}", time.time())
    folder.write_record(_in_job(restarted, job_id).with_attempt(cause=None).but(retries_used=record.retries_used + 1))
    return True


def _in_job(record: Record, job_id: str) -> Record:
    return record.but(submission=record.submission.model_copy(update={"job_id": job_id}))

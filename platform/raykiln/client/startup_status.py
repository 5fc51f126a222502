"""What only the cluster knows of a run: what it waits for, that no driver will come, or its driver's last words."""

import contextlib
import time

from raykiln.client.queueing import board_of, is_own_embedded
from raykiln.client.target import jobs_of
from raykiln.cluster.jobs_client import Unreachable
from raykiln.driver.closing import end_unstarted, fail_unstarted
from raykiln.driver.record_writer import UNRECORDED
from raykiln.errors import RaykilnError
from raykiln.queue.spool import entry_name
from raykiln.runs.folder import DRIVER_DIED, RunFolder
from raykiln.runs.lease import Lease, machine_id
from raykiln.runs.record import Record
from raykiln.services.embedded import Embedded

_HANDOVER_SECONDS = 900
"""How long a slow cluster may take to accept a job whose record is written."""


def current_state(folder: RunFolder) -> Record:
    """The run's state. While it has no driver, only its cluster knows whether it ever will."""
    # The lease is read first: once its driver has let go, it looks like one that has not started.
    lease, state = folder.leases.newest(), folder.state()
    if state.submission.local or lease is None:
        return state
    if state.driver_died and folder.store.remote and lease.machine != machine_id():
        # Its lease also lapses while only the cluster is cut off from the bucket.
        with contextlib.suppress(RaykilnError):
            job = jobs_of(state.submission).job(state.submission.job_id)
            if job and job.active and (record := folder.record()).active and not record.parent:
                return record.but(reason="its driver does not reach the storage, and keeps trying")
    if not (state.active and (state.driver_died or lease.awaits_driver(state.attempts[-1].number))):
        return state
    if state.held_by_a_queue and (reason := _reason_in_queue(state)):
        return state.but(reason=reason)
    if not state.driver_died:
        return _unless_never_started(folder, state, lease)
    # The queue also lets go of a run whose next driver has just ended it.
    if folder.leases.newest() != lease or not folder.record().active:
        return folder.state()
    lost = state.ended("failed", with_last_words(state.but(reason=DRIVER_DIED)).reason, time.time())
    with contextlib.suppress(OSError):  # Or whoever reads only the folder would wait for it for ever.
        end_unstarted(folder, lost)
    return lost


def _reason_in_queue(state: Record) -> str | None:
    """None if the queue does not hold the run."""
    before = f"{DRIVER_DIED}, and " * state.driver_died
    try:
        board = board_of(state.submission)
    except Unreachable:
        advice = "`raykiln up` starts" if state.submission.embedded_ray else "is down"
        return f"{before}it goes on once its cluster is there, which {advice}"
    except RaykilnError:
        return state.reason
    if board is None and (state.driver_died or _is_handed_over(state)):
        return f"{before}it goes on once its cluster's queue is up, which `raykiln wait` sees to"
    if board is None or (name := entry_name(state.submission.job_id)) not in board.reasons:
        return None
    return f"{before}it is {reason}" if (reason := board.reasons[name]) and before else reason or state.reason


def _is_handed_over(state: Record) -> bool:
    return time.time() - state.attempts[-1].queued_at > _HANDOVER_SECONDS


def _unless_never_started(folder: RunFolder, state: Record, lease: Lease) -> Record:
    try:
        job = jobs_of(state.submission).job(state.submission.job_id)
        if job.active if job else not _is_handed_over(state):
            return state
        message = job.message if job else "the cluster has no such job"
    except Unreachable:
        # A busy head may be slow to answer. Only one that is known to be dead ends the run.
        if state.held_by_a_queue or not is_own_embedded(state.submission) or Embedded().running("ray"):
            return state
        message = Embedded().why_down("ray") or "the embedded cluster was taken down"
    except RaykilnError:
        return state
    return fail_unstarted(folder, state, message) if folder.leases.newest() == lease else folder.state()


def with_last_words(state: Record) -> Record:
    """A driver that its storage shut out looks dead. It has left the cause in the Ray job's log."""
    if state.driver_died and not state.submission.local:
        with contextlib.suppress(RaykilnError):
            _, found, words = jobs_of(state.submission).log(state.submission.job_id).rpartition(UNRECORDED)
            if found:
                reason = f"the storage did not take its last record, that it {words.splitlines()[0]}"
                return state.but(reason=reason, driver_died=False)
    return state

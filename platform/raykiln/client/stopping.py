"""Ask a run to stop, whether it has a driver, waits for one, or would be taken up again."""

import contextlib
import time

from raykiln.client.queueing import withdraw
from raykiln.client.target import jobs_of
from raykiln.driver.closing import end_unstarted
from raykiln.errors import RaykilnError
from raykiln.runs.folder import RunFolder, StopRequest
from raykiln.runs.record import Record


def ask_to_stop(folder: RunFolder, state: Record, request: StopRequest) -> None:
    """For an active run. One that has no driver yet ends here."""
    folder.request_stop(request)
    lease = folder.leases.newest()
    if unstarted := lease and lease.awaits_driver(state.attempts[-1].number):
        end_unstarted(folder, state.ended("stopped", request.reason, time.time()))
    if state.held_by_a_queue and (unstarted or state.driver_died):
        withdraw(state.submission)
    if unstarted and not (state.submission.local or state.inside_its_parent):
        with contextlib.suppress(RaykilnError):
            jobs_of(state.submission).stop(state.submission.job_id)


def keep_ended(folder: RunFolder, state: Record, reason: str) -> None:
    """A scheduler's retry, or a queue that comes back, would take an interrupted run up again."""
    if (folder.had_a_scheduler() or state.has_a_restart_left) and folder.interrupted():
        with contextlib.suppress(OSError):  # The run may have failed as its storage takes no write.
            folder.request_stop(StopRequest(reason))

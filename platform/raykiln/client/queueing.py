"""A client's dealings with the queue on a cluster's head."""

import contextlib
import itertools
import logging
import threading
import time
from collections.abc import Callable

from raykiln.client.code import pack_code
from raykiln.client.target import jobs_of
from raykiln.cluster.jobs_client import JobEnvironment, JobsClient
from raykiln.cluster.worker_setup import python_command
from raykiln.driver.closing import why_not_started
from raykiln.errors import RaykilnError, ServiceError
from raykiln.offline import SWITCHES
from raykiln.queue.board import BOARD_FILE, ENTRY_PREFIX, QUEUE_JOB_PREFIX, WITHDRAWAL_PREFIX, Board
from raykiln.queue.spool import QUEUE_VARIABLE, Entry, entry_name
from raykiln.runs.record import Submission
from raykiln.services.embedded import Embedded

logger = logging.getLogger(__name__)

_PROMPT_SECONDS, _QUIET_SECONDS, _PATIENT_SECONDS = 0.5, 10.0, 600.0
_POLL_SECONDS, _FRESH_SECONDS, _REVIVE_SECONDS = 3.0, 1.0, 10.0
_boards: dict[str, tuple[float, Board | RaykilnError | None]] = {}
_reading = threading.Lock()
_revived_at: dict[str, float] = {}


def enqueue(jobs: JobsClient, entry: Entry, notify: Callable[[str], None]) -> None:
    """Returns once the entry is on the head's disk."""
    name, began, said = f"{ENTRY_PREFIX}{entry.name}.zip", time.monotonic(), False
    jobs.put(name, entry.model_dump_json().encode())
    queue_job = None
    while jobs.has(name):
        if (waited := time.monotonic() - began) > _PATIENT_SECONDS:
            advice = "The output of the head, or of its Ray job raykiln-queue-N, says why. Its disk may be full."
            raise ServiceError(f"The cluster's queue did not take the job in {_PATIENT_SECONDS:g} s. {advice}")
        if waited > _QUIET_SECONDS and not said:
            notify("Waiting for the cluster's queue to take the job.")
            said = True
        # The embedded head has a queue of its own, which may still be starting, unless an earlier release started it.
        if waited > (_QUIET_SECONDS if jobs.why_down else _PROMPT_SECONDS):
            if queue_job and (job := jobs.job(queue_job, seconds=None)) and job.failed:
                raise ServiceError(f"The cluster's queue did not start. {why_not_started(job.message)}")
            queue_job = start_queue(jobs)
        time.sleep(min(1.0, 0.02 + waited / 5))


def withdraw(submission: Submission) -> None:
    """If this does not get through, the entry's driver finds in its turn that the run has ended."""
    name = entry_name(submission.job_id)
    with contextlib.suppress(RaykilnError, OSError):
        jobs_of(submission).put(f"{WITHDRAWAL_PREFIX}{name}.zip", name.encode(), seconds=_POLL_SECONDS)


def start_queue(jobs: JobsClient) -> str | None:
    """On a head that Raykiln did not start, the queue is a Ray job. Returns its id."""
    if (board := _read_board(jobs)) and board.job_number is None:
        return None
    own = {QUEUE_VARIABLE: str(Embedded().queue.folder)} if Embedded().is_ray(jobs.address) else {}
    # Of several clients that start the same number, Ray takes one.
    for number in itertools.count(board.job_number or 1 if board else 1):
        if (job := jobs.job(job_id := f"{QUEUE_JOB_PREFIX}{number}", seconds=None)) is None:
            environment = JobEnvironment(jobs.upload(pack_code("raykiln", None)), [], SWITCHES | own, {})
            with contextlib.suppress(ServiceError):
                jobs.submit(job_id, python_command("raykiln.queue.dispatcher", "--job", str(number)), environment, {})
        if job is None or job.active:
            break
    return job_id


def board_of(submission: Submission) -> Board | None:
    """None if the cluster's queue has not run since its head started. A list of runs asks only once."""
    with _reading:
        read_at, found = _boards.get(submission.address, (None, None))
        if read_at is None or time.monotonic() - read_at > _FRESH_SECONDS:
            try:
                found = _read_board(jobs_of(submission), _POLL_SECONDS)
            except RaykilnError as error:
                found = error
            # A cluster that is slow to answer is asked less often, or each of many runs would wait for it.
            _boards[submission.address] = time.monotonic() + _POLL_SECONDS * isinstance(found, RaykilnError), found
    if isinstance(found, RaykilnError):
        raise found.with_traceback(None)
    return found


def is_own_embedded(submission: Submission) -> bool:
    return submission.embedded_ray and submission.address == Embedded().ray_address


def revive_queue(submission: Submission) -> None:
    """For whoever follows a waiting run: start an embedded head that fell, or the queue of a head that restarted."""
    if submission.embedded_ray:
        if is_own_embedded(submission):
            Embedded().restart_fallen(lambda words: logger.warning("%s", words.removeprefix("warning: ")))
    elif time.monotonic() - _revived_at.setdefault(submission.address, time.monotonic()) > _REVIVE_SECONDS:
        with contextlib.suppress(RaykilnError):
            board_of(submission)  # Fails quickly while the head is away.
            start_queue(jobs_of(submission))
        _revived_at[submission.address] = time.monotonic()


def _read_board(jobs: JobsClient, seconds: float | None = None) -> Board | None:
    with contextlib.suppress(ValueError):
        return Board.model_validate_json(jobs.head_log(BOARD_FILE, seconds) or "")
    return None

"""What only Ray knows of a run: that its driver never started, or why it could not write its last word."""

import contextlib
import os
import re
import time

from raykiln.client.target import jobs_of
from raykiln.cluster.environment import secret_values
from raykiln.cluster.jobs_client import Unreachable
from raykiln.cluster.packages import pip_failure_in
from raykiln.driver.record_writer import UNRECORDED
from raykiln.errors import Problem, RaykilnError
from raykiln.runs.folder import RunFolder
from raykiln.runs.lease import machine_id
from raykiln.runs.record import Record
from raykiln.services.embedded import Embedded
from raykiln.spec.secrets import mask

_HANDOVER_SECONDS = 90


def end_unstarted(folder: RunFolder, record: Record) -> None:
    """Close a run that has no driver to do so. A driver that starts after all finds its lease gone."""
    folder.write_record(record)
    folder.leases.release(record.attempts[-1].number)


def current_state(folder: RunFolder) -> Record:
    """The run's state. Until its driver has started, only Ray knows whether it ever will."""
    # The lease is read first: once its driver has let go, it looks like one that has not started.
    lease, state = folder.leases.newest(), folder.state()
    if state.submission.local:
        return state
    if lease and state.driver_died and folder.store.remote and lease.machine != machine_id():
        # Its lease also lapses while only the cluster is cut off from the bucket.
        with contextlib.suppress(RaykilnError):
            job = jobs_of(state.submission).job(state.submission.job_id)
            if job and job.active and (record := folder.record()).active and not record.parent:
                return record.but(reason="its driver does not reach the storage, and keeps trying")
    if not state.active or lease is None or lease.started or lease.attempt != state.attempts[-1].number:
        return state
    handed_over = time.time() - state.attempts[-1].queued_at > _HANDOVER_SECONDS
    try:
        job = jobs_of(state.submission).job(state.submission.job_id)
        if job.active if job else not handed_over:
            return state
        message = job.message if job else "the cluster has no such job"
    except Unreachable:
        # A busy head may be slow to answer. Only one that is known to be dead ends the run.
        own_head = state.submission.embedded_ray and state.submission.address == Embedded().ray_address
        if not own_head or Embedded().running("ray"):
            return state
        message = Embedded().why_down("ray") or "the embedded cluster was taken down"
    except RaykilnError:
        return state
    if folder.leases.newest() != lease:
        return folder.state()

    document = folder.job_document()
    message = mask(message, secret_values(document.values["env"]["secrets"], os.environ))
    folder.append_log(lease.attempt, f"{message}\n".encode())
    lines = [line.strip() for line in message.splitlines() if line.strip()]
    if failure := pip_failure_in(message):
        problem = Problem(failure, "env.pip", state.places.get("env.pip", ""))
        state = state.ended("failed", str(problem), time.time(), problems=[problem])
    elif missing := re.search(r"ModuleNotFoundError: No module named '(\w+)", message):
        problem = Problem(f"The cluster's head lacks {missing[1]}. Install Raykiln on every node, or in their image.")
        state = state.ended("failed", str(problem), time.time(), problems=[problem])
    else:
        state = state.ended("failed", f"the driver did not start: {lines[-1] if lines else ''}", time.time())
    end_unstarted(folder, state)
    return state


def with_last_words(state: Record) -> Record:
    """A driver that its storage shut out looks dead. It has left the cause in the Ray job's log."""
    if state.driver_died and not state.submission.local:
        with contextlib.suppress(RaykilnError):
            _, found, words = jobs_of(state.submission).log(state.submission.job_id).rpartition(UNRECORDED)
            if found:
                reason = f"the storage did not take its last record, that it {words.splitlines()[0]}"
                return state.but(reason=reason, driver_died=False)
    return state

"""The end of a run that has no driver to end it: record why, and tell MLflow and the webhook."""

import contextlib
import os
import re
import subprocess
import sys
import time

from raykiln.cluster.environment import secret_values
from raykiln.cluster.packages import pip_failure_in
from raykiln.cluster.worker_setup import forget_variables, job_record, own_job_id
from raykiln.driver.takeover import is_submitted_as
from raykiln.errors import Problem
from raykiln.queue.spool import job_before
from raykiln.runs.folder import DRIVER_DIED, RunFolder
from raykiln.runs.record import Record
from raykiln.spec.secrets import mask, secret_names
from raykiln.storage.store import open_store
from raykiln.tracking.follower import MLFLOW_SECONDS, start_follower
from raykiln.tracking.notices import send_notice


def end_unstarted(folder: RunFolder, record: Record) -> None:
    """Close a run that has no driver to do so. A driver that starts after all finds its lease gone."""
    folder.write_record(record)
    folder.leases.release(record.attempts[-1].number)


def why_not_started(message: str) -> str:
    """From what Ray says of a job that failed before Raykiln's code ran."""
    if missing := re.search(r"ModuleNotFoundError: No module named '(\w+)", message):
        return f"The cluster's head lacks {missing[1]}. Install Raykiln on every node, or in their image."
    return message.strip().rpartition("\n")[2].strip()


def fail_unstarted(folder: RunFolder, record: Record, message: str) -> Record:
    message = mask(message, secret_values(secret_names(folder.job_document().values), os.environ))
    folder.append_log(record.attempts[-1].number, f"{message}\n".encode())
    problems, cause = [], why_not_started(message)
    if failure := pip_failure_in(message):
        problems = [Problem(failure, "env.pip", record.places.get("env.pip", ""))]
    elif "ModuleNotFoundError" in message:
        problems = [Problem(cause)]
    reason = str(problems[0]) if problems else f"the driver did not start: {cause}"
    end_unstarted(folder, ended := record.ended("failed", reason, time.time(), problems=problems))
    return ended


def close_run(folder: RunFolder, job_id: str) -> None:
    """In a Ray job of the run, which has its variables. A run that has said its last word is left alone."""
    lease, record = folder.leases.newest(), folder.record()
    if not (lease and record.active and is_submitted_as(record, job_id)):
        return
    if lease.alive() and not lease.awaits_driver(record.attempts[-1].number):
        return
    if not (state := folder.state()).driver_died:
        state = fail_unstarted(folder, state, _last_message(job_id)) if state.active else state
    elif state.status == "stopped":
        end_unstarted(folder, state := state.ended("stopped", state.reason, time.time()))
    elif state.active:
        end_unstarted(folder, state := state.ended("failed", f"{DRIVER_DIED}, and no new driver came up", time.time()))
    send_notice(folder, state, state.status).wait()
    with contextlib.suppress(subprocess.TimeoutExpired):
        start_follower(folder).wait(MLFLOW_SECONDS)


def _last_message(job_id: str) -> str:
    """Ray's, of the job before this one."""
    return (job_record(job_before(job_id)) or {}).get("message") or "the cluster's head restarted before it said why"


if __name__ == "__main__":
    from raykiln.queue.shared import connect  # A client imports this module too, and no Ray.

    connect(os.environ["RAY_ADDRESS"])
    try:
        close_run(RunFolder(open_store(sys.argv[1])), own_job_id())
    finally:
        forget_variables()

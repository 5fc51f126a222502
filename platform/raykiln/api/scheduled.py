"""One try of an emitted job. The first starts or resumes the run. A later one resumes only an interrupted run."""

import os
import time
from collections.abc import Hashable

from raykiln.api.jobs import submit
from raykiln.api.runs import Run, Watcher
from raykiln.checks.job import JobSource
from raykiln.client.submission import Notify
from raykiln.driver.closing import end_unstarted
from raykiln.errors import InputError, RaykilnError, ServiceError
from raykiln.runs.folder import JOB_FILE, RECORD_FILE, SCHEDULER_JOB_VARIABLE, RunFolder, StopRequest
from raykiln.runs.lookup import open_storage
from raykiln.schedulers import slurm_job
from raykiln.schedulers.slurm_cluster import own_cluster
from raykiln.schedulers.slurm_job import Notice, Notices
from raykiln.storage.home import home


class _TooEarly(Exception):
    """A notice came before this try had the run."""


def try_on_kuberay(job: JobSource, run_id: str, address: str, notify: Notify, watch: Watcher) -> Run:
    if SCHEDULER_JOB_VARIABLE not in os.environ:
        raise InputError(f"{SCHEDULER_JOB_VARIABLE} is not set. Use a RayJob from `raykiln submit --emit kuberay`.")
    folder = RunFolder(open_storage() / run_id)
    run = _over_for_good(folder, notify, watch) or _take(job, folder, address, notify)
    return run.wait(watch=watch)


def try_on_slurm(job_text: bytes, run_id: str, gpus: int, notify: Notify, watch: Watcher) -> Run | None:
    """None if the job has gone back into the queue, or was ended before it had the run."""
    os.environ[SCHEDULER_JOB_VARIABLE] = f"slurm-{slurm_job.job_id()}"
    folder, run = RunFolder(open_storage() / run_id), None

    def give_up_on_notice(_: Run | None = None) -> None:
        if notices.first():
            raise _TooEarly

    def stop_on_notice(run: Run) -> None:
        watch(run)
        if notice := notices.first():
            folder.request_stop(StopRequest(notice.value, interruption=True))
            _end_if_unstarted(folder, notice.value)

    with Notices() as notices:
        before = _progress(folder)
        try:
            if over := _over_for_good(folder, notify, give_up_on_notice):
                return over
            with own_cluster(gpus, give_up_on_notice) as address:
                # The user may have stopped it while Ray started.
                if over := _over_for_good(folder, notify, give_up_on_notice):
                    return over
                (job := home() / JOB_FILE).write_bytes(job_text)
                run = _take(job, folder, address, notify).wait(watch=stop_on_notice)
        except _TooEarly:
            notify("Slurm is taking the nodes back, and the run has not begun on them.")
    if not (notice := notices.first()) or (run and not folder.interrupted()):
        return run
    return None if _requeue(notice, _progress(folder) != before, run_id, notify) else run


def _over_for_good(folder: RunFolder, notify: Notify, watch: Watcher) -> Run | None:
    """The run, if this try must leave it as it is."""
    if not folder.store.exists(RECORD_FILE):
        return None
    is_retry = folder.first_attempt_of(os.environ[SCHEDULER_JOB_VARIABLE]) is not None
    if is_retry:
        _end_if_unstarted(folder, "its cluster ended before the driver had started")
    was_going = (run := Run(folder)).record.active
    # On another machine, a dead driver looks alive until its lease lapses.
    if was_going:
        notify(f"Waiting for the earlier driver of run {run.id} to end.")
        run.wait(watch=watch)
    if not (is_retry or was_going) or folder.interrupted():
        return None
    if run.status != "succeeded":
        notify(
            f"Run {run.id} was stopped, or failed by its own fault, so it is not resumed. "
            f"To go on with it, emit the job again with --id {run.id}."
        )
    return run


def _take(job: JobSource, folder: RunFolder, address: str, notify: Notify) -> Run:
    run = submit(job, address=address, run_id=folder.store.name, notify=notify)
    assert isinstance(run, Run), "a pipeline takes no id"
    if folder.first_attempt_of(name := os.environ[SCHEDULER_JOB_VARIABLE]) is None:
        folder.note_scheduler_job(name, run.record.attempts[-1].number)
    return run


def _end_if_unstarted(folder: RunFolder, reason: str) -> None:
    """No driver would answer a request to stop, and the run would look busy for as long as one may take to start."""
    lease, record = folder.leases.newest(), folder.record()
    if record.active and lease and lease.awaits_driver(record.attempts[-1].number):
        folder.request_stop(StopRequest(reason, interruption=True))
        request = folder.stop_request()
        end_unstarted(folder, record.ended("stopped", request.reason if request else reason, time.time()))


def _progress(folder: RunFolder) -> set[Hashable]:
    """What a later allocation need not do again: prepared data, checkpoints and finished runs, its children's too."""
    done: set[Hashable] = set()
    for each in [folder, *folder.children()] if folder.store.exists(RECORD_FILE) else []:
        record, step = each.record(), max((checkpoint.step for checkpoint in each.checkpoints.committed()), default=0)
        marks = {"prepared": bool(record.data_fingerprint), "step": step, "finished": record.status == "succeeded"}
        done |= {(record.id, name, value) for name, value in marks.items() if value}
    return done


def _requeue(notice: Notice, progressed: bool, run_id: str, notify: Notify) -> bool:
    """Whether it asked for that. Slurm would take a job that ends within its GraceTime for finished."""
    go_on = f"emit the job again with --id {run_id}"
    try:
        state = slurm_job.job_state()
        if not (state.running and (state.preempted or notice is Notice.TIME_LIMIT)):
            notify(f"If Slurm does not requeue this job and you want to go on, {go_on}.")
            return False
        if state.preempted or progressed:
            notify(f"Going back into the queue, as {notice.value}.")
            slurm_job.requeue()
            return True
    except ServiceError as error:
        raise ServiceError(f"The job was not requeued. {error} To go on, {go_on}.") from None
    raise RaykilnError(
        "The allocation reached its time limit before the run had prepared its data or saved a new step. Another would "
        f"do the same, so the job is not requeued. To go on, {go_on}, and give sbatch a longer --time."
    )

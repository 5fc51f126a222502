"""Hand a run to a cluster: a new one, or one that goes on."""

import contextlib
import getpass
import os
import secrets
import shlex
import subprocess
import time
from collections.abc import Callable
from pathlib import Path

from raykiln.errors import InputError, Problem, RaykilnError
from raykiln.launch.checking import LoadedJob, load_document, located
from raykiln.launch.embedded import Embedded
from raykiln.launch.environment import mask, missing_secrets, runtime_env, secret_values
from raykiln.launch.hook import PYTHON_VARIABLE
from raykiln.launch.jobs import RUN_FOLDER_KEY, Unreachable
from raykiln.launch.shipping import pack_code
from raykiln.launch.target import Target, jobs_of
from raykiln.runs.folder import JOB_FILE, RunFolder
from raykiln.runs.record import AttemptRecord, Record, Submission
from raykiln.runs.storage import cache_for, require_writable
from raykiln.runs.store import Store
from raykiln.spec.job import flatten
from raykiln.spec.overrides import Overrides
from raykiln.tracking.links import without_password

Notify = Callable[[str], None]

_STARTING = "starting the driver"
_HANDOVER_SECONDS = 90


def submit_new(loaded: LoadedJob, target: Target, storage: Store, *, keep_services: bool, notify: Notify) -> RunFolder:
    _check_and_start_services(loaded, target, storage, keep_services, notify)
    run_id, now = secrets.choice("abcdef") + secrets.token_hex(5)[1:], time.time()
    folder = RunFolder(storage / run_id)
    commit, dirty = _git_state(Path(loaded.places[""]).absolute().parent if "" in loaded.places else Path.cwd())
    record = Record(
        id=run_id,
        name=loaded.job.name,
        kind=loaded.job.kind,
        entry=loaded.entry,
        reason=_STARTING,
        user=_user(),
        sweep=loaded.job.tune is not None,
        created_at=now,
        submission=_submission(target, f"{run_id}-1", cache_for(storage)),
        attempts=[AttemptRecord(number=1, queued_at=now)],
        places=loaded.places,
        git_commit=commit,
        git_dirty=dirty,
    )
    folder.leases.claim(1)
    _hand_over(folder, record, loaded, target)
    return folder


def submit_again(
    folder: RunFolder, overrides: Overrides, address: str | None, *, keep_services: bool, notify: Notify
) -> None:
    record = current_state(folder)
    lease = folder.leases.newest()
    busy = InputError(f"Run {record.id} is already going. Follow it with `raykiln wait {record.id}`.")
    if lease and lease.alive():
        raise busy
    if record.status == "succeeded":
        raise InputError(f"Run {record.id} has finished. To train again, run {folder.store.path(JOB_FILE)}.")
    loaded = _with_changes(folder, overrides)
    target, storage = Target.choose(address, record.submission), Store(folder.store.root.parent)
    _check_and_start_services(loaded, target, storage, keep_services, notify)

    number = max(lease.attempt if lease else 0, record.attempts[-1].number) + 1
    if not folder.leases.claim(number):
        raise busy
    folder.clear_stop_request()
    submission = _submission(target, f"{record.id}-{number}", cache_for(storage))
    record = record.reopened(number, submission, _STARTING, time.time())
    _hand_over(folder, record, loaded, target)


def _with_changes(folder: RunFolder, overrides: Overrides) -> LoadedJob:
    before = dict(flatten(load_document(folder.job_document()).job.values()))
    loaded = load_document(folder.job_document(), overrides)
    after, allowed = dict(flatten(loaded.job.values())), loaded.job.RESUMABLE
    advice = f"`resume` goes on with the same job. For another, run {folder.store.path(JOB_FILE)} with this override."
    problems = [
        Problem(f"cannot change from {before.get(key)} to {after.get(key)}: {advice}", key)
        for key in before | after
        if before.get(key) != after.get(key) and not any(f"{key}.".startswith(f"{each}.") for each in allowed)
    ]
    with located(loaded.places):
        if problems:
            raise InputError(*problems)
    return loaded


def _check_and_start_services(loaded: LoadedJob, target: Target, storage: Store, keep: bool, notify: Notify) -> None:
    with located(loaded.places):
        if problems := missing_secrets(loaded.job):
            raise InputError(*problems)
        loaded.kind.check(loaded.job, target.place(loaded.job).workers)
    target.require_reach(storage)
    require_writable(storage)
    target.start_services(keep=keep, notify=notify)


def _submission(target: Target, job_id: str, cache: Store) -> Submission:
    return Submission(
        address=without_password(target.jobs().address),
        job_id=f"raykiln-{job_id}",
        embedded_ray=target.address is None,
        tracking_uri=without_password(target.tracking()),
        embedded_mlflow=target.tracking_uri is None,
        cache=str(cache),
    )


def _hand_over(folder: RunFolder, record: Record, loaded: LoadedJob, target: Target) -> None:
    try:
        folder.write_job(loaded.job)
        folder.write_record(record)
        jobs = target.jobs()
        code = jobs.upload(pack_code(loaded.entry, loaded.job.import_paths()))
        env = runtime_env(loaded.job, code, target.tracking(), embedded=target.address is None)
        arguments = shlex.join([str(folder.store), str(record.attempts[-1].number)])
        entrypoint = f'exec "${{{PYTHON_VARIABLE}:-python}}" -m raykiln.launch.driver {arguments}'
        jobs.submit(record.submission.job_id, entrypoint, env, {RUN_FOLDER_KEY: str(folder.store)})
    except BaseException as error:
        with contextlib.suppress(OSError):
            end_unstarted(
                folder, record.ended("failed", f"it was not submitted: {error or 'interrupted'}", time.time())
            )
        raise


def end_unstarted(folder: RunFolder, record: Record) -> None:
    """Close a run that has no driver to do so. A driver that starts after all finds its lease gone."""
    folder.write_record(record)
    folder.leases.release(record.attempts[-1].number)


def current_state(folder: RunFolder) -> Record:
    """The run's state. Until its driver has started, only Ray knows whether it ever will."""
    state, lease = folder.state(), folder.leases.newest()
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
        message = "the embedded cluster went down"
    except RaykilnError:
        return state
    if folder.leases.newest() != lease:
        return folder.state()

    document = folder.job_document()
    message = mask(message, secret_values(document.values["env"]["secrets"], os.environ))
    folder.append_log(lease.attempt, f"{message}\n".encode())
    lines = [line.strip() for line in message.splitlines() if line.strip()]
    if pip_errors := [line for line in lines if line.startswith("ERROR:")]:
        problem = Problem(
            f"pip failed. {pip_errors[-1]}. Correct the requirement.",
            "env.pip",
            state.places.get("env.pip", ""),
        )
        state = state.ended("failed", str(problem), time.time(), problems=[problem])
    else:
        state = state.ended("failed", f"the driver did not start: {lines[-1] if lines else ''}", time.time())
    end_unstarted(folder, state)
    return state


def _git_state(folder: Path) -> tuple[str | None, bool | None]:
    """The commit of the repository that holds the job file, and whether it has changes on top."""

    def git(*words: str) -> str:
        return subprocess.run(
            ["git", *words], cwd=folder, capture_output=True, text=True, timeout=10, check=True
        ).stdout

    try:
        return git("rev-parse", "HEAD").strip(), bool(git("status", "--porcelain", "--untracked-files=no"))
    except (OSError, subprocess.SubprocessError):
        return None, None


def _user() -> str | None:
    try:
        return getpass.getuser()
    except (KeyError, OSError):
        return None

"""Hand a run to a cluster: a new one, or one that goes on."""

import contextlib
import getpass
import secrets
import shlex
import subprocess
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from raykiln.errors import InputError, Problem
from raykiln.launch.changes import changed_keys, unforkable_keys
from raykiln.launch.checking import LoadedJob, load_document, located
from raykiln.launch.environment import exposed_secrets, missing_secrets, runtime_env
from raykiln.launch.forks import Fork
from raykiln.launch.hook import PYTHON_VARIABLE
from raykiln.launch.jobs import RUN_FOLDER_KEY
from raykiln.launch.shipping import pack_code
from raykiln.launch.standing import current_state as current_state
from raykiln.launch.standing import end_unstarted as end_unstarted
from raykiln.launch.target import Target
from raykiln.runs.drill import order_drill
from raykiln.runs.folder import JOB_FILE, RunFolder
from raykiln.runs.record import AttemptRecord, Record, Submission
from raykiln.runs.storage import cache_for, require_writable
from raykiln.runs.store import Store, open_store
from raykiln.spec.document import locate
from raykiln.spec.overrides import Overrides
from raykiln.tracking.links import without_password

Notify = Callable[[str], None]

_STARTING = "starting the driver"


def submit_new(
    loaded: LoadedJob,
    target: Target,
    storage: Store,
    *,
    keep_services: bool,
    notify: Notify,
    fork: Fork | None = None,
    drill: bool = False,
) -> RunFolder:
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
    try:
        record = fork.copy_into(folder, record) if fork else record
    except BaseException:
        storage.remove(run_id)
        raise
    if drill:
        order_drill(folder)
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
        if record.sweep:
            raise InputError(f"Sweep {record.id} has finished. To try more, change and run {folder.store / JOB_FILE}.")
        longer = _fork_command(folder, overrides)
        raise InputError(f"Run {record.id} has finished. To train on, give a greater length to `{longer}`.")
    loaded = _with_changes(folder, overrides)
    target, storage = Target.choose(address, record.submission), folder.store.parent
    _check_and_start_services(loaded, target, storage, keep_services, notify)

    number = max(lease.attempt if lease else 0, record.attempts[-1].number) + 1
    if not folder.leases.claim(number):
        raise busy
    folder.clear_stop_request()
    submission = _submission(target, f"{record.id}-{number}", cache_for(storage))
    record = record.reopened(number, submission, _STARTING, time.time())
    _hand_over(folder, record, loaded, target)


def _with_changes(folder: RunFolder, overrides: Overrides) -> LoadedJob:
    before, loaded = load_document(folder.job_document()).job, load_document(folder.job_document(), overrides)
    fixed = unforkable_keys(before, loaded.job)
    forking = f"For a new run from its checkpoint: `{_fork_command(folder, overrides)}`."
    anew = f"For a new run from the start, run {folder.store / JOB_FILE} with this override."
    problems = [
        Problem(f"cannot change from {old} to {new}: `resume` goes on with the same job. {advice}", key)
        for key, (old, new) in changed_keys(before, loaded.job, loaded.job.RESUMABLE).items()
        for advice in [anew if key in fixed or loaded.job.tune else forking]
    ]
    with located(loaded.places):
        if problems:
            raise InputError(*problems)
    return loaded


def _fork_command(folder: RunFolder, overrides: Overrides) -> str:
    words = [f"{key}={value}" for key, value in overrides.items()] if isinstance(overrides, Mapping) else overrides
    words = [words] if isinstance(words, str) else words
    return shlex.join(["raykiln", "run", str(folder.store / JOB_FILE), *words, "--from", str(folder.store)])


def _check_and_start_services(loaded: LoadedJob, target: Target, storage: Store, keep: bool, notify: Notify) -> None:
    with located(loaded.places):
        if problems := missing_secrets(loaded.job):
            raise InputError(*problems)
        loaded.kind.check(loaded.job, target.place(loaded.job).workers)
    for problem in locate(InputError(*exposed_secrets(loaded.job)), loaded.places).problems:
        notify(f"warning: {problem}")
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
        in_bucket = folder.store.remote or open_store(record.submission.cache).remote
        env = runtime_env(loaded.job, code, target.tracking(), embedded=target.address is None, s3=in_bucket)
        arguments = shlex.join([str(folder.store), str(record.attempts[-1].number)])
        entrypoint = f'exec "${{{PYTHON_VARIABLE}:-python}}" -m raykiln.launch.driver {arguments}'
        jobs.submit(record.submission.job_id, entrypoint, env, {RUN_FOLDER_KEY: str(folder.store)})
    except BaseException as error:
        with contextlib.suppress(OSError):
            end_unstarted(
                folder, record.ended("failed", f"it was not submitted: {error or 'interrupted'}", time.time())
            )
        raise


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

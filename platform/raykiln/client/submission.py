"""Hand a run to a cluster: a new one, or one that goes on."""

import contextlib
import getpass
import os
import re
import secrets
import shlex
import subprocess
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

from raykiln.checks.baselines import KINDS_FILE
from raykiln.checks.job import LoadedJob, load_document, located, submitted_job
from raykiln.checks.resuming import changed_keys, unforkable_keys
from raykiln.client.bundle import Bundle, baseline_kinds, own_code_of
from raykiln.client.code import pack_code
from raykiln.client.forks import Fork
from raykiln.client.queueing import enqueue, withdraw
from raykiln.client.resuming import code_to_resume, updated
from raykiln.client.startup_status import current_state
from raykiln.client.target import Target
from raykiln.cluster.environment import missing_secrets, runtime_env
from raykiln.cluster.jobs_client import RUN_FOLDER_KEY, JobEnvironment
from raykiln.cluster.worker_setup import python_command
from raykiln.driver.closing import end_unstarted
from raykiln.errors import InputError, Problem
from raykiln.plugins.interface import is_under
from raykiln.queue.spool import Entry
from raykiln.runs.fault_injection import Fault, order_fault
from raykiln.runs.folder import CODE_FILE, JOB_FILE, RECORD_FILE, SCHEDULER_JOB_VARIABLE, RunFolder, StopRequest
from raykiln.runs.lookup import cache_for, name_in_commands, open_storage, require_writable
from raykiln.runs.record import NOWHERE, AttemptRecord, Record, Submission
from raykiln.runs.references import awaited_folders
from raykiln.runs.staged import MANIFEST_FILE
from raykiln.runs.stored_code import code_digest
from raykiln.spec.job import Job
from raykiln.spec.overrides import Overrides
from raykiln.spec.placement import Placement
from raykiln.spec.secrets import written_secrets
from raykiln.storage.store import Store, open_store
from raykiln.terminal import CLUSTER_VARIABLE, command
from raykiln.tracking import variables as mlflow_variables
from raykiln.tracking.gauges import labels_of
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
    fault: Fault | None = None,
    run_id: str | None = None,
) -> RunFolder:
    folder = RunFolder(storage / (run_id or new_run_id()))
    _require_unused(folder)
    # A scheduler's job finds what was packed for it when its script was made.
    carried = Bundle.kept_in(folder) if run_id else Bundle()
    bundle, placement = _make_ready(loaded, target, storage, carried, keep_services, notify)
    bundle = replace(bundle, code=updated(carried.code, bundle.code))
    run_id, now = folder.store.name, time.time()
    commit, dirty = _git_state(Path(loaded.places[""]).absolute().parent if "" in loaded.places else Path.cwd())
    record = Record(
        id=run_id,
        name=loaded.job.name,
        kind=loaded.job.kind,
        entry=loaded.entry,
        reason=_STARTING,
        user=this_user(),
        sweep=loaded.job.tune is not None,
        created_at=now,
        submission=_submission(target, loaded.job, f"{run_id}-1", cache_for(storage)),
        attempts=[AttemptRecord(number=1, queued_at=now)],
        places=loaded.places,
        git_commit=commit,
        git_dirty=dirty,
        code_digest=code_digest(bundle.code),
    )
    # The claim comes first: of two who submit one id, only the one who has it may write or remove anything.
    there_before = set(folder.store.files()) if storage.exists(run_id) else None
    if not folder.leases.claim(1):
        raise _busy(folder, record)
    try:
        record = fork.copy_into(folder, record) if fork else record
    except BaseException:
        _remove_own_files(folder, there_before)
        raise
    if fault:
        order_fault(folder, fault)
    _hand_over(folder, record, loaded, target, bundle, placement, notify)
    return folder


def _require_unused(folder: RunFolder) -> None:
    """A new run's folder may hold what `--emit` packed for it, or the lease of another submission, and no more."""
    store, packed = folder.store, {CODE_FILE, MANIFEST_FILE, "leases"}
    is_file = not store.remote and os.path.lexists(store.root) and not store.root.is_dir()
    if is_file or set(store.names()) - {"control"} or set(folder.control.names()) - packed:
        raise InputError(
            f"{store} is there already, and is no run: it has no {RECORD_FILE}. Give another --id, or move it away."
        )


def _remove_own_files(folder: RunFolder, there_before: set[str] | None) -> None:
    if there_before is None:
        folder.store.parent.remove(folder.store.name)
        return
    for name in ("checkpoints", *(set(folder.store.files()) - there_before)):
        folder.store.remove(name)


def new_run_id() -> str:
    return secrets.choice("abcdef") + secrets.token_hex(5)[1:]


def require_valid_id(run_id: str) -> None:
    if not re.fullmatch(r"[a-z0-9]([a-z0-9-]{0,45}[a-z0-9])?", run_id):
        raise InputError(f"--id is {run_id!r}. Use up to 47 small letters and digits, with - between them.")


def _busy(folder: RunFolder, record: Record) -> InputError:
    follow = command("wait", name_in_commands(folder, record, open_storage()))
    return InputError(f"Run {record.id} is already going. Follow it with `{follow}`.")


def submit_again(
    folder: RunFolder,
    overrides: Overrides,
    address: str | None,
    *,
    keep_services: bool,
    notify: Notify,
    job: LoadedJob | None = None,
    new_code: bool = False,
    local: bool = False,
) -> bool:
    """`job` takes the place of the stored one, from which it may differ as far as overrides may.

    Returns whether the run goes on with stored modules that are not the same as this machine's.
    """
    record = current_state(folder)
    lease = folder.leases.newest()
    if (lease and lease.alive()) or (record.active and not record.driver_died):
        raise _busy(folder, record)
    if record.status == "succeeded":
        if record.sweep:
            raise InputError(
                f"Sweep {record.id} has finished. To try more, run a changed copy of {folder.store / JOB_FILE}."
            )
        longer = _fork_command(folder, overrides)
        raise InputError(f"Run {record.id} has finished. To train on, give a greater length to `{longer}`.")
    loaded = _with_changes(folder, overrides, job)
    _require_own_trials(folder, record)
    folder.checkpoints.require_usable()
    carried = Bundle.kept_in(folder)
    today = own_code_of(loaded, carried.code, wanted=new_code)
    resumed = code_to_resume(folder, record, carried.code, today, new=new_code)
    target, storage = Target.choose(address, record.submission, local=local), folder.store.parent
    bundle, placement = _make_ready(loaded, target, storage, carried, keep_services, notify, with_code=False)

    if (number := folder.claim_after(lease, record)) is None:
        raise _busy(folder, record)
    submission = _submission(target, loaded.job, f"{record.id}-{number}", cache_for(storage), record.submission)
    record = resumed.noted_in(record.reopened(number, submission, _STARTING, time.time()))
    bundle = replace(bundle, code=resumed.code)
    give_children_tracking(folder, submission)
    _hand_over(folder, record, loaded, target, bundle, placement, notify)
    return code_digest(resumed.code) != code_digest(today)


def _require_own_trials(folder: RunFolder, record: Record) -> None:
    """A copy of a sweep's folder alone would drive the original's trials, or rank trials that are not there."""
    if record.sweep and (folder.control / "children").names() and not folder.own_children():
        raise InputError(
            f"The trials of sweep {record.id} are not beside {folder.store}, or belong to the sweep that it was "
            "copied from. To copy a sweep, copy its folder and its trials' to another storage."
        )


def _with_changes(folder: RunFolder, overrides: Overrides, job: LoadedJob | None) -> LoadedJob:
    before, loaded = submitted_job(folder), job or load_document(folder.job_document(), overrides)
    fixed = unforkable_keys(before, loaded.job)
    forking = f"For a new run from its checkpoint: `{_fork_command(folder, overrides)}`."
    anew = f"For a new run from the start, run {folder.store / JOB_FILE} with this override."
    problems = [
        Problem(f"cannot change from {old} to {new}: `resume` goes on with the same job. {advice}", key)
        for key, (old, new) in changed_keys(before, loaded.job, loaded.job.RESUMABLE).items()
        for advice in [anew if key in fixed or loaded.job.tune else forking]
    ]
    # What an earlier release has stored stays: refusing it now would hide nothing.
    stored = {problem.key for problem in written_secrets(before.values())}
    changed = changed_keys(before, loaded.job, ())
    problems += [
        problem
        for problem in written_secrets(loaded.job.values())
        if problem.key not in stored or any(is_under(problem.key, key) for key in changed)
    ]
    loaded.refuse(problems)
    return loaded


def _fork_command(folder: RunFolder, overrides: Overrides) -> str:
    words = [f"{key}={value}" for key, value in overrides.items()] if isinstance(overrides, Mapping) else overrides
    words = [words] if isinstance(words, str) else words
    return shlex.join(["raykiln", "run", str(folder.store / JOB_FILE), *words, "--from", str(folder.store)])


def _make_ready(
    loaded: LoadedJob,
    target: Target,
    storage: Store,
    carried: Bundle,
    keep: bool,
    notify: Notify,
    with_code: bool = True,
) -> tuple[Bundle, Placement]:
    """Check, pack and start the services. What was `carried` stands in for files that this machine lacks."""
    loaded.refuse(missing_secrets(loaded.job))
    with located(loaded.places):
        placement = target.place(loaded.job)
        needed = carried.is_needed(loaded, placement.workers)
    target.require_reach(storage)
    for warning in target.require_versions():
        notify(f"warning: {warning}")
    require_writable(storage)
    with located(loaded.places):
        bundle = carried if needed else Bundle.pack(loaded, storage, target.has_other_machines(), notify, with_code)
    target.start_services(keep=keep, notify=notify)
    return bundle, placement


def _submission(target: Target, job: Job, job_id: str, cache: Store, earlier: Submission | None = None) -> Submission:
    # Runs on two storages may have the same --id, and a copy's id is its folder's name.
    job_id = f"raykiln-{re.sub(r'[^A-Za-z0-9-]', '-', job_id)}-{secrets.token_hex(2)}"
    common = {"job_id": job_id, "cache": str(cache), "cluster": os.environ.get(CLUSTER_VARIABLE) or None}
    # A scheduler's cluster is there for this run alone, and the scheduler retries.
    retries = None if target.local or SCHEDULER_JOB_VARIABLE in os.environ else job.retries
    submission = (earlier or NOWHERE).model_copy(update=common | {"local": target.local, "retries": retries})
    if target.local:
        return submission
    cluster = {"address": without_password(target.jobs().address), "embedded_ray": target.address is None}
    return tracked_by(target, submission).model_copy(update=cluster)


def tracked_by(target: Target, submission: Submission) -> Submission:
    """With the target's MLflow. A run that had one keeps its workspace and its registry."""
    values: dict[str, object] = {
        "tracking_uri": without_password(target.tracking()),
        "embedded_mlflow": target.tracking_uri is None,
    }
    if not submission.tracking_uri:
        values["workspace"] = target.tracking_uri and mlflow_variables.workspace()
        values["registry_uri"] = mlflow_variables.registry()
    return submission.model_copy(update=values)


def give_children_tracking(folder: RunFolder, submission: Submission) -> None:
    """Those that ran locally go to the MLflow that their parent now has."""
    tracking = submission.model_dump(include={"tracking_uri", "embedded_mlflow", "workspace", "registry_uri"})
    for child in folder.children():
        if (record := child.state()).submission.local and not (record.active or child.mirror_state().run_id):
            child.write_record(child.record().but(submission=record.submission.model_copy(update=tracking)))


def _hand_over(
    folder: RunFolder,
    record: Record,
    loaded: LoadedJob,
    target: Target,
    bundle: Bundle,
    placement: Placement,
    notify: Notify,
) -> None:
    try:
        bundle.keep_in(folder)
        if kinds := baseline_kinds(loaded):
            folder.control.write_json(KINDS_FILE, kinds)
        folder.write_job(loaded.job)
        folder.write_record(record)
        if target.local:
            folder.leases.renew(record.attempts[-1].number)  # This process is its driver.
            return
        jobs = target.jobs()
        code = jobs.upload(pack_code(loaded.entry, bundle.code))
        in_bucket = folder.store.remote or open_store(record.submission.cache).remote
        env = runtime_env(loaded.job, code, target.tracking_for_nodes(), embedded=target.address is None, s3=in_bucket)
        driver = python_command("raykiln.driver.main", str(folder.store), str(record.attempts[-1].number))
        if record.held_by_a_queue:
            packages = [code, *map(jobs.upload, env.modules)]
            enqueue(jobs, _entry(folder, record, loaded, placement, driver, packages, env), notify)
        else:
            jobs.submit(record.submission.job_id, driver, env, {RUN_FOLDER_KEY: str(folder.store)})
    except BaseException as error:
        with contextlib.suppress(OSError):
            if record.held_by_a_queue:  # It may have the job after all, and would take it for an interrupted one.
                folder.request_stop(StopRequest("it was not submitted"))
            end_unstarted(
                folder, record.ended("failed", f"it was not submitted: {error or 'interrupted'}", time.time())
            )
        if record.held_by_a_queue:
            withdraw(record.submission)
        raise


def _entry(
    folder: RunFolder,
    record: Record,
    loaded: LoadedJob,
    placement: Placement,
    driver: str,
    packages: list[str],
    env: JobEnvironment,
) -> Entry:
    job, kind = loaded.job, loaded.kind
    return Entry(
        name=record.submission.job_id,
        folder=str(folder.store),
        command=driver,
        closing_command=python_command("raykiln.driver.closing", str(folder.store)),
        created_at=record.created_at,
        queued_at=record.attempts[-1].queued_at,
        priority=job.priority,
        placements=[
            replace(placement, workers=count, borrowed_cpus=0) for count in (placement.workers, job.worker_counts()[-1])
        ],
        has_children=bool(job.tune or kind.children(job) or kind.baselines(job)),
        awaits=[str(each.store) for each in awaited_folders(job)],
        retries=job.retries,
        labels=labels_of(record),
        packages=packages,
        env_vars=env.env_vars,
        private=env.private,
    )


def _git_state(folder: Path) -> tuple[str | None, bool | None]:
    """The commit of the repository that holds the job file, and whether it has changes on top."""

    def git(*words: str) -> str:
        return subprocess.check_output(["git", *words], cwd=folder, stderr=subprocess.DEVNULL, text=True, timeout=10)

    with contextlib.suppress(OSError, subprocess.SubprocessError):
        return git("rev-parse", "HEAD").strip(), bool(git("status", "--porcelain", "--untracked-files=no"))
    return None, None


def this_user() -> str | None:
    with contextlib.suppress(KeyError, OSError):
        return getpass.getuser()
    return None

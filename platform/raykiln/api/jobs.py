"""Write, check, run, submit and resume jobs."""

import contextlib
import logging
import os
from typing import Any

from raykiln.api.checking import Report, check_job
from raykiln.api.following import follow, using_services
from raykiln.api.pipelines import Pipeline, PipelineReport, check_pipeline, run_pipeline, submit_pipeline
from raykiln.api.runs import Run, Watcher, open_run
from raykiln.api.sources import load_source
from raykiln.checks.job import JobSource, LoadedJob, located
from raykiln.checks.pipeline import LoadedPipeline
from raykiln.checks.sweep import require_comparable
from raykiln.client.forks import Fork
from raykiln.client.resuming import require_same_data_and_code, require_same_job, require_same_origin
from raykiln.client.submission import Notify, require_valid_id, submit_again, submit_new
from raykiln.client.target import Target
from raykiln.errors import InputError
from raykiln.plugins.interface import Kind, find_kind, installed_kinds
from raykiln.runs.folder import CODE_FILE, RECORD_FILE, RunFolder
from raykiln.runs.lookup import PathLike, open_storage
from raykiln.runs.references import awaited_runs
from raykiln.spec.overrides import Overrides, with_spaces
from raykiln.spec.validation import job_schema

log_notice: Notify = logging.getLogger("raykiln").info


def check(
    job: JobSource | Run,
    overrides: Overrides = (),
    *,
    deep: bool = False,
    address: str | None = None,
    storage: PathLike | None = None,
    notify: Notify = log_notice,
) -> Report | PipelineReport:
    """Validate a job or a pipeline, and return its plan. `deep` also reads all the data and asks the cluster."""
    if isinstance(loaded := load_source(job, overrides, storage, notify), LoadedPipeline):
        return check_pipeline(loaded, deep, address, notify)
    return check_job(loaded, deep, address, storage)


def submit(
    job: JobSource | Run,
    overrides: Overrides = (),
    *,
    address: str | None = None,
    storage: PathLike | None = None,
    from_run: Run | PathLike | None = None,
    from_step: int | None = None,
    run_id: str | None = None,
    notify: Notify = log_notice,
) -> Run | Pipeline:
    """Hand a job or a pipeline to a cluster and return at once. Embedded services stay up until `down`."""
    if isinstance(loaded := load_source(job, overrides, storage, notify), LoadedPipeline):
        _require_no_run_options(from_run, from_step, run_id)
        return submit_pipeline(loaded, address, notify)
    if earlier := _earlier(run_id, loaded, from_run, from_step, storage):
        if earlier.status == "succeeded" or earlier.record.active:
            require_same_data_and_code(earlier.folder, loaded)
        else:
            notify(f"Resuming run {earlier.id}.")
            submit_again(earlier.folder, (), address, keep_services=True, notify=notify, job=loaded)
        return earlier.refresh()
    fork, target = _check_new(loaded, from_run, from_step, storage), Target.choose(address)
    store = open_storage(storage)
    return Run(submit_new(loaded, target, store, keep_services=True, notify=notify, fork=fork, run_id=run_id))


def _require_no_run_options(from_run: Run | PathLike | None, from_step: int | None, run_id: str | None) -> None:
    if (from_run, from_step, run_id) != (None, None, None):
        raise InputError("--id and --from are for one job. Remove them: a pipeline finds its earlier runs by itself.")


def _earlier(
    run_id: str | None, loaded: LoadedJob, source: Run | PathLike | None, step: int | None, storage: PathLike | None
) -> Run | None:
    """The run of that id, if there is one. It must be of this job."""
    if run_id is None:
        return None
    require_valid_id(run_id)
    if not (folder := RunFolder(open_storage(storage) / run_id)).store.exists(RECORD_FILE):
        return None
    require_same_job(folder, loaded)
    if source is not None:
        require_same_origin(folder, _named_for_good(source, storage), step)
    return Run(folder)


def _named_for_good(run: Run | PathLike, storage: PathLike | None) -> RunFolder | None:
    """None if the run is gone, or if it is given by a name, which passes on to each newer run."""
    with contextlib.suppress(InputError):
        opened = open_run(run, storage=storage)
        if isinstance(run, Run) or os.fspath(run) != opened.name:
            return opened.with_model().folder
    return None


def _check_new(
    loaded: LoadedJob, run: Run | PathLike | None, step: int | None, storage: PathLike | None
) -> Fork | None:
    """What only a new run is held to: a sweep that has begun goes on. Returns the checkpoint that it starts from."""
    with located(loaded.places):
        require_comparable(loaded.kind, loaded.job)
        awaited_runs(loaded.job)
    if run is None and step is not None:
        raise InputError("--from-step picks a checkpoint of the run that --from names. Give both.")
    return None if run is None else Fork.of(open_run(run, storage=storage).with_model().folder, step, loaded)


def run(
    job: JobSource | Run,
    overrides: Overrides = (),
    *,
    address: str | None = None,
    storage: PathLike | None = None,
    from_run: Run | PathLike | None = None,
    from_step: int | None = None,
    run_id: str | None = None,
    local: bool = False,
    notify: Notify = log_notice,
    watch: Watcher | None = None,
) -> Run | Pipeline:
    """Submit a job and follow it to its end. `watch` is called with the run a few times a second.

    `job` may also be a pipeline, or a run, whose job then starts anew with the code that it stored.
    With `run_id` it is safe to repeat: if that run is there, it is followed or resumed, and else it is made.
    With `from_run` it starts at that run's newest checkpoint, or at that of `from_step`.
    With `local` it runs in this process, on one worker, with no Ray and no MLflow.
    Raises InputError or RunFailed if it fails. Ctrl-C stops it at a checkpoint, and a second one at once.
    """
    if isinstance(loaded := load_source(job, overrides, storage, notify), LoadedPipeline):
        _require_no_run_options(from_run, from_step, run_id)
        return run_pipeline(loaded, address, local, notify, watch)
    earlier = _earlier(run_id, loaded, from_run, from_step, storage)
    fork = None if earlier else _check_new(loaded, from_run, from_step, storage)
    with using_services(local):
        if earlier is None:
            target, store = Target.choose(address, local=local), open_storage(storage)
            folder = submit_new(loaded, target, store, keep_services=False, notify=notify, fork=fork, run_id=run_id)
            stored = loaded.repeats is not None and folder.control.exists(CODE_FILE)
            return follow(Run(folder), notify, watch, local=local, stored_code=stored)
        # On another machine, a dead driver looks alive until its lease lapses.
        if earlier.status == "succeeded" or (
            earlier.record.active and not earlier.wait(watch=watch).record.driver_died
        ):
            if earlier.status == "succeeded":
                require_same_data_and_code(earlier.folder, loaded)
            return earlier.raise_if_failed()
        notify(f"Resuming run {earlier.id}.")
        stored = submit_again(earlier.folder, (), address, keep_services=False, notify=notify, job=loaded, local=local)
        stored |= loaded.repeats is not None and earlier.folder.control.exists(CODE_FILE)
        return follow(earlier, notify, watch, local=local, stored_code=stored)


def tune(
    job: JobSource | Run,
    overrides: Overrides = (),
    *,
    detach: bool = False,
    local: bool = False,
    address: str | None = None,
    storage: PathLike | None = None,
    notify: Notify = log_notice,
    watch: Watcher | None = None,
) -> Run:
    """Run a sweep. An override whose value is a space, such as `grid(1, 2)`, goes into `tune.space`."""
    _require_one_of(detach, local)
    changes = with_spaces(overrides)
    if isinstance(loaded := load_source(job, changes, storage, lambda text: None), LoadedPipeline):
        raise InputError("This is a pipeline. Give the job that you want to tune a tune section, and `run` the file.")
    if loaded.job.tune is None:
        raise InputError(
            "There is nothing to tune. Add a space, as in 'optimizer.lr=grid(1e-3, 3e-3)', or a tune section."
        )
    if detach:
        sweep = submit(job, changes, address=address, storage=storage, notify=notify)
    else:
        sweep = run(job, changes, address=address, storage=storage, local=local, notify=notify, watch=watch)
    assert isinstance(sweep, Run)
    return sweep


def resume(
    run: Run | PathLike,
    overrides: Overrides = (),
    *,
    detach: bool = False,
    local: bool = False,
    new_code: bool = False,
    address: str | None = None,
    storage: PathLike | None = None,
    notify: Notify = log_notice,
    watch: Watcher | None = None,
) -> Run:
    """Go on from the last checkpoint, and follow the run as `run` does unless `detach` is set.

    It runs the user's modules as the run stored them, or with `new_code` as they are now.
    """
    _require_one_of(detach, local)
    opened = open_run(run, storage=storage)
    with using_services(local):
        stored = submit_again(
            opened.folder, overrides, address, keep_services=detach, notify=notify, new_code=new_code, local=local
        )
        return opened.refresh() if detach else follow(opened, notify, watch, local=local, stored_code=stored)


def _require_one_of(detach: bool, local: bool) -> None:
    if detach and local:
        raise InputError("--local runs the job in this process, so it cannot --detach. Remove one.")


def list_kinds() -> list[Kind]:
    return [find_kind(name)[0] for name in installed_kinds()]


def init(kind: str) -> str:
    """A commented job file of this kind."""
    return find_kind(kind)[0].template


def schema(kind: str | None = None) -> dict[str, Any]:
    """The JSON Schema of one kind's job files, or of all."""
    return job_schema({each.name: each.job for each in ([find_kind(kind)[0]] if kind else list_kinds())})

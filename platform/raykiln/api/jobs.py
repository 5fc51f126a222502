"""Check, run, submit and resume jobs."""

import contextlib
import logging
import os
from dataclasses import asdict, dataclass
from typing import Any

from raykiln.api.runs import Run, Watcher, open_run
from raykiln.checks.job import JobSource, LoadedJob, load_job, located, preflight
from raykiln.checks.sweep import check_sweep, require_comparable
from raykiln.client.bundle import what_travels
from raykiln.client.forks import Fork
from raykiln.client.repeats import require_same_data_and_code, require_same_job, require_same_origin
from raykiln.client.submission import Notify, require_valid_id, submit_again, submit_new
from raykiln.client.target import Target, given_address
from raykiln.cluster.environment import missing_secrets
from raykiln.errors import InputError
from raykiln.plugins.interface import Plan
from raykiln.runs.folder import DRIVER_DIED, RECORD_FILE, RunFolder
from raykiln.runs.lookup import PathLike, cache_for, open_storage, require_writable
from raykiln.services.embedded import Embedded
from raykiln.spec.job import Job
from raykiln.spec.overrides import Overrides, with_spaces
from raykiln.spec.placement import Placement, requested

log_notice: Notify = logging.getLogger("raykiln").info


@dataclass(frozen=True)
class Report:
    """What `check` found."""

    job: Job
    plan: dict[str, Any]
    placement: Placement
    warnings: tuple[str, ...]
    travels: dict[str, list[str]]
    """The files that go to the cluster with the job, and those that are left out."""

    def to_json(self) -> dict[str, Any]:
        return {
            "kind": self.job.kind,
            "name": self.job.name,
            "plan": self.plan,
            "placement": asdict(self.placement),
            "warnings": list(self.warnings),
            "travels": self.travels,
            "job": self.job.values(),
        }


def check(
    job: JobSource,
    overrides: Overrides = (),
    *,
    deep: bool = False,
    address: str | None = None,
    storage: PathLike | None = None,
) -> Report:
    """Validate a job and return its plan. `deep` also reads all the data and asks the cluster."""
    loaded = load_job(job, overrides)
    checked, unset = loaded.job, missing_secrets(loaded.job)
    with located(loaded.places):
        sweep = check_sweep(loaded.kind, checked) if checked.tune else Plan()
        require_comparable(loaded.kind, checked)
        if deep:
            if unset:
                raise InputError(*unset)
            placement = Target.choose(address).place(checked)
            require_writable(cache := cache_for(open_storage(storage)))
            plan = preflight(loaded.kind, checked, placement.workers, cache).plan
            return Report(
                checked, sweep.facts | plan.facts, placement, (*sweep.warnings, *plan.warnings), what_travels(loaded)
            )

        # A job for a cluster can be checked on a laptop, so what this machine lacks is only a warning.
        warnings = [str(problem) for problem in unset]
        placement = requested(checked, [])[0]
        if not given_address(address):
            try:
                placement = Target(None, None).place(checked)
            except InputError as error:
                warnings.append(f"It cannot run on this machine. {error}")
        quick: Plan = loaded.kind.check(checked, placement.workers)
        return Report(
            checked,
            sweep.facts | quick.facts,
            placement,
            (*sweep.warnings, *quick.warnings, *warnings),
            what_travels(loaded),
        )


def submit(
    job: JobSource,
    overrides: Overrides = (),
    *,
    address: str | None = None,
    storage: PathLike | None = None,
    from_run: Run | PathLike | None = None,
    from_step: int | None = None,
    run_id: str | None = None,
    notify: Notify = log_notice,
) -> Run:
    """Hand a job to a cluster and return at once. Embedded services that it needs stay up until `down`."""
    loaded = load_job(job, overrides)
    if earlier := _earlier(run_id, loaded, from_run, from_step, storage):
        return _go_on(earlier, loaded, address, keep=True, notify=notify)
    _require_rankable(loaded)
    fork, target = _fork(loaded, from_run, from_step, storage), Target.choose(address)
    return Run(
        submit_new(loaded, target, open_storage(storage), keep_services=True, notify=notify, fork=fork, run_id=run_id)
    )


def _require_rankable(loaded: LoadedJob) -> None:
    """Only a new sweep is held to this. One that has begun goes on."""
    with located(loaded.places):
        require_comparable(loaded.kind, loaded.job)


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


def _go_on(run: Run, loaded: LoadedJob, address: str | None, *, keep: bool, notify: Notify) -> Run:
    if run.status == "succeeded" or run.record.active:
        require_same_data_and_code(run.folder, loaded)
    else:
        notify(f"Resuming run {run.id}.")
        submit_again(run.folder, (), address, keep_services=keep, notify=notify, job=loaded)
    return run.refresh()


def _fork(loaded: LoadedJob, run: Run | PathLike | None, step: int | None, storage: PathLike | None) -> Fork | None:
    if run is None and step is not None:
        raise InputError("--from-step picks a checkpoint of the run that --from names. Give both.")
    return None if run is None else Fork.of(open_run(run, storage=storage).with_model().folder, step, loaded)


def run(
    job: JobSource,
    overrides: Overrides = (),
    *,
    address: str | None = None,
    storage: PathLike | None = None,
    from_run: Run | PathLike | None = None,
    from_step: int | None = None,
    run_id: str | None = None,
    notify: Notify = log_notice,
    watch: Watcher | None = None,
) -> Run:
    """Submit a job and follow it to its end. `watch` is called with the run a few times a second.

    With `run_id` it is safe to repeat: if that run is there, it is followed or resumed, and else it is made.
    With `from_run` it starts at that run's newest checkpoint, or at that of `from_step`.
    Raises InputError or RunFailed if it fails. Ctrl-C stops it at a checkpoint, and a second one at once.
    """
    loaded = load_job(job, overrides)
    earlier = _earlier(run_id, loaded, from_run, from_step, storage)
    if earlier is None:
        _require_rankable(loaded)
    fork = None if earlier else _fork(loaded, from_run, from_step, storage)
    with Embedded().in_use():
        if earlier is None:
            target, store = Target.choose(address), open_storage(storage)
            folder = submit_new(loaded, target, store, keep_services=False, notify=notify, fork=fork, run_id=run_id)
            return follow(Run(folder), notify, watch)
        # On another machine, a dead driver looks alive until its lease lapses.
        if earlier.record.active and earlier.wait(watch=watch).reason != DRIVER_DIED:
            if earlier.status == "succeeded":
                require_same_data_and_code(earlier.folder, loaded)
            return earlier.raise_if_failed()
        return follow(_go_on(earlier, loaded, address, keep=False, notify=notify), notify, watch)


def tune(
    job: JobSource,
    overrides: Overrides = (),
    *,
    detach: bool = False,
    address: str | None = None,
    storage: PathLike | None = None,
    notify: Notify = log_notice,
    watch: Watcher | None = None,
) -> Run:
    """Run a sweep. An override whose value is a space, such as `grid(1, 2)`, goes into `tune.space`."""
    changes = with_spaces(overrides)
    if load_job(job, changes).job.tune is None:
        raise InputError(
            "There is nothing to tune. Add a space, as in 'optimizer.lr=grid(1e-3, 3e-3)', or a tune section."
        )
    if detach:
        return submit(job, changes, address=address, storage=storage, notify=notify)
    return run(job, changes, address=address, storage=storage, notify=notify, watch=watch)


def resume(
    run: Run | PathLike,
    overrides: Overrides = (),
    *,
    detach: bool = False,
    new_code: bool = False,
    address: str | None = None,
    storage: PathLike | None = None,
    notify: Notify = log_notice,
    watch: Watcher | None = None,
) -> Run:
    """Go on from the last checkpoint, and follow the run as `run` does unless `detach` is set.

    It runs the user's modules as the run stored them, or with `new_code` as they are now.
    """
    opened = open_run(run, storage=storage)
    with Embedded().in_use():
        submit_again(opened.folder, overrides, address, keep_services=detach, notify=notify, new_code=new_code)
        return opened.refresh() if detach else follow(opened, notify, watch)


def follow(run: Run, notify: Notify, watch: Watcher | None) -> Run:
    interrupts = 0
    while True:
        try:
            if interrupts:
                notify("Stopping now." if interrupts > 1 else "Stopping at a checkpoint. Ctrl-C again stops at once.")
                run.stop(now=interrupts > 1, wait=False, reason="the user interrupted it")
            run.wait(watch=watch)
            break
        except KeyboardInterrupt:
            if (interrupts := interrupts + 1) > 2:
                raise
    if interrupts and run.status == "stopped":
        raise KeyboardInterrupt
    return run.raise_if_failed()

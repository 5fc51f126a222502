"""Check, submit and run a file of several named jobs."""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from raykiln.api.checking import Report, check_job
from raykiln.api.following import drive, using_services, wait_or_stop
from raykiln.api.runs import Run, RunFailed, Watcher
from raykiln.checks.job import located, submitted_job
from raykiln.checks.pipeline import LoadedPipeline
from raykiln.checks.sweep import require_comparable
from raykiln.client.bundle import check_here
from raykiln.client.planning import Action, decide, foresee
from raykiln.client.submission import Notify, submit_again, submit_new
from raykiln.client.target import Target
from raykiln.cluster.environment import missing_secrets
from raykiln.errors import RaykilnError
from raykiln.runs.lookup import open_storage
from raykiln.runs.pins import with_pins
from raykiln.runs.record import Status
from raykiln.runs.references import awaited_runs
from raykiln.spec.files import models_in
from raykiln.tracking.contents import map_texts

_DOING = {"start": "starting", "keep": "keeping", "follow": "following", "resume": "resuming"}


@dataclass(frozen=True)
class PipelineJob:
    name: str
    needs: list[str]
    action: Action
    why: str
    run: Run | None
    """None if it was skipped, or in a report if it is yet to start."""

    def to_json(self) -> dict[str, Any]:
        return {"needs": self.needs, "action": self.action, "why": self.why, "run": self.run and self.run.to_json()}


@dataclass
class Pipeline:
    """A pipeline's jobs, in the order in which they can run. `pipeline["finetune"]` is that job's run."""

    name: str
    jobs: dict[str, PipelineJob] = field(default_factory=dict)

    def __getitem__(self, job: str) -> Run:
        if (run := self.jobs[job].run) is None:
            raise KeyError(f"The job {job} has no run, as {self.jobs[job].why}.")
        return run

    @property
    def runs(self) -> dict[str, Run]:
        return {name: job.run for name, job in self.jobs.items() if job.run}

    @property
    def failure(self) -> Run | None:
        """The first run that failed by itself, and not for want of another job's."""
        runs = self.runs
        done = {name for name, run in runs.items() if run.status == "succeeded"}
        return next(
            (run for name, run in runs.items() if run.status == "failed" and done >= set(self.jobs[name].needs)), None
        )

    @property
    def status(self) -> Status:
        statuses = {job.run and job.run.status for job in self.jobs.values()}
        if statuses & {"queued", "running"}:
            return "running" if "running" in statuses else "queued"
        return "succeeded" if statuses == {"succeeded"} else "failed" if self.failure else "stopped"

    def refresh(self) -> "Pipeline":
        for run in self.runs.values():
            run.refresh()
        return self

    def wait(self, timeout: float | None = None, *, watch: Watcher | None = None) -> "Pipeline":
        """Block until every run has ended. `watch` is called with each while it goes, and once when it has ended."""
        started, going = time.monotonic(), [run for run in self.runs.values() if run.record.active]
        while going:
            for run in going:
                if not run.refresh().record.active:
                    run.ask_why()
                if watch:
                    watch(run)
            if going := [run for run in going if run.record.active]:
                if timeout is not None and time.monotonic() - started >= timeout:
                    raise TimeoutError(f"Pipeline {self.name} is still {self.status} after {timeout:g} s.")
                going[0].pause()
        return self

    def stop(self, *, now: bool = False) -> "Pipeline":
        """Stop every run at a checkpoint. The last goes first, so that none fails for want of an earlier one."""
        for run in reversed(self.runs.values()):
            run.stop(now=now, wait=False)
        return self.wait()

    def to_json(self) -> dict[str, Any]:
        return {
            "pipeline": self.name,
            "status": self.status,
            "jobs": {name: job.to_json() for name, job in self.jobs.items()},
        }


class PipelineFailed(RunFailed):
    """`run` is the first that failed by itself."""

    def __init__(self, pipeline: Pipeline, run: Run) -> None:
        super().__init__(run)
        self.pipeline = pipeline


class PipelineInterrupted(KeyboardInterrupt):
    def __init__(self, pipeline: Pipeline) -> None:
        super().__init__()
        self.pipeline = pipeline


@dataclass(frozen=True)
class PipelineReport:
    """What `check` found of each job, and what `run` would do with it."""

    name: str
    jobs: dict[str, PipelineJob]
    reports: dict[str, Report]

    @property
    def warnings(self) -> tuple[str, ...]:
        return tuple(f"{name}: {each}" for name, report in self.reports.items() for each in report.warnings)

    def to_json(self) -> dict[str, Any]:
        jobs = {name: self.reports[name].to_json() | job.to_json() for name, job in self.jobs.items()}
        return {"pipeline": self.name, "jobs": jobs}


def check_pipeline(loaded: LoadedPipeline, deep: bool, address: str | None, notify: Notify) -> PipelineReport:
    jobs, reports = {}, {}
    for name, decision, runs in foresee(loaded, notify, local=False):
        with loaded.blaming(name):
            report = check_job(loaded.load(name, runs), deep, address, loaded.storage, in_pipeline=True)
        reports[name] = _by_job_names(report, {runs[each]: each for each in loaded.needs[name]})
        run = None if decision.action == "start" else Run(decision.folder)
        jobs[name] = PipelineJob(name, loaded.needs[name], decision.action, decision.why, run)
    return PipelineReport(loaded.name, jobs, reports)


def _by_job_names(report: Report, job_at: dict[str, str]) -> Report:
    """The folder of a run that is yet to start would mean nothing to the reader."""

    def named(text: str) -> str:
        for location in sorted(job_at, key=len, reverse=True):
            text = text.replace(location, job_at[location])
        return text

    models = {key: job_at[each] for key, each in models_in(report.job).items() if each in job_at}
    job = with_pins(report.job, models).model_copy(update={"after": list(map(named, report.job.after))})
    return replace(report, job=job, plan=map_texts(report.plan, named))


def submit_pipeline(loaded: LoadedPipeline, address: str | None, notify: Notify) -> Pipeline:
    _check_all(loaded, Target.choose(address), notify)
    pipeline = Pipeline(loaded.name)
    with _saying_what_goes_on(pipeline, notify):
        for name in loaded.needs:
            _launch(loaded, name, pipeline, address, notify, local=False, keep_services=True)
    return pipeline.refresh()


def run_pipeline(
    loaded: LoadedPipeline, address: str | None, local: bool, notify: Notify, watch: Watcher | None
) -> Pipeline:
    """A job that fails holds up only those that name it."""
    _check_all(loaded, Target.choose(address, local=local), notify)
    pipeline, interrupted = Pipeline(loaded.name), False
    with using_services(local):
        try:
            with _saying_what_goes_on(pipeline, notify):
                for name in loaded.needs:
                    stored_code = _launch(loaded, name, pipeline, address, notify, local=local, keep_services=False)
                    if local:
                        _finish_here(pipeline.jobs[name], stored_code, notify, watch)
        except KeyboardInterrupt:
            interrupted = True
            for name in (name for name in loaded.needs if name not in pipeline.jobs):
                pipeline.jobs[name] = PipelineJob(name, loaded.needs[name], "skip", "the user interrupted it", None)
        if going := [run for run in reversed(pipeline.runs.values()) if run.record.active]:
            interrupted = wait_or_stop(going, lambda: pipeline.wait(watch=watch), notify, int(interrupted))
    if interrupted and pipeline.status != "succeeded":
        raise PipelineInterrupted(pipeline)
    if failure := pipeline.failure:
        raise PipelineFailed(pipeline, failure)
    return pipeline


def _check_all(loaded: LoadedPipeline, target: Target, notify: Notify) -> None:
    """What each submission would refuse, before the first is made."""
    for name, decision, runs in foresee(loaded, notify, target.local):
        if decision.action in ("start", "resume"):
            with loaded.blaming(name), located((each := loaded.load(name, runs)).places):
                each.refuse(missing_secrets(each.job))
                check_here(each, target.place(each.job).workers)
                if decision.action == "start":
                    require_comparable(each.kind, each.job)
                    awaited_runs(each.job)


@contextlib.contextmanager
def _saying_what_goes_on(pipeline: Pipeline, notify: Notify) -> Iterator[None]:
    try:
        yield
    except (RaykilnError, OSError):
        if going := [run.id for run in pipeline.runs.values() if run.record.active]:
            notify(
                f"Not all jobs were submitted. These runs go on, and the same command finds them: {', '.join(going)}."
            )
        raise


def _launch(
    loaded: LoadedPipeline,
    name: str,
    pipeline: Pipeline,
    address: str | None,
    notify: Notify,
    *,
    local: bool,
    keep_services: bool,
) -> bool:
    """Add the job to `pipeline`. Returns whether its run has stored other code than this machine's."""
    needs, runs, stored_code = loaded.needs[name], pipeline.runs, False
    for each in needs:
        if each not in runs or not (runs[each].refresh().record.active or runs[each].status == "succeeded"):
            why = f"{each} {runs[each].status if each in runs else 'was skipped'}"
            pipeline.jobs[name] = PipelineJob(name, needs, "skip", why, None)
            notify(f"{name}: skipped, as {why}.")
            return False
    with loaded.blaming(name):
        decision = decide(loaded, name, {each: str(runs[each].folder.store) for each in needs}, notify, local)
        job, folder = decision.loaded, decision.folder
        notify(f"{name}: {_DOING[decision.action]} run {folder.store.name}, as {decision.why.rstrip('.')}.")
        if decision.action == "start":
            target, storage = Target.choose(address, local=local), open_storage(loaded.storage)
            submit_new(job, target, storage, keep_services=keep_services, notify=notify, run_id=folder.store.name)
            decision.fingerprint.note_in(folder, loaded.name)
        elif decision.action == "resume":
            # A resume refuses another name or experiment, which do not make another run of it.
            before = submitted_job(folder)
            job = replace(job, job=job.job.model_copy(update={"name": before.name, "experiment": before.experiment}))
            stored_code = submit_again(
                folder, (), address, keep_services=keep_services, notify=notify, job=job, local=local
            )
    pipeline.jobs[name] = PipelineJob(name, needs, decision.action, decision.why, Run(folder))
    return stored_code


def _finish_here(job: PipelineJob, stored_code: bool, notify: Notify, watch: Watcher | None) -> None:
    if job.run is None or job.action == "keep":
        return
    _, interrupted = drive(job.run, notify, watch, local=job.action != "follow", stored_code=stored_code)
    if watch:
        watch(job.run)
    if interrupted:  # Also if the run has finished all the same: the next is not to start.
        raise KeyboardInterrupt

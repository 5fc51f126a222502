"""The driver's side of a sweep."""

import json
import logging
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict, replace
from typing import Any

from raykiln.checks.inputs import DataWatch
from raykiln.checks.objective import badness, curve_of, value_of
from raykiln.checks.points import as_written, blame, describe, job_at, planned_points, tune_of
from raykiln.checks.sweep import require_comparable, sweep_objective
from raykiln.cluster.nodes import cluster_nodes
from raykiln.driver.children import Child
from raykiln.driver.sweeps.scheduling import REDUCTION, schedule
from raykiln.driver.sweeps.search import point_number
from raykiln.driver.sweeps.trials import Trial, rank, read_trials, trials_to_resume, write_trials
from raykiln.errors import InputError, Stopped, TrainingError, suggest
from raykiln.plugins.interface import Kind, Objective
from raykiln.queue.scaling import may_scale
from raykiln.runs.folder import JOB_FILE, RunFolder, StopRequest
from raykiln.runs.journal import Journal, Progress, read_metrics
from raykiln.runs.record import Record
from raykiln.spec.job import Job
from raykiln.spec.placement import fits, place, requested

logger = logging.getLogger(__name__)

_MOST_AT_ONCE = 32
_AT_ONCE_ON_DEMAND = 4
"""Each trial's driver is a process on the head."""
_CUT = StopRequest("ASHA stopped it, as it was behind the other trials")
_FAILED = StopRequest("its sweep failed", cleanup=True)


def run(kind: Kind, job: Job, folder: RunFolder, record: Record) -> dict[str, Any]:
    if not read_trials(folder):
        require_comparable(kind, job)
    tune, (objective, _) = tune_of(job), sweep_objective(kind, job)
    fitting = _trials_that_fit(job)
    at_once = fitting if tune.concurrency == "auto" else tune.concurrency
    grace = max(1, (job.total_steps() or 1) // REDUCTION**2) if tune.grace == "auto" else tune.grace
    logger.info("Running %d trials, %d at a time.", tune.points * tune.seeds, at_once)
    with folder.journal(record.attempts[-1].number) as journal:
        with ThreadPoolExecutor(at_once) as pool:
            sweep = _Sweep(job, objective, folder, record, journal, pool, at_once)
            try:
                schedule(sweep, folder, objective, at_once, grace if tune.scheduler == "asha" else None)
            except BaseException:
                folder.request_stop(_FAILED)
                raise
        sweep.raise_faults()
        if sum(trial.outcome is not None for trial in sweep.trials) < tune.points * tune.seeds:
            raise Stopped
        return _conclude(job, objective, folder, sweep.trials, journal)


def _trials_that_fit(job: Job) -> int:
    """Of the smallest trial. The ledger holds back larger ones. A point that can never be placed is refused."""
    nodes, placements, scales = cluster_nodes(), set(), may_scale()
    for point in planned_points(job):
        try:
            trial = job_at(job, point)
            placements.add(requested(trial, nodes)[-1] if scales else place(trial, nodes))
        except InputError as error:
            raise blame(error, point) from None
    fitting = [count for each in placements for count in range(1, _MOST_AT_ONCE + 1) if fits([each] * count, nodes)]
    return max([_AT_ONCE_ON_DEMAND if scales else 1, *fitting])


class _Sweep:
    """Hands Tune every trial in order. One that ended before a resume is only replayed, so that ASHA knows it."""

    def __init__(
        self,
        job: Job,
        objective: Objective,
        folder: RunFolder,
        record: Record,
        journal: Journal,
        pool: ThreadPoolExecutor,
        at_once: int,
    ) -> None:
        self._job, self._objective, self._folder, self._record = job, objective, folder, record
        self._journal, self._pool, self._at_once = journal, pool, at_once
        self._total = tune_of(job).points * tune_of(job).seeds
        self.trials, self._handed = trials_to_resume(folder, objective), 0
        write_trials(folder, self.trials)
        self._data = DataWatch(folder, afresh=all(trial.objective is None for trial in self.trials))
        self._going: dict[int, Future[None]] = {}
        self._cut: set[int] = set()
        self._changing = threading.Lock()
        self._started_at, self._ended_before = time.monotonic(), len(self._ended())
        self._show()

    def start_next(self) -> int | None:
        self.raise_faults()
        if self._handed == self._total or self._folder.stop_request():
            return None
        if sum(not future.done() for future in self._going.values()) >= self._at_once:
            return 0
        self._handed += 1
        if self._handed > len(self.trials):
            self._save(self._new_trial(self._handed))
        if (trial := self.trials[self._handed - 1]).outcome is None:
            self._going[trial.number] = self._pool.submit(self._guarded, trial)
        return trial.number

    def cut_short(self, number: int) -> None:
        self._cut.add(number)

    def raise_faults(self) -> None:
        for future in self._going.values():
            if future.done():
                future.result()

    def _child(self, number: int) -> Child:
        return Child.of(self._folder, self._record, f"trial {number}")

    def _new_trial(self, number: int) -> Trial:
        point, repeat = divmod(number - 1, tune_of(self._job).seeds)
        settings = self.trials[-1].settings if repeat else point_number(self._job, self._objective, point, self.trials)
        seed = settings.get("seed", self._job.seed + repeat)
        return Trial(number, self._child(number).id, point, json.loads(json.dumps(settings)), seed)

    def _guarded(self, trial: Trial) -> None:
        try:
            self._finish(trial)
        except BaseException:
            self._folder.request_stop(_FAILED)
            raise

    def _finish(self, trial: Trial) -> None:
        job = job_at(
            self._job,
            as_written(self._job, trial.settings),
            seed=trial.seed,
            name=f"{self._job.name[:190]}-{trial.number}",
        )
        self._data.require_same(job)
        child = replace(self._child(trial.number), folder=self._folder.beside(trial.id))
        logger.info("Trial %d (%s) starts: %s", trial.number, trial.id, describe(trial.settings))
        state = child.finish(job, lambda: self._folder.stop_request() or (_CUT if trial.number in self._cut else None))
        if (
            state.status != "succeeded"
            and not state.problems
            and self._folder.stop_request()
            and state.reason != _CUT.reason
        ):
            return  # A resume takes it up again.
        metrics = read_metrics(child.folder.metrics)
        value, name = value_of(self._objective, state.result, metrics), self._objective.metric
        if (
            state.result is not None
            and value is None
            and not (curve_of(self._objective, metrics) or name in state.result)
        ):
            # Some metrics depend on the data, such as a surface's drag. Every other trial would lack it too.
            raise InputError.at("tune.metric", f"trial {trial.id} did not report {name!r}. {suggest(name, metrics)}")
        outcome = "failed" if state.status == "succeeded" and value is None else state.status
        logger.info(
            "Trial %d (%s) %s: %s", trial.number, trial.id, outcome, state.reason or f"{self._objective.metric} {value}"
        )
        self._save(replace(trial, outcome=outcome, objective=None if outcome == "failed" else value, metric=name))
        if outcome == "succeeded" and value is not None:
            self._journal.log(trial.number, {f"trial/{self._objective.metric}": value})
        self._show()

    def _save(self, trial: Trial) -> None:
        with self._changing:
            self.trials = [*self.trials[: trial.number - 1], trial, *self.trials[trial.number :]]
            write_trials(self._folder, self.trials)

    def _ended(self) -> list[Trial]:
        return [trial for trial in self.trials if trial.outcome]

    def _show(self) -> None:
        ended = self._ended()
        values = [trial.objective for trial in ended if trial.outcome == "succeeded" and trial.objective is not None]
        shown = (
            {f"best {self._objective.metric}": min(values, key=lambda each: badness(self._objective, each))}
            if values
            else {}
        )
        pace = (time.monotonic() - self._started_at) / new if (new := len(ended) - self._ended_before) else None
        self._journal.set_progress(Progress(len(ended), self._total, pace and pace * (self._total - len(ended)), shown))


def _conclude(
    job: Job, objective: Objective, folder: RunFolder, trials: list[Trial], journal: Journal
) -> dict[str, Any]:
    from raykiln.driver.sweeps.pictures import draw_setting

    ranking, step = rank(trials, objective), len(trials)
    if "succeeded" not in ranking[0].outcome:
        first = folder.beside(trials[0].id).state()
        if all(folder.beside(trial.id).state().problems for trial in trials):
            raise InputError(*first.problems)
        raise TrainingError(
            f"no trial succeeded. The first, {first.id}: {first.reason or f'its {objective.metric} is not finite'}"
        )
    best = folder.beside(ranking[0].runs[0])
    journal.log_file(step, "best.yaml", best.store.read(JOB_FILE))
    for key, axis in tune_of(job).axes().items():
        name = "".join(each if each.isalnum() or each in "._-" else "_" for each in key)
        journal.log_picture(step, name, draw_setting(key, axis, trials, objective))
    return {
        f"best_{objective.metric.replace('/', '_')}": ranking[0].mean,
        "objective": {"metric": objective.metric, "mode": objective.mode},
        "best": ranking[0].runs[0],
        "best_job": str(folder.artifacts / "best.yaml"),
        "ranking": [asdict(standing) for standing in ranking],
    }

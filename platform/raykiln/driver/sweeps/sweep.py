"""A sweep: make its trials, run each as a child run, and rank them."""

import contextlib
import json
import logging
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from types import SimpleNamespace
from typing import Any

from raykiln.checks.objective import badness, curve_of, value_of
from raykiln.checks.resuming import DataWatch
from raykiln.checks.sweep import as_written, describe, job_at, require_comparable, sweep_objective, tune_of
from raykiln.driver.backend import Backend
from raykiln.driver.children import Child
from raykiln.driver.sweeps.search import point_number
from raykiln.driver.sweeps.trials import Curve, Trial, draw_setting, rank, read_trials, trials_to_resume, write_trials
from raykiln.errors import InputError, Stopped, TrainingError, suggest
from raykiln.plugins.interface import Kind, Objective
from raykiln.runs.folder import JOB_FILE, RunFolder, StopRequest
from raykiln.runs.journal import Journal, Progress
from raykiln.runs.record import Record
from raykiln.runs.series import read_last_points
from raykiln.spec.job import Job

logger = logging.getLogger(__name__)

REDUCTION = 3
"""ASHA keeps one trial in this many at each rung."""
_CUT = StopRequest("ASHA stopped it, as it was behind the other trials", behind=True)
_FAILED = StopRequest("its sweep failed", cleanup=True)


def run_sweep(kind: Kind, job: Job, folder: RunFolder, record: Record, backend: Backend) -> dict[str, Any]:
    if not read_trials(folder):
        require_comparable(kind, job)
    objective, _ = sweep_objective(kind, job)
    with folder.journal(record.attempts[-1].number) as journal:
        sweep = Sweep(job, objective, folder, record, journal, backend)
        backend.run_trials(sweep)
        if sum(trial.outcome is not None for trial in sweep.trials) < sweep.total:
            raise Stopped
        return _conclude(sweep, journal)


class Sweep:
    """Hands out every trial in order. One that ended before a resume is only replayed, so that ASHA knows it."""

    def __init__(
        self, job: Job, objective: Objective, folder: RunFolder, record: Record, journal: Journal, backend: Backend
    ) -> None:
        self.job, self.objective, self.folder, self._record = job, objective, folder, record
        self._journal, self._backend = journal, backend
        self.total = tune_of(job).points * tune_of(job).seeds
        self.trials, self._handed = trials_to_resume(folder, objective), 0
        write_trials(folder, self.trials)
        self._data = DataWatch(folder, afresh=all(trial.objective is None for trial in self.trials))
        self._changing = threading.Lock()
        self._started_at, self._ended_before = time.monotonic(), len(self._ended())
        self._show()

    def asha(self) -> Any:
        """Ray Tune's scheduler, which needs no cluster, or None if no trial is stopped early."""
        if (tune := tune_of(self.job)).scheduler != "asha":
            return None
        from ray.tune.schedulers import ASHAScheduler

        grace = max(1, (self.job.total_steps() or 1) // REDUCTION**2) if tune.grace == "auto" else tune.grace
        return ASHAScheduler(
            time_attr="step",
            metric="objective",
            mode=self.objective.mode,
            max_t=grace * REDUCTION**20,
            grace_period=grace,
            reduction_factor=REDUCTION,
        )

    def has_next(self) -> bool:
        return self._handed < self.total and not self.folder.stop_request()

    def next_trial(self) -> Trial:
        self._handed += 1
        if self._handed > len(self.trials):
            self._save(self._new_trial(self._handed))
        return self.trials[self._handed - 1]

    def run_trial(self, trial: Trial, is_behind: Callable[[], bool]) -> None:
        with self.ending_trials_on_a_fault():
            self._finish(trial, is_behind)

    @contextlib.contextmanager
    def ending_trials_on_a_fault(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.folder.request_stop(_FAILED)
            raise

    def run_one_by_one(self) -> None:
        """Each trial in the calling thread, in turn."""
        logger.info("Running %d trials, one at a time.", self.total)
        asha = self.asha()
        while self.has_next():
            trial = self.next_trial()
            is_behind = self._judge(asha, trial) if asha else lambda: False
            if trial.outcome is None:
                self.run_trial(trial, is_behind)
            is_behind()  # ASHA learns the rest of its curve.

    def _judge(self, asha: Any, trial: Trial) -> Callable[[], bool]:
        curve = Curve(self.folder.beside(trial.id), self.objective)
        handle, behind = SimpleNamespace(trial_id=trial.id), False
        asha.on_trial_add(None, handle)

        def is_behind() -> bool:
            nonlocal behind
            behind = behind or any(asha.on_trial_result(None, handle, each) == asha.STOP for each in curve.new_points())
            return behind

        return is_behind

    def _child(self, number: int) -> Child:
        return Child.of(self.folder, self._record, f"trial {number}")

    def _new_trial(self, number: int) -> Trial:
        point, repeat = divmod(number - 1, tune_of(self.job).seeds)
        settings = self.trials[-1].settings if repeat else point_number(self.job, self.objective, point, self.trials)
        seed = settings.get("seed", self.job.seed + repeat)
        return Trial(number, self._child(number).id, point, json.loads(json.dumps(settings)), seed)

    def _finish(self, trial: Trial, is_behind: Callable[[], bool]) -> None:
        settings = as_written(self.job, trial.settings)
        job = job_at(self.job, settings, seed=trial.seed, name=f"{self.job.name[:190]}-{trial.number}")
        self._data.require_same(job)
        child = replace(self._child(trial.number), folder=self.folder.beside(trial.id))
        logger.info("Trial %d (%s) starts: %s", trial.number, trial.id, describe(trial.settings))
        state = child.finish(job, self._backend, lambda: self.folder.stop_request() or (_CUT if is_behind() else None))
        was_cut = state.status == "stopped" and (request := child.folder.stop_request()) and request.behind
        if state.status != "succeeded" and not state.problems and self.folder.stop_request() and not was_cut:
            return  # A resume takes it up again.
        metrics = read_last_points(child.folder.metrics)
        value, name = value_of(self.objective, state.result, metrics), self.objective.metric
        reported = value is not None or curve_of(self.objective, metrics) or name in (state.result or {})
        if state.result is not None and not reported:
            # Some metrics depend on the data, such as a surface's drag. Every other trial would lack it too.
            raise InputError.at("tune.metric", f"trial {trial.id} did not report {name!r}. {suggest(name, metrics)}")
        outcome = "failed" if state.status == "succeeded" and value is None else state.status
        logger.info("Trial %d (%s) %s: %s", trial.number, trial.id, outcome, state.reason or f"{name} {value}")
        self._save(replace(trial, outcome=outcome, objective=None if outcome == "failed" else value, metric=name))
        if outcome == "succeeded" and value is not None:
            self._journal.log(trial.number, {f"trial/{self.objective.metric}": value})
        self._show()

    def _save(self, trial: Trial) -> None:
        with self._changing:
            self.trials = [*self.trials[: trial.number - 1], trial, *self.trials[trial.number :]]
            write_trials(self.folder, self.trials)

    def _ended(self) -> list[Trial]:
        return [trial for trial in self.trials if trial.outcome]

    def _show(self) -> None:
        ended = self._ended()
        values = [trial.objective for trial in ended if trial.outcome == "succeeded" and trial.objective is not None]
        best = min(values, key=lambda each: badness(self.objective, each), default=None)
        shown = {} if best is None else {f"best {self.objective.metric}": best}
        pace = (time.monotonic() - self._started_at) / new if (new := len(ended) - self._ended_before) else None
        self._journal.set_progress(Progress(len(ended), self.total, pace and pace * (self.total - len(ended)), shown))


def _conclude(sweep: Sweep, journal: Journal) -> dict[str, Any]:
    objective, folder, trials = sweep.objective, sweep.folder, sweep.trials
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
    for key, axis in tune_of(sweep.job).axes().items():
        name = "".join(each if each.isalnum() or each in "._-" else "_" for each in key)
        journal.log_picture(step, name, draw_setting(key, axis, trials, objective))
    return {
        f"best_{objective.metric.replace('/', '_')}": ranking[0].mean,
        "objective": {"metric": objective.metric, "mode": objective.mode},
        "best": ranking[0].runs[0],
        "best_job": str(folder.artifacts / "best.yaml"),
        "ranking": [asdict(standing) for standing in ranking],
    }

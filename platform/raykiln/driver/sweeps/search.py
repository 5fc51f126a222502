"""Where the next point comes from."""

import contextlib
import statistics
from collections.abc import Sequence
from typing import Any

from raykiln.checks.sweep import DRAWS, Point, drawn_point, job_at, tune_of
from raykiln.driver.sweeps.trials import Trial
from raykiln.errors import InputError
from raykiln.plugins.interface import Objective
from raykiln.spec.job import Job
from raykiln.spec.tune import Axis

_RANDOM_START = 5


def point_number(sweep: Job, objective: Objective, number: int, earlier: Sequence[Trial]) -> Point:
    """It follows from the arguments alone, so a resumed sweep has no search state to restore."""
    if tune_of(sweep).method == "optuna" and (point := _ask_optuna(sweep, objective, number, earlier)):
        return point
    return drawn_point(sweep, number, list({trial.point: trial.settings for trial in earlier}.values()))


def _ask_optuna(sweep: Job, objective: Objective, number: int, earlier: Sequence[Trial]) -> Point | None:
    import optuna
    from optuna.trial import TrialState, create_trial

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    axes = tune_of(sweep).axes()
    space = {key: _distribution(axis) for key, axis in axes.items()}
    sampler = optuna.samplers.TPESampler(seed=(sweep.seed * 1009 + number) % 2**32, n_startup_trials=_RANDOM_START)
    study = optuna.create_study(sampler=sampler, direction="minimize" if objective.mode == "min" else "maximize")
    for point in sorted({trial.point for trial in earlier}):
        own = [trial for trial in earlier if trial.point == point]
        if all(trial.outcome for trial in own):
            values = [trial.objective for trial in own if trial.outcome == "succeeded" and trial.objective is not None]
            given = own[0].settings
            params = {key: given[key] if axis.is_range else axis.values.index(given[key]) for key, axis in axes.items()}
            # A pruned trial counts as worse than any that finished, so the search also leaves where trials fail.
            value = statistics.fmean(values) if len(values) == len(own) else None
            state = TrialState.PRUNED if value is None else TrialState.COMPLETE
            study.add_trial(create_trial(state=state, value=value, params=params, distributions=space))
    for _ in range(DRAWS):
        asked = study.ask(space)
        found = {
            key: asked.params[key] if axis.is_range else axis.values[asked.params[key]] for key, axis in axes.items()
        }
        with contextlib.suppress(InputError):
            if all(found != trial.settings for trial in earlier):
                job_at(sweep, found)
                return found
        study.tell(asked, state=TrialState.PRUNED)
    return None


def _distribution(axis: Axis) -> Any:
    from optuna import distributions

    if not axis.is_range:
        return distributions.CategoricalDistribution(range(len(axis.values)))
    low, high = axis.values
    if axis.form == "randint":
        return distributions.IntDistribution(int(low), int(high) - 1)
    return distributions.FloatDistribution(float(low), float(high), log=axis.form == "loguniform")

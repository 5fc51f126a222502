"""A sweep's points, the job that each makes, and the quick check that refuses what it can before any trial starts."""

import itertools
import json
import random
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from raykiln.checks.objective import Mismatch, find_mismatch, objective_among, objectives_of
from raykiln.errors import InputError, Problem, UnknownKey, suggest
from raykiln.plugins.interface import Kind, Objective, Plan, is_under
from raykiln.spec.document import Document
from raykiln.spec.job import Job
from raykiln.spec.overrides import apply_overrides
from raykiln.spec.tune import Tune
from raykiln.spec.validation import validate

Point = dict[str, Any]

DRAWS = 100
"""Tries at a random point that makes a valid job."""


def listed_jobs(sweep: Job, points: Sequence[Point] = ()) -> Iterator[tuple[Point, Job]]:
    """A job for each value that the space lists, and not for every combination."""
    points = points or planned_points(sweep)
    for key, axis in tune_of(sweep).axes().items():
        for value in () if axis.is_range else axis.values:
            point = next((each for each in points if each[key] == value), None) or complete(sweep, {key: value}, 0)
            yield point, job_at(sweep, point)


def _possible_jobs(sweep: Job) -> list[Job]:
    """They differ in every key in which the trials can, whichever points the search picks."""
    points = planned_points(sweep)
    unplanned = [job for point, job in listed_jobs(sweep, points) if point not in points]
    return [*(job_at(sweep, point) for point in points), *unplanned]


def sweep_objective(kind: Kind, sweep: Job) -> tuple[Objective, Mismatch | None]:
    return objective_among(kind, sweep, _possible_jobs(sweep))


def require_comparable(kind: Kind, job: Job) -> None:
    """For a new job. A sweep that already has trials may finish, whatever it tunes."""
    if not job.tune:
        return
    jobs = _possible_jobs(job)
    objective, mismatch = objective_among(kind, job, jobs)
    # A kind that cannot know its metrics takes the sweep's word for one.
    reported = [objectives_of(kind, each.model_copy(update={"tune": job.tune})) for each in jobs]
    shared = [name for name in objectives_of(kind, job) if all(name in each for each in reported)]
    if objective.metric not in shared:
        raise InputError.at("tune.metric", f"only some trials report {objective.metric}. {suggest('', shared)}")
    if not mismatch:
        return
    fair = [metric for metric in shared if not find_mismatch(kind, jobs, metric)]
    tuned = next((key for key in job.tune.space if is_under(mismatch.key, key) or is_under(key, mismatch.key)), None)
    advice = f"Start a run or a sweep for each value of {tuned or mismatch.key}"
    advice += f", or set tune.metric to one that does: {', '.join(fair)}." if fair else "."
    raise InputError.at(f"tune.space.{tuned}" if tuned else "tune.space", f"{mismatch}. {advice}")


def check_sweep(kind: Kind, sweep: Job) -> Plan:
    tune, points = tune_of(sweep), planned_points(sweep)
    for point, job in listed_jobs(sweep, points):
        try:
            kind.check(job, job.worker_counts()[-1])
        except InputError as error:
            raise blame(error, point) from None

    objective, mismatch = sweep_objective(kind, sweep)
    warnings = [f"The ranking does not tell which trial is best: {mismatch}."] if mismatch else []
    if tune.scheduler == "asha":
        warnings += kind.early_stopping_warnings([job_at(sweep, point) for point in points])
    if tune.trials not in ("auto", tune.points):
        warnings.append(f"tune.trials is {tune.trials}, and the space has only {tune.points} points. Each runs once.")
    seeds = f" ({tune.points} points, {tune.seeds} seeds each)" * (tune.seeds > 1)
    facts = {
        "trials": f"{tune.points * tune.seeds}{seeds}",
        "search": tune.method,
        "scheduler": tune.scheduler,
        "objective": f"{objective.mode} {objective.metric}",
    }
    return Plan(facts, tuple(warnings))


def tune_of(job: Job) -> Tune:
    assert job.tune is not None, "only a sweep gets here"
    return job.tune


def spell(value: Any) -> str:
    """A setting's value as a job file would have it, a float to four digits."""
    if isinstance(value, float):
        return f"{value:.4g}"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def describe(point: Mapping[str, Any]) -> str:
    return ", ".join(f"{key}={spell(value)}" for key, value in point.items())


def job_at(sweep: Job, point: Mapping[str, Any], **others: Any) -> Job:
    # The sweep's time limit is for the whole of it.
    document = Document(sweep.stored_values() | {"tune": None, "time_limit": None})
    apply_overrides(document, {**point, **others})
    try:
        return validate(document, type(sweep))
    except InputError as error:
        raise blame(error, point) from None


def as_written(sweep: Job, point: Mapping[str, Any]) -> Point:
    """A point that was read back from JSON, which forgets a value's spelling and the folder of a relative path."""
    axes = tune_of(sweep).axes()
    return {key: next((each for each in axes[key].values if each == value), value) for key, value in point.items()}


def blame(error: InputError, point: Mapping[str, Any]) -> InputError:
    """`error`, worded as a mistake in the space."""
    problem = error.problems[0]
    key = next((key for key in point if f"{key}.".startswith(f"{problem.key}.")), None)
    if key and isinstance(problem, UnknownKey):
        return InputError.at(f"tune.space.{key}", problem.message)
    cause = Problem(problem.message, problem.key)
    return InputError.at(
        f"tune.space.{key}" if key else "tune.space", f"{describe(point)} makes an invalid job. {cause}"
    )


def complete(sweep: Job, fixed: Point, number: int, taken: Sequence[Point] = ()) -> Point:
    """`fixed`, with the other settings drawn. Draw `number` is the same at every grid point, if it is valid there."""
    axes, chooser = tune_of(sweep).axes(), random.Random(f"{sweep.seed} {number}")
    tries = DRAWS + 10 * len(taken) if set(axes) - set(fixed) else 1
    while True:
        point = {key: fixed[key] if key in fixed else axis.draw(chooser) for key, axis in axes.items()}
        tries -= 1
        try:
            if point not in taken or not tries:
                job_at(sweep, point)
                return point
        except InputError:
            if not tries:
                raise


def drawn_point(sweep: Job, number: int, taken: Sequence[Point]) -> Point:
    """Each random draw is tried at every grid point in turn. No point comes twice, unless none is left."""
    axes = {key: axis.values for key, axis in tune_of(sweep).axes().items() if axis.form == "grid"}
    fixed = [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]
    return complete(sweep, fixed[number % len(fixed)], number // len(fixed), taken)


def planned_points(sweep: Job) -> list[Point]:
    points: list[Point] = []
    for number in range(tune_of(sweep).points):
        points.append(drawn_point(sweep, number, points))
    return points

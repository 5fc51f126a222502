"""The quick check of a sweep. Whatever it can tell is refused before any trial starts."""

from collections.abc import Iterator, Sequence

from raykiln.errors import InputError
from raykiln.kinds import Kind, Plan
from raykiln.spec.job import Job
from raykiln.tuning.objective import objective_of
from raykiln.tuning.points import Point, blame, complete, job_at, planned_points, tune_of


def listed_jobs(sweep: Job, points: Sequence[Point] = ()) -> Iterator[tuple[Point, Job]]:
    """A job for each value that the space lists, and not for every combination."""
    points = points or planned_points(sweep)
    for key, axis in tune_of(sweep).axes().items():
        for value in () if axis.is_range else axis.values:
            point = next((each for each in points if each[key] == value), None) or complete(sweep, {key: value}, 0)
            yield point, job_at(sweep, point)


def check_sweep(kind: Kind, sweep: Job) -> Plan:
    tune, objective = tune_of(sweep), objective_of(kind, sweep)
    points = planned_points(sweep)
    for point, job in listed_jobs(sweep, points):
        try:
            kind.check(job, job.worker_counts()[-1])
        except InputError as error:
            raise blame(error, point) from None

    warnings: list[str] = []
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

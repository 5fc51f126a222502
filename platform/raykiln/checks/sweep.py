"""The quick check of a sweep. Whatever it can tell is refused before any trial starts."""

from collections.abc import Iterator, Sequence

from raykiln.checks.objective import Mismatch, find_mismatch, objective_among, objectives_of
from raykiln.checks.points import Point, blame, complete, job_at, planned_points, tune_of
from raykiln.errors import InputError, suggest
from raykiln.plugins.interface import Kind, Objective, Plan, is_under
from raykiln.spec.job import Job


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
    shared = [name for name in objectives_of(kind, job) if all(name in objectives_of(kind, each) for each in jobs)]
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

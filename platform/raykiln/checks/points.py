"""The points of a sweep, and the job that each makes."""

import itertools
import json
import random
from collections.abc import Mapping, Sequence
from typing import Any

from raykiln.errors import InputError, Problem, UnknownKey
from raykiln.spec.document import Document
from raykiln.spec.job import Job
from raykiln.spec.overrides import apply_overrides
from raykiln.spec.tune import Tune
from raykiln.spec.validation import validate

Point = dict[str, Any]

DRAWS = 100
"""Tries at a random point that makes a valid job."""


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


def grid(tune: Tune) -> list[Point]:
    axes = {key: axis.values for key, axis in tune.axes().items() if axis.form == "grid"}
    return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]


def drawn_point(sweep: Job, number: int, taken: Sequence[Point]) -> Point:
    """Each random draw is tried at every grid point in turn. No point comes twice, unless none is left."""
    fixed = grid(tune_of(sweep))
    return complete(sweep, fixed[number % len(fixed)], number // len(fixed), taken)


def planned_points(sweep: Job) -> list[Point]:
    points: list[Point] = []
    for number in range(tune_of(sweep).points):
        points.append(drawn_point(sweep, number, points))
    return points

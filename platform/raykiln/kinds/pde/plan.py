"""Settle a job's grid and step, check that the step is stable, and read its files. Built-in equations need no torch."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from raykiln import sdk
from raykiln.kinds.pde.derivatives import Grid, without_divergence
from raykiln.kinds.pde.files import MOST_VALUES, Stored, coarsened, read_stored
from raykiln.kinds.pde.problem import Problem
from raykiln.kinds.pde.settings import PdeJob
from raykiln.kinds.pde.stability import longest_micro_step, rounded_down
from raykiln.kinds.pde.starts import STARTS

_MICRO_STEPS, _MOST_MICRO_STEPS, _MARGIN = 4, 64, 0.8
_OFFSETS, _QUICK_BYTES, _MISFIT, _MOST_POINTS = 4, 32 << 20, 0.3, 1 << 24


@dataclass(frozen=True)
class Data:
    problem: Problem
    splits: dict[str, list[np.ndarray]] = field(default_factory=dict)
    """Coarse trajectories, as [time, field, space]. Generated ones are added by the workers."""
    warnings: list[str] = field(default_factory=list)


def per_axis(job: PdeJob, key: str, given: Any, usual: Sequence[Any]) -> tuple[Any, ...]:
    if given != "auto" and len(given) > job.equation.preset.dimensions:
        raise sdk.InputError.at(key, "has two values, and the equation has one dimension. Give one.")
    return tuple(usual if given == "auto" else (given * 2)[: len(usual)])


def fine_problem(job: PdeJob, problem: Problem) -> Problem:
    """The generator's. By default its points include the coarse ones."""
    least, points = job.equation.preset.fine_grid, problem.grid.points
    fine = per_axis(
        job, "data.fine_grid", job.data.fine_grid, [each * max(2, math.ceil(least / each)) for each in points]
    )
    if (np.array(fine) < points).any() or math.prod(fine) > _MOST_POINTS:
        advice = f"Give at least the grid's {list(points)}, and at most {_MOST_POINTS:,} points in all."
        raise sdk.InputError.at("data.fine_grid", f"is {list(fine)}. {advice}")
    return problem.on(fine)


def start_of(job: PdeJob, problem: Problem, *number: int) -> np.ndarray:
    random, grid, fields = np.random.default_rng([job.data.seed, *number]), problem.grid, len(problem.fields)
    if not job.equation.start:
        return STARTS["eddies" if problem.incompressible else job.equation.preset.start](random, grid, fields)
    with _blaming_code("equation.start"):
        found = np.asarray(sdk.import_named(job.equation.start, "equation.start")(random, *grid.coordinates()), float)
        if found.size != fields * grid.size or not np.isfinite(found).all():
            raise ValueError(f"it must give {fields} finite fields shaped like x, and gives {list(found.shape)}")
    return found.reshape(fields, *grid.points)


@contextlib.contextmanager
def _blaming_code(key: str) -> Iterator[None]:
    try:
        yield
    except sdk.InputError:
        raise
    except Exception as error:
        advice = (
            "The fields are torch tensors, so write torch.sin and not numpy.sin."
            if "numpy()" in str(error)
            else "Correct it."
        )
        raise sdk.InputError.at(key, f"raised {type(error).__name__}: {str(error).rstrip('.')}. {advice}") from error


def view_offsets(problem: Problem, fine_points: Sequence[int]) -> list[tuple[int, ...]]:
    """The fine points at which a trajectory's coarse copies start. Each copy is new to the model."""
    axes = zip(fine_points, problem.grid.points, problem.uniform_axes(), strict=True)
    strides = [fine // coarse if is_uniform else 0 for fine, coarse, is_uniform in axes]
    return list(dict.fromkeys(tuple(each * index // _OFFSETS for each in strides) for index in range(_OFFSETS)))


def stable(job: PdeJob, problem: Problem, states: np.ndarray) -> Problem:
    """With its micro steps, which must be stable on `states`."""
    longest, step = longest_micro_step(problem, states), problem.step
    count = _MICRO_STEPS if job.micro_steps == "auto" else job.micro_steps
    needed = math.ceil(step / (_MARGIN * longest))
    if job.micro_steps == job.step == "auto" and needed <= _MOST_MICRO_STEPS:
        count = max(count, needed)
    if step / count > longest:
        found = (
            f"{step:g} in {count} micro steps is unstable on {problem.grid} points, where each may take {longest:.3g}"
        )
        safe = rounded_down(_MARGIN * count * longest)
        shorter = f"snapshots at most {safe:g} apart, a coarser grid, or " if job.data.train else f"step={safe:g}, or "
        raise sdk.InputError.at("step", f"{found}. Try {shorter}micro_steps={needed}.")
    return problem.but(micro_steps=count)


def _files(job: PdeJob) -> list[tuple[str, Path]]:
    """Each with its split. Those to train on come first."""
    splits = ("train", "val", "test")
    return [(split, file) for split in splits for file in sdk.match_files(getattr(job.data, split), f"data.{split}")]


def _read(job: PdeJob, split: str, file: Path, length: Sequence[float] | None) -> Stored:
    equation = job.equation
    fields = equation.preset.fields if equation.name else equation.fields
    with sdk.blaming(f"data.{split}"):
        return read_stored(file, fields, equation.preset.dimensions, job.data, length, "data.")


def _problem(job: PdeJob, first: Stored | None) -> Problem:
    """What the job does not say comes from its first file, or else from the equation."""
    equation, preset = job.equation, job.equation.preset
    length = per_axis(
        job, "equation.length", equation.length, (first and first.length) or [preset.length] * preset.dimensions
    )
    finest = first.values.shape[3:] if first else [math.inf] * preset.dimensions
    usual = [min(round(preset.grid * side / min(length)), most) for side, most in zip(length, finest, strict=True)]
    problem = Problem(
        name=equation.name,
        function=equation.function,
        coefficients=equation.coefficients(),
        fields=preset.fields if equation.name else tuple(equation.fields),
        incompressible=preset.incompressible or equation.incompressible,
        conserved=preset.conserved or equation.conserved,
        grid=Grid(per_axis(job, "grid", job.grid, usual), length, (first and first.origin) or (0,) * len(length)),
        step=((first.dt if first else preset.step) or math.nan) if job.step == "auto" else job.step,
    )
    is_forced = problem.name == "kolmogorov" and problem.coefficients["forcing"]
    if is_forced and abs(math.remainder(length[1], math.pi / 2)) > 0.01:
        raise sdk.InputError.at(
            "equation.length", f"is {length[1]:g} along y, where sin 4y is not periodic. Give 6.28319."
        )
    states = coarsened(first.values[0, :1], problem.grid.points) if first else start_of(job, problem, 0, 0)[None]
    with _blaming_code("equation.function"):
        rates = problem.rates_of(states, problem.grid.classical)
        if not np.isfinite(rates).all():
            raise ValueError("its rates are not finite on the first state")
        longest = longest_micro_step(problem, states)
    if math.isnan(problem.step) and not first:
        change = 0.1 * states.std() / max(rates.std(), 1e-30)
        return problem.but(step=rounded_down(min(change, 4 * _MICRO_STEPS * _MARGIN * longest) or 1))
    return problem


def _misfit(problem: Problem, stored: Stored) -> float:
    """How much of the change between snapshots the equation does not explain, in the longest waves."""
    grid = (fine := problem.on(stored.values.shape[3:]).in_form("conservative")).grid
    times = np.unique(np.linspace(0, stored.values.shape[1] - 2, 8, dtype=int))
    before, after = (stored.values[0, times + each].astype(float) for each in (0, 1))
    rates = np.fft.rfftn(fine.rates_of(before, grid.exact) + fine.rates_of(after, grid.exact), None, grid.axes) / 2
    rates = without_divergence(rates, grid.directions()) if problem.incompressible else rates
    axes = zip(grid.angles(), grid.points, problem.grid.points, strict=True)
    long = np.max([abs(angle) * size / count for angle, size, count in axes], 0) < np.pi / 2
    change = (np.fft.rfftn(after - before, None, grid.axes) / (stored.dt or 1))[..., long]
    return float(np.linalg.norm(change - rates[..., long]) / (np.linalg.norm(change) + 1e-30))


def misfits(problem: Problem, stored: Stored) -> list[str]:
    """A warning, if the file does not follow the equation."""
    misfit = _misfit(problem, stored) if stored.dt and stored.values.shape[1] > 1 else 0
    advice = "Check the coefficients, the length, the time between snapshots, and the order of the axes."
    return [f"The equation misses the changes in {stored.file.name} by {misfit:.0%}. {advice}"] * (misfit > _MISFIT)


def _add(data: Data, split: str, stored: Stored) -> None:
    """A training trajectory is added as a stack of its views."""
    problem, points = data.problem, data.problem.grid.points
    with sdk.blaming(f"data.{split}"):
        stored.require_domain(problem)
        fine = stored.values[:, :: stored.every(problem.step, "data.dt")]
    if split not in data.splits:
        data.warnings.extend(misfits(problem, stored))
    if split == "train":
        offsets = view_offsets(problem, fine.shape[3:])
        coarse = [np.stack([coarsened(trajectory, points, each) for each in offsets]) for trajectory in fine]
    else:
        coarse = [coarsened(trajectory, points) for trajectory in fine]
    data.splits.setdefault(split, []).extend(coarse)


def _held_out(job: PdeJob, data: Data) -> None:
    """The views of one trajectory stay together."""
    groups, share = data.splits["train"], job.data.val_fraction
    if not job.data.val and len(groups) > 1:
        held = sdk.hold_out(len(groups), share)
        data.splits["val"] = [each[0] for each, out in zip(groups, held, strict=True) if out]
        groups = [each for each, out in zip(groups, held, strict=True) if not out]
    elif not job.data.val:
        if (cut := (count := groups[0].shape[1]) - 1 - max(1, round(share * (count - 1)))) < 1:
            raise sdk.InputError.at("data.train", "has one step in all, so none is left to validate on. Give more.")
        data.splits["val"], groups = [groups[0][0, cut:]], [groups[0][:, : cut + 1]]
        data.warnings.append("There is one trajectory, so its end is held out. That says little of other starts.")
    data.splits["train"] = [each for group in groups for each in group]


def settled(job: PdeJob) -> Data:
    given = None if job.equation.length == "auto" else (job.equation.length * 2)[: job.equation.preset.dimensions]
    files = _files(job)
    first = _read(job, *files.pop(0), given) if job.data.train else None
    data = Data(_problem(job, first))
    if first:
        _add(data, "train", first)
    for split, file in files:
        _add(data, split, _read(job, split, file, data.problem.grid.length))
    if first:
        _held_out(job, data)
    starts = [] if first else [np.stack([start_of(job, data.problem, 0, each) for each in range(8)])]
    states = np.concatenate([*starts, *(each for split in data.splits.values() for each in split)])
    return Data(stable(job, data.problem, states), data.splits, data.warnings)


def generated_sizes(job: PdeJob) -> tuple[dict[str, int], int]:
    """The trajectories of each split, and the snapshots of each."""
    counts = {"train": job.equation.preset.trajectories if job.data.trajectories == "auto" else job.data.trajectories}
    counts |= {} if job.data.val else {"val": job.by_dimensions(job.data.val_trajectories, 8, 4)}
    return counts, job.equation.preset.snapshots if job.data.snapshots == "auto" else job.data.snapshots


def _plan(job: PdeJob, data: Data, workers: int) -> sdk.Plan:
    problem = data.problem
    facts = {"grid": str(problem.grid), "step": problem.step, "micro_steps": problem.micro_steps}
    facts |= {
        "train_views" if name == "train" else f"{name}_trajectories": len(each) for name, each in data.splits.items()
    }
    if not job.data.train:
        counts, snapshots = generated_sizes(job)
        facts |= {"fine_grid": str(fine_problem(job, problem).grid), "snapshots": snapshots}
        facts |= {f"{name}_trajectories": each for name, each in counts.items()}
        copies = _OFFSETS * counts["train"] + counts.get("val", 0)
        if copies * snapshots * len(problem.fields) * problem.grid.size > MOST_VALUES:
            raise sdk.InputError.at(
                "data", f"would hold over {MOST_VALUES:,} values. Take fewer trajectories or snapshots."
            )
    return sdk.Plan(facts, tuple(data.warnings), job.model.width * problem.grid.size * job.train.batch // workers)


def quick_plan(job: PdeJob, workers: int) -> sdk.Plan:
    """The user's own code and large files wait for the preflight."""
    files = [file for _, file in _files(job)]
    if job.import_paths() or sum(each.stat().st_size for each in files) > _QUICK_BYTES:
        return sdk.Plan({"files": len(files)} if files else {})
    return _plan(job, settled(job), workers)


def preflight(job: PdeJob, workers: int, cache: sdk.Store) -> sdk.Prepared:
    return sdk.Prepared(_plan(job, data := settled(job), workers), data=data)

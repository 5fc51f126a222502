"""Generate fine trajectories on the job's workers, and keep their coarse copies in the cache."""

import itertools

import numpy as np
import torch

from raykiln import sdk
from raykiln.kinds.pde.files import coarsened
from raykiln.kinds.pde.plan import Data, fine_problem, generated_sizes, stable, start_of, view_offsets
from raykiln.kinds.pde.problem import Problem
from raykiln.kinds.pde.settings import PdeJob
from raykiln.kinds.pde.spectral import Spectral

_UNRESOLVED = 0.01
_GENERATED_FROM = {"equation": True, "data": {"trajectories", "val_trajectories", "snapshots", "fine_grid", "seed"}}


def _unresolved_share(states: np.ndarray, problem: Problem) -> float:
    """Of the fields' variation, what lies in the shortest waves that the solver keeps."""
    spectrum = abs(np.fft.rfftn(states - states.mean(problem.grid.axes, keepdims=True), None, problem.grid.axes))
    short = np.max(np.abs(problem.grid.angles()), axis=0) > 0.55 * np.pi
    return float(np.linalg.norm(spectrum[..., short]) / (np.linalg.norm(spectrum) + 1e-30))


def _generate(
    values: dict[str, object], problem: Problem, split: str, count: int
) -> list[tuple[list[np.ndarray], float]]:
    job = PdeJob.model_validate(values)
    fine, settling, snapshots = fine_problem(job, problem), job.equation.preset.settling, generated_sizes(job)[1]
    offsets = view_offsets(problem, fine.grid.points) if split == "train" else [(0, 0)]

    def trajectory(index: int) -> tuple[list[np.ndarray], float]:
        start = torch.tensor(start_of(job, fine, int(split == "val"), index))[None]
        found, unresolved = [], 0.0
        for state in itertools.islice(Spectral(fine, start).snapshots(settling + snapshots - 1), settling, None):
            if not np.isfinite(snapshot := state.numpy()).all():
                advice = "Check the signs of its terms, or raise data.fine_grid."
                raise sdk.InputError.at(
                    "equation", f"blows up on {fine.grid} points, from the generated start. {advice}"
                )
            found.append([coarsened(snapshot, problem.grid.points, each) for each in offsets])
            unresolved = max(unresolved, _unresolved_share(snapshot, fine))
        return [np.concatenate(each) for each in zip(*found, strict=True)], unresolved

    return sdk.map(trajectory, range(count))


def with_generated(job: PdeJob, data: Data) -> Data:
    values = {"kind": job.kind} | job.model_dump(mode="json", include=_GENERATED_FROM)  # type: ignore[arg-type]
    splits, unresolved, problem = dict(data.splits), 0.0, data.problem.but(micro_steps=1)
    for split, count in generated_sizes(job)[0].items():
        found = sdk.stage(f"{split} trajectories", _generate, values, problem, split, count)
        splits[split] = [each for copies, _ in found for each in copies]
        unresolved = max(unresolved, *(share for _, share in found))
    warning = f"{unresolved:.0%} of a generated state lies in its shortest waves, so it is not the true solution."
    warning += " Raise data.fine_grid."
    states = np.concatenate([each for split in splits.values() for each in split])
    return Data(stable(job, data.problem, states), splits, [warning] * (unresolved > _UNRESOLVED))

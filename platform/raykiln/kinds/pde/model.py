"""A trained MultiPDENet, which rolls out from the starts in a file."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import pydantic
import torch
from torch import Tensor

from raykiln import sdk
from raykiln.kinds.pde.baselines import errors_along, rolled_out
from raykiln.kinds.pde.files import MOST_VALUES, Stored, coarsened, read_stored
from raykiln.kinds.pde.plan import misfits
from raykiln.kinds.pde.problem import Problem
from raykiln.kinds.pde.scores import BLOW_UP, summed_up
from raykiln.kinds.pde.settings import Axis, FileLayout, Learned
from raykiln.kinds.pde.stepper import MultiPDENet

logger = logging.getLogger(__name__)

_POINTS_AT_ONCE = 1 << 16
Names = Annotated[list[sdk.Text], sdk.OneOrMany] | None
Axes = Annotated[list[Axis], sdk.OneOrMany] | None


@dataclass(frozen=True)
class RollOut:
    fields: Sequence[str]
    states: np.ndarray
    """[trajectory, time, field, space], from the start on."""
    lines: Mapping[str, np.ndarray]
    """t, x and y."""
    blow_ups: int
    warnings: Sequence[str]

    def save(self, path: Path) -> None:
        arrays = {**dict(zip(self.fields, np.moveaxis(self.states, 2, 0), strict=True)), **self.lines}
        if path.suffix == ".npy":
            np.save(path, self.states)
        elif path.suffix == ".mat":
            from scipy.io import savemat

            savemat(path, arrays)
        else:
            np.savez(path, **arrays)

    def summary(self) -> dict[str, Any]:
        times = {"from": float(self.lines["t"][0]), "to": float(self.lines["t"][-1])}
        return {"trajectories": len(self.states), "steps": self.states.shape[1] - 1, **times, "blow_ups": self.blow_ups}


class Simulator(sdk.NetworkModel, sdk.FileModel):
    WRITES = (".npz", ".npy", ".mat")

    def build(self, problem: Any, model: Any, scales: Any, ranges: Any, steps: int, layout: Any) -> MultiPDENet:
        """`ranges` has each field's least and greatest training value, and `steps` a validation roll-out's length."""
        self.problem, self.layout, self.steps = Problem.model_validate(problem), FileLayout(**layout), steps
        self.ranges, self.at_once = np.array(ranges), max(1, _POINTS_AT_ONCE // self.problem.grid.size)
        return MultiPDENet(self.problem, scales, **Learned(**model).model_dump())

    @torch.no_grad()
    def roll_out(self, starts: Tensor, steps: int) -> Tensor:
        """From [sample, field, space] on the coarse grid, to the states after them, as [sample, time, field, space]."""
        return torch.cat([self.network(each.to(self.device), steps).cpu() for each in starts.split(self.at_once)])

    def _read(self, file: Path, **given: Any) -> Stored:
        """A file that is laid out like the training files needs no keys. Nor does one that explains itself."""
        problem, grid, own = self.problem, self.problem.grid, {key: each for key, each in given.items() if each}
        arrays = sdk.read_arrays(file, MOST_VALUES)

        def read(layout: FileLayout) -> Stored:
            return read_stored(file, problem.fields, len(grid.points), layout, grid.length, arrays=arrays)

        try:
            stored = read(self.layout.model_copy(update=own))
        except sdk.InputError:
            stored = read(FileLayout(**own))
        stored.require_domain(problem)
        return stored

    def predict(
        self,
        file: Path,
        *,
        steps: Annotated[int, pydantic.Field(ge=1)] | None = None,
        snapshot: int = 0,
        arrays: Names = None,
        axes: Axes = None,
    ) -> RollOut:
        """From one snapshot of each trajectory in the file. -1 is the last."""
        stored, problem, steps = self._read(file, arrays=arrays, axes=axes), self.problem, steps or self.steps
        if stored.guessed_axes and not snapshot:
            time = ",".join(stored.guessed_axes)
            advice = f"Give axes=[{time.replace('time', 'trajectory')}] for the first, or axes=[{time}] for the second."
            found = f"{stored.values.shape[1]} starts, or one trajectory of as many snapshots"
            raise sdk.InputError(f"{file} has no array t, so it may hold {found}. {advice}")
        if not -(count := stored.values.shape[1]) <= snapshot < count:
            raise sdk.InputError.at("snapshot", f"is {snapshot}, and {file} has {count}. Give 0 to {count - 1}, or -1.")
        starts = coarsened(stored.values[:, snapshot], problem.grid.points)
        if starts.size * steps > MOST_VALUES:
            raise sdk.InputError.at(
                "steps", f"would make over {MOST_VALUES:,} values. Roll out in parts, with snapshot=-1."
            )
        states = np.concatenate([starts[:, None], self.roll_out(torch.tensor(starts), steps).numpy()], 1)
        low, high = self.ranges.reshape(2, -1, *[1] * len(problem.grid.points))
        beyond = np.nan_to_num(
            np.maximum(low - states, states - high) / np.maximum(high - low, 1e-6 * np.ptp(self.ranges)), nan=np.inf
        )
        lost = (beyond.reshape(*states.shape[:2], -1).max(2) > BLOW_UP).any(1)
        warnings = ["A start lies well outside the training values, so its roll-out is a guess."] * bool(
            beyond[:, 0].max() > 0.25
        )
        warnings += [f"{lost.sum()} of the {len(lost)} roll-outs blew up."] * bool(lost.any())
        warnings += misfits(problem, stored)
        begin, grid = stored.first_time + snapshot % count * (stored.dt or 0), problem.grid
        lines = {
            name: grid.line(axis) - grid.origin[axis] + each
            for axis, (name, each) in enumerate(zip("xy", stored.origin or grid.origin, strict=False))
        }
        return RollOut(
            problem.fields,
            states,
            {"t": begin + problem.step * np.arange(steps + 1)} | lines,
            int(lost.sum()),
            warnings,
        )

    def evaluate(
        self, files: Sequence[Path], *, dt: sdk.Positive | None = None, arrays: Names = None, axes: Axes = None
    ) -> dict[str, Any]:
        """Whole roll-outs, from each trajectory's first snapshot."""
        errors = []
        for file in files:
            stored = self._read(file, dt=dt, arrays=arrays, axes=axes)
            truths = list(
                coarsened(stored.values[:, :: stored.every(self.problem.step, "dt")], self.problem.grid.points)
            )
            for warning in misfits(self.problem, stored):
                logger.warning("%s", warning)
            errors += errors_along(rolled_out(self.roll_out, truths), truths, self.problem)
        return summed_up(errors)

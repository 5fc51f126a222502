"""A run's policy, acting greedily."""

import functools
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
from gymnasium import spaces

from raykiln.engines.rl.network import Network
from raykiln.engines.tasks.parallel_map import IN_THIS_PROCESS
from raykiln.engines.tasks.saved import Saved, read_model
from raykiln.errors import InputError
from raykiln.kinds.robust_rl.conditions import under
from raykiln.kinds.robust_rl.envs.continuing import GymSystem, greedy
from raykiln.kinds.robust_rl.evaluation import Policy, evaluate
from raykiln.kinds.robust_rl.observations import flattened, require_flat, require_state
from raykiln.kinds.robust_rl.problem import Problem
from raykiln.kinds.robust_rl.settings import RobustJob
from raykiln.kinds.robust_rl.tabular.model import Mdp
from raykiln.plugins.interface import Served
from raykiln.plugins.protocol import Model
from raykiln.runs.folder import RunFolder
from raykiln.spec.values import Labels
from raykiln.storage.store import Store

_EXAMPLES = 8


class Controller(Model):
    EVALUATES_FILES = True

    def __init__(self, job: RobustJob, problem: Problem, policy: Policy) -> None:
        self.job, self.problem, self.policy = job, problem, policy

    @functools.cached_property
    def _system(self) -> GymSystem:
        return GymSystem(self.job.env)

    def act(self, observation: Any) -> Any:
        """From a state's number to an action's, or from a Gymnasium observation to an action in its space."""
        if isinstance(self.policy, Network):
            return self._action(flattened(self._system.env.observation_space, observation))
        return int(self.policy[require_state(observation, 0, len(self.policy))])

    def act_on_flat(self, observation: Any) -> Any:
        """For an observation that Gymnasium's `flatten` has made a vector."""
        return self._action(require_flat(self._system.env.observation_space, observation, "The observation"))

    def predict(self, batch: Any, *, columns: Labels | None = None) -> np.ndarray:
        """The action for each row. `columns` are those of a table that hold the state or the observation, in order."""
        from raykiln.kinds.robust_rl.inputs import observations_in  # They import pandas.
        from raykiln.plugins.batches import row_by_row

        space = self._system.env.observation_space if isinstance(self.policy, Network) else None
        rows = observations_in(batch, space, columns)
        # A batch with a fault is gone through row by row, to name the row.
        return actions if (actions := self._at_once(rows)) is not None else np.array(row_by_row(batch, self._act, rows))

    def _at_once(self, rows: np.ndarray) -> np.ndarray | None:
        if not isinstance(self.policy, Network):
            fits = rows.ndim == 1 and rows.dtype.kind in "iu" and ((rows >= 0) & (rows < len(self.policy))).all()
            return self.policy[rows] if fits else None
        system = self._system
        if not isinstance(space := system.env.observation_space, spaces.Box) or rows.dtype == object:
            return None
        if rows.shape[1:] not in (space.shape, (system.observation_size,)):
            return None
        with np.errstate(over="ignore", invalid="ignore"):
            outputs = self.policy(vectors := rows.reshape(len(rows), system.observation_size).astype(np.float32))
        if not (np.isfinite(vectors).all() and np.isfinite(outputs).all()):
            return None
        return np.array([system.own_action(each) for each in greedy(outputs, system.action_space)])

    def _act(self, row: Any) -> Any:
        flat = isinstance(self.policy, Network) and isinstance(row, np.ndarray | list)
        return self.act_on_flat(row) if flat and len(row) == self._system.observation_size else self.act(row)

    def example(self) -> np.ndarray:
        if not isinstance(self.policy, Network):
            return np.arange(len(self.policy))[:_EXAMPLES]
        env = self._system.env
        seen = (env.reset(seed=seed)[0] for seed in range(_EXAMPLES))
        return np.array([spaces.flatten(env.observation_space, each) for each in seen], dtype=np.float64)

    def _action(self, vector: np.ndarray) -> Any:
        assert isinstance(self.policy, Network)
        with np.errstate(over="ignore", invalid="ignore"):
            outputs = self.policy(vector)
        if not np.isfinite(outputs).all():
            raise InputError(f"The observation has {np.abs(vector).max():g}, on which the policy overflows. Check it.")
        return self._system.own_action(greedy(outputs, self._system.action_space))

    def evaluate(
        self,
        files: Sequence[Path] = (),
        *,
        env: Mapping[str, Any] | None = None,
        uncertainty: Mapping[str, Any] | None = None,
        evaluation: Mapping[str, Any] | None = None,
        seed: int | None = None,
    ) -> dict[str, Any]:
        """Score the policy as the run did, but for these changes to the job. `files` are other finite models."""
        if files:
            changes: dict[str, Any] = {"uncertainty": uncertainty, "evaluation": evaluation, "seed": seed}
            scores = [
                self.evaluate(env={**(env or {}), "mdp": str(Path(each).absolute())}, **changes) for each in files
            ]
            return scores[0] if len(files) == 1 else _least_over(files, scores)
        given = {"env": env, "uncertainty": uncertainty, "evaluation": evaluation, "seed": seed}
        job, problem = under(self.job, self.problem, self.policy, {k: v for k, v in given.items() if v is not None})
        return evaluate(job, problem, self.policy, IN_THIS_PROCESS)

    def save(self, folder: Store) -> None:
        self.saved().write(folder)
        if isinstance(self.policy, np.ndarray):
            folder.write_json("policy.json", self.policy.tolist())

    @classmethod
    def load(cls, folder: Store) -> Self:
        return cls.restore(Saved.read(folder))

    @classmethod
    def restore(cls, saved: Saved) -> Self:
        arrays = saved.arrays
        if "job" not in saved.values:
            raise InputError("The run has not found its policy yet. Resume it, or wait for its end.")
        problem = Problem(Mdp.from_arrays(arrays) if "mdp.rewards" in arrays else None, arrays.get("cost"))
        policy = arrays["policy"] if "policy" in arrays else Network.from_arrays(arrays, "policy")
        return cls(RobustJob.model_validate(saved.values["job"]), problem, policy)

    def saved(self) -> Saved:
        """The model comes along, so that the score does not depend on the user's file staying as it is."""
        arrays = self.policy.arrays("policy") if isinstance(self.policy, Network) else {"policy": self.policy}
        arrays |= self.problem.model.arrays() if self.problem.model else {}
        arrays |= {} if self.problem.cost is None else {"cost": self.problem.cost}
        return Saved({"job": self.job.shareable_values()}, arrays)


def _least_over(files: Sequence[Path], scores: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    names = [name for name in scores[0] if name.endswith("gain")]
    rows = [
        {"file": str(file)} | {name: each[name] for name in names} for file, each in zip(files, scores, strict=True)
    ]
    return {name: min(each[name] for each in scores) for name in names} | {"files": rows}


def load_model(run: RunFolder) -> Controller:
    return Controller.restore(read_model(run))


def serve(controller: Controller) -> Served:
    """For MLflow's registry: states or flat observations in, actions out."""
    example = controller.example()[:1]
    if isinstance(controller.policy, Network):
        act, wanted = controller.act_on_flat, "a flat observation in each row"
    else:
        act, wanted = controller.act, "a list of states"

    def predict(inputs: Any) -> np.ndarray:
        rows, actions = np.asarray(inputs, dtype=None if isinstance(inputs, np.ndarray) else object), []
        if rows.ndim != example.ndim:
            raise InputError(f"The input has the shape {rows.shape}. Give {wanted}, as in {example.shape}.")
        for index, row in enumerate(rows.tolist()):
            try:
                actions.append(act(row))
            except InputError as error:
                raise InputError(f"Row {index}: {error}") from None
        return np.array(actions)

    # The example has made the environment, which imports its simulator.
    return Served(example, predict, extra="mujoco" if "mujoco" in sys.modules else None)

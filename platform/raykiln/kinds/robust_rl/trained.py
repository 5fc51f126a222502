"""A run's policy, acting greedily."""

import functools
import sys
from typing import Any

import numpy as np
from gymnasium import spaces

from raykiln.engines.rl.network import Network
from raykiln.engines.tasks.parallel_map import IN_THIS_PROCESS
from raykiln.engines.tasks.saved import Saved, read_model
from raykiln.errors import InputError
from raykiln.kinds.robust_rl.envs.continuing import GymSystem
from raykiln.kinds.robust_rl.evaluation import Policy, evaluate, greedy
from raykiln.kinds.robust_rl.observations import flattened, require_flat, require_state
from raykiln.kinds.robust_rl.problem import Problem
from raykiln.kinds.robust_rl.settings import RobustJob
from raykiln.kinds.robust_rl.tabular.model import Mdp
from raykiln.plugins.interface import Served
from raykiln.runs.folder import RunFolder
from raykiln.storage.store import Store


class Controller:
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

    def flat_example(self) -> np.ndarray:
        space = self._system.env.observation_space
        return np.array(spaces.flatten(space, self._system.env.reset(seed=0)[0]), dtype=np.float64)

    def _action(self, vector: np.ndarray) -> Any:
        assert isinstance(self.policy, Network)
        with np.errstate(over="ignore", invalid="ignore"):
            outputs = self.policy(vector)
        if not np.isfinite(outputs).all():
            raise InputError(f"The observation has {np.abs(vector).max():g}, on which the policy overflows. Check it.")
        return self._system.own_action(greedy(outputs, self._system.action_space))

    def evaluate(self) -> dict[str, Any]:
        """Score the policy again as the run did."""
        return evaluate(self.job, self.problem, self.policy, IN_THIS_PROCESS)

    def saved(self) -> Saved:
        """The model comes along, so that the score does not depend on the user's file staying as it is."""
        arrays = self.policy.arrays("policy") if isinstance(self.policy, Network) else {"policy": self.policy}
        arrays |= self.problem.model.arrays() if self.problem.model else {}
        arrays |= {} if self.problem.cost is None else {"cost": self.problem.cost}
        return Saved({"job": self.job.shareable_values()}, arrays)


def _controller(saved: Saved) -> Controller:
    arrays = saved.arrays
    if "job" not in saved.values:
        raise InputError("The run has not found its policy yet. Resume it, or wait for its end.")
    problem = Problem(Mdp.from_arrays(arrays) if "mdp.rewards" in arrays else None, arrays.get("cost"))
    policy = arrays["policy"] if "policy" in arrays else Network.from_arrays(arrays, "policy")
    return Controller(RobustJob.model_validate(saved.values["job"]), problem, policy)


def load_model(run: RunFolder) -> Controller:
    return _controller(read_model(run))


def load_export(folder: Store) -> Controller:
    return _controller(Saved.read(folder))


def export(run: RunFolder, target: Store) -> None:
    controller = load_model(run)
    controller.saved().write(target)
    if isinstance(controller.policy, np.ndarray):
        target.write_json("policy.json", controller.policy.tolist())


def serve(controller: Controller) -> Served:
    """For MLflow's registry: states or flat observations in, actions out."""
    if isinstance(controller.policy, Network):
        example, act, wanted = controller.flat_example()[None], controller.act_on_flat, "a flat observation in each row"
    else:
        example, act, wanted = np.zeros(1, dtype=np.int64), controller.act, "a list of states"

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

"""RLlib on whole arrays: env runners that return them, and a learner that takes them.

RLlib's own runner builds an object per episode and runs connectors per step, which costs many times what a small
simulator does. Its random numbers also depend on the worker count, and no checkpoint holds them.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from gymnasium import spaces
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.core.columns import Columns
from ray.rllib.env import INPUT_ENV_SPACES
from ray.rllib.env.env_runner import EnvRunner
from ray.rllib.policy.sample_batch import MultiAgentBatch, SampleBatch

from raykiln.engines.rl.algorithm import learner_of, module_of

Item = TypeVar("Item")


class ArrayRunner(EnvRunner):  # type: ignore[misc]
    """Work is dealt to the runners like cards, so that each item has the same result on any number of them."""

    def share(self, items: Sequence[Item]) -> Sequence[Item]:
        return items[max(0, self.worker_index - 1) :: max(1, self.num_workers)]

    def get_spaces(self) -> dict[str, Any]:
        return dict.fromkeys(
            (INPUT_ENV_SPACES, DEFAULT_MODULE_ID), (self.config.observation_space, self.config.action_space)
        )

    def assert_healthy(self) -> None:
        """There is no environment to lose: one is built where it is first played."""

    def set_state(self, state: Any) -> None:
        """The weights come with each call of `sample`, so they cannot go stale."""


def use_runner(config: AlgorithmConfig, runner: type[ArrayRunner], inputs: int, actions: spaces.Space[Any]) -> None:
    config.environment(observation_space=spaces.Box(-np.inf, np.inf, (inputs,), np.float32), action_space=actions)
    # The runners keep no weights or connector states, so there are none to pass around.
    config.env_runners(env_runner_cls=runner, merge_env_runner_states=False, broadcast_env_runner_states=False)


def on_runners(algorithm: Any, call: Callable[[Any], Any]) -> list[Any]:
    group = algorithm.env_runner_group
    return group.foreach_env_runner(call, local_env_runner=not group.num_remote_env_runners(), healthy_only=False)


def gather(algorithm: Any, call: Callable[[Any], Sequence[Item]]) -> list[Item]:
    """`call` gives a result for each item of a runner's `share`. They come back in the order of the items."""
    shares = on_runners(algorithm, call)
    return [shares[index % len(shares)][index // len(shares)] for index in range(sum(map(len, shares)))]


def tensors(algorithm: Any, columns: Mapping[str, np.ndarray]) -> dict[str, torch.Tensor]:
    device = learner_of(algorithm).device
    return {name: torch.as_tensor(each, device=device) for name, each in columns.items()}


def update(algorithm: Any, columns: Mapping[str, np.ndarray], **options: Any) -> Any:
    batch = SampleBatch(tensors(algorithm, columns))
    return algorithm.learner_group.update(batch=MultiAgentBatch({DEFAULT_MODULE_ID: batch}, len(batch)), **options)


def ppo_config(algorithm: type, lr: float, clip: float, entropy: float) -> PPOConfig:
    return PPOConfig(algo_class=algorithm).training(
        lr=lr,
        clip_param=clip,
        entropy_coeff=entropy,
        use_kl_loss=False,
        kl_coeff=0.0,
        vf_clip_param=float("inf"),  # It clamps the squared error, so a large miss would give no gradient.
    )


def ppo_update(
    algorithm: Any,
    columns: Mapping[str, np.ndarray],
    values: np.ndarray,
    targets: np.ndarray,
    epochs: int,
    minibatch: int,
    random: np.random.Generator,
) -> Any:
    """One round of PPO on decisions that the learner's present policy made, with its critic's `values` of them."""
    module, batch, advantages = module_of(learner_of(algorithm)), tensors(algorithm, columns), targets - values
    with torch.no_grad():
        outputs = module.forward_exploration(batch)[Columns.ACTION_DIST_INPUTS]
        chances = module.get_exploration_action_dist_cls().from_logits(outputs).logp(batch[Columns.ACTIONS])
    columns = {
        **columns,
        Columns.ACTION_DIST_INPUTS: outputs.numpy(force=True),
        Columns.ACTION_LOGP: chances.numpy(force=True),
        Columns.VALUE_TARGETS: targets,
        Columns.ADVANTAGES: (advantages - advantages.mean()) / max(1e-4, advantages.std()),
    }
    # RLlib would shuffle with NumPy's global generator, which a resume does not restore, so the order is set here.
    order = np.concatenate([random.permutation(len(values)) for _ in range(epochs)])
    size = len(values) // max(1, round(len(values) / minibatch))
    shuffled = {name: each[order] for name, each in columns.items()}
    return update(algorithm, shuffled, minibatch_size=size, num_total_minibatches=len(order) // size)


def set_rate(learner: Any, rate: float) -> None:
    """RLlib's own schedules count the steps of one Algorithm, and so would start again at a resume."""
    for group in learner.get_optimizer().param_groups:
        group["lr"] = rate

"""From a job to RLlib's configuration."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.core.rl_module.rl_module import RLModuleSpec

from raykiln.engines.tasks.parallel_map import random_stream
from raykiln.kinds.robust_rl.envs.continuing import FiniteSystem, GymSystem, TrainingEnv
from raykiln.kinds.robust_rl.envs.probe import Scales
from raykiln.kinds.robust_rl.ppo.learner import ActorCritic, RobustLearner
from raykiln.kinds.robust_rl.settings import RobustJob
from raykiln.kinds.robust_rl.tabular.model import Mdp
from raykiln.kinds.robust_rl.tabular.penalties import without_penalties
from raykiln.kinds.robust_rl.tabular.sets import UncertaintySet

_TYPICAL_SPAN = 5.0
"""In reward ranges. Rewards are divided by it, so that the critic's outputs differ by about 1."""


@dataclass(frozen=True)
class Task:
    """All that an env runner needs to make the environment."""

    job: RobustJob
    model: Mdp | None
    scales: Scales

    @classmethod
    def of(cls, job: RobustJob, model: Mdp | None, scales: Scales | None) -> "Task":
        if scales is None:
            assert model is not None
            model = without_penalties(model, UncertaintySet(job.uncertainty.set, job.training_radius))
            mean = float(model.rewards[model.allowed].mean())
            scales = Scales(mean, model.reward_range, np.zeros(model.states), np.ones(model.states))
        return cls(job, model, scales)

    @property
    def reward_unit(self) -> float:
        return _TYPICAL_SPAN * (self.scales.reward_range or 1.0)


class TaskEnv(TrainingEnv):
    def __init__(self, config: Mapping[str, Task]) -> None:
        task = config["task"]
        env, twice = task.job.env, task.job.uncertainty.set == "double-sampling" and task.job.training_radius > 0
        steps = (25 if task.model else 1000) if env.episode_steps == "auto" else env.episode_steps
        system = FiniteSystem(task.model) if task.model else GymSystem(env)
        super().__init__(system, steps, task.scales.reward_mean, task.reward_unit, twice)


def configure(task: Task, discount: float, first_iteration: int, workers: int) -> PPOConfig:
    job, settings, finite = task.job, task.job.learner, task.model is not None
    gae_lambda = (
        (0.0 if finite else min(0.9, job.largest_lambda)) if settings.gae_lambda == "auto" else settings.gae_lambda
    )
    config = PPOConfig().environment(
        TaskEnv, env_config={"task": task}, normalize_actions=False, disable_env_checking=True
    )
    config.debugging(seed=int(random_stream(job.seed, first_iteration).integers(2**30)))
    # Each runner's share of a batch is whole steps of all its environments, and none is sampled in vain.
    fragment = math.ceil(settings.batch / (workers * settings.envs))
    config.env_runners(num_envs_per_env_runner=settings.envs, rollout_fragment_length=fragment)
    sizes = {"hidden": settings.hidden, "forbidden": np.argwhere(~task.model.allowed).tolist() if task.model else []}
    scales = {"mean": task.scales.observation_mean.tolist(), "spread": task.scales.observation_spread.tolist()}
    config.rl_module(rl_module_spec=RLModuleSpec(ActorCritic, model_config=sizes | scales))
    robust = {"set_name": job.uncertainty.set, "radius": job.training_radius, "finite": finite}
    config.learners(learner_class=RobustLearner, learner_config_dict=robust)
    return config.training(
        gamma=discount,
        lambda_=gae_lambda,
        lr=settings.lr,
        train_batch_size_per_learner=fragment * workers * settings.envs,
        minibatch_size=settings.minibatch,
        num_epochs=settings.epochs,
        clip_param=settings.clip,
        use_kl_loss=False,
        kl_coeff=0.0,
        vf_clip_param=float("inf"),  # It clamps the squared error, so a large miss would give no gradient.
    )

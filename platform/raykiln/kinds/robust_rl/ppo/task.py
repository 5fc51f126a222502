"""What PPO is trained on: the job's system, with the scales of its rewards and observations."""

from dataclasses import dataclass

import numpy as np

from raykiln.kinds.robust_rl.envs.continuing import FiniteSystem, GymSystem, System
from raykiln.kinds.robust_rl.envs.probe import Scales
from raykiln.kinds.robust_rl.ranges import point_at
from raykiln.kinds.robust_rl.settings import RobustJob
from raykiln.kinds.robust_rl.tabular.model import Mdp
from raykiln.kinds.robust_rl.tabular.penalties import without_penalties
from raykiln.kinds.robust_rl.tabular.sets import UncertaintySet

_TYPICAL_SPAN = 5.0
"""In reward ranges. Rewards are divided by it, so that the critic's outputs differ by about 1."""


@dataclass(frozen=True)
class Task:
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

    @property
    def draws_twice(self) -> bool:
        return self.job.uncertainty.set == "double-sampling" and self.job.training_radius > 0

    @property
    def gae_lambda(self) -> float:
        usual = 0.0 if self.model else min(0.9, self.job.largest_lambda)
        return usual if self.job.learner.gae_lambda == "auto" else self.job.learner.gae_lambda

    def system(self, place: np.ndarray | None = None) -> System:
        """`place` is one in the ranges that the job trains on."""
        if self.model:
            return FiniteSystem(self.model)
        point = {} if place is None else point_at(place.tolist(), self.job.training_ranges, self.scales.whole)
        return GymSystem(self.job.env, point)

"""From settings to the problem that is solved, and the policy that a learner returns for it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from raykiln.engines.rl.network import Network
from raykiln.errors import InputError
from raykiln.kinds.robust_rl.envs.examples import example
from raykiln.kinds.robust_rl.envs.files import read_cost, read_mdp
from raykiln.kinds.robust_rl.envs.settings import EnvSettings
from raykiln.kinds.robust_rl.settings import Uncertainty
from raykiln.kinds.robust_rl.tabular.iteration import Iterate
from raykiln.kinds.robust_rl.tabular.model import Mdp
from raykiln.kinds.robust_rl.tabular.sets import MOST_WASSERSTEIN_STATES, Transport, UncertaintySet


@dataclass(frozen=True)
class Problem:
    """A finite model with its Wasserstein costs, if it has any; or neither, for a Gymnasium environment."""

    model: Mdp | None = None
    cost: np.ndarray | None = None


@dataclass(frozen=True)
class Learned:
    policy: np.ndarray | Network
    """Each state's action on a finite model. Elsewhere, from an observation to logits or to a mean action."""
    step: int
    report: dict[str, Any] = field(default_factory=dict)
    """The discount, and the bound on the loss."""
    iterate: Iterate | None = None
    """Where the sweeps ended."""
    enough_samples: int | None = None
    """How many would keep that bound within epsilon, if more samples are what it takes."""


def load_mdp(env: EnvSettings, changes: Mapping[str, float] | None = None) -> Mdp:
    return example(env.name, {**env.params, **(changes or {})}).build() if env.name else read_mdp(Path(env.mdp or ""))


def load_cost(uncertainty: Uncertainty, states: int) -> np.ndarray | None:
    if uncertainty.set != "wasserstein":
        return None
    if states > MOST_WASSERSTEIN_STATES:
        limit = f"wasserstein compares every pair of states, and takes up to {MOST_WASSERSTEIN_STATES:,}."
        raise InputError.at("uncertainty.set", f"{limit} This model has {states:,}: use tv.")
    if uncertainty.cost is None:
        return np.abs(np.arange(states) - np.arange(states)[:, None]).astype(np.float64)
    return read_cost(uncertainty.cost, states)


def uncertainty_set(uncertainty: Uncertainty, cost: np.ndarray | None, radius: float | None = None) -> UncertaintySet:
    transport = None if cost is None else Transport(cost)
    return UncertaintySet(uncertainty.set, uncertainty.radius if radius is None else radius, transport)

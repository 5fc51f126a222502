"""From settings to a finite model and its uncertainty set."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from raykiln.errors import InputError
from raykiln.kinds.robust_rl.envs.examples import example
from raykiln.kinds.robust_rl.envs.files import read_cost, read_mdp
from raykiln.kinds.robust_rl.envs.settings import EnvSettings
from raykiln.kinds.robust_rl.settings import Uncertainty
from raykiln.kinds.robust_rl.tabular.model import Mdp
from raykiln.kinds.robust_rl.tabular.sets import UncertaintySet
from raykiln.kinds.robust_rl.tabular.transport import MOST_STATES, Transport


def load_mdp(env: EnvSettings, changes: Mapping[str, float] | None = None) -> Mdp:
    return example(env.name, {**env.params, **(changes or {})}).build() if env.name else read_mdp(Path(env.mdp or ""))


def load_cost(uncertainty: Uncertainty, states: int) -> np.ndarray | None:
    if uncertainty.set != "wasserstein":
        return None
    if states > MOST_STATES:
        advice = f"compares every pair of states, and takes up to {MOST_STATES:,}. This model has {states:,}: use tv."
        raise InputError.at("uncertainty.set", f"wasserstein {advice}")
    if uncertainty.cost is None:
        return np.abs(np.arange(states) - np.arange(states)[:, None]).astype(np.float64)
    return read_cost(uncertainty.cost, states)


def uncertainty_set(uncertainty: Uncertainty, cost: np.ndarray | None, radius: float | None = None) -> UncertaintySet:
    transport = None if cost is None else Transport(cost)
    return UncertaintySet(uncertainty.set, uncertainty.radius if radius is None else radius, transport)

"""What the preflight finds, and the policy that a learner returns."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from raykiln.engines.rl.network import Network
from raykiln.kinds.robust_rl.tabular.iteration import Iterate
from raykiln.kinds.robust_rl.tabular.model import Mdp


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

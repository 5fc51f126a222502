"""A controller in MLflow's registry: states or flat observations in, actions out."""

import numpy as np

from raykiln.engines.rl.network import Network
from raykiln.kinds import Served
from raykiln.kinds.robust_rl.trained import Controller


def serve(controller: Controller) -> Served:
    if isinstance(controller.policy, Network):
        example = np.zeros((1, len(controller.policy.layers[0][0])))
        return Served(example, lambda seen: np.array([controller.act_on_flat(row) for row in seen]))
    return Served(np.zeros(1, dtype=np.int64), lambda states: np.array([controller.act(state) for state in states]))

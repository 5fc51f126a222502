"""A controller in MLflow's registry: states or flat observations in, actions out."""

import sys
from typing import Any

import numpy as np

from raykiln.engines.rl.network import Network
from raykiln.errors import InputError
from raykiln.kinds.robust_rl.trained import Controller
from raykiln.plugins.interface import Served


def serve(controller: Controller) -> Served:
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

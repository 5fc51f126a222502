"""A trained policy: a small network that acts with NumPy alone."""

from dataclasses import dataclass

import numpy as np

from raykiln.kinds.robot.imitate.frames import Observation, View, bounded, turned


@dataclass(frozen=True)
class Policy:
    view: View
    layers: tuple[tuple[np.ndarray, np.ndarray], ...]
    """Each one's weights and biases, with ReLU between them."""

    def act(self, seen: Observation) -> np.ndarray:
        x = self.view.features(seen)
        for weights, biases in self.layers[:-1]:
            x = np.maximum(weights @ x + biases, 0)
        weights, biases = self.layers[-1]
        return bounded(turned(weights @ x + biases, self.view.heading(seen)))

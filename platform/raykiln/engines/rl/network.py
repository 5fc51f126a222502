"""A trained perceptron in NumPy, so that playing a policy needs neither torch nor RLlib."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

ILLEGAL_LOGIT = -1e9
"""Not minus infinity, whose product with a probability of 0 is NaN."""


@dataclass(frozen=True)
class Network:
    layers: tuple[tuple[np.ndarray, np.ndarray], ...]
    """Each layer's weight, [inputs, outputs], and bias. tanh lies between them."""

    def __call__(self, inputs: np.ndarray) -> np.ndarray:
        values = np.asarray(inputs, dtype=np.float32)
        for weight, bias in self.layers[:-1]:
            values = np.tanh(values @ weight + bias)
        weight, bias = self.layers[-1]
        return values @ weight + bias

    def finite(self) -> bool:
        return all(np.isfinite(array).all() for layer in self.layers for array in layer)

    def arrays(self, prefix: str) -> dict[str, np.ndarray]:
        return {
            f"{prefix}.{index}.{name}": array
            for index, layer in enumerate(self.layers)
            for name, array in zip(("weight", "bias"), layer, strict=True)
        }

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray], prefix: str) -> "Network":
        layers: list[tuple[np.ndarray, np.ndarray]] = []
        while f"{(name := f'{prefix}.{len(layers)}')}.weight" in arrays:
            layers.append((arrays[f"{name}.weight"], arrays[f"{name}.bias"]))
        return cls(tuple(layers))


def softmax(logits: np.ndarray) -> np.ndarray:
    weights = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)


def draw(probabilities: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """One column for each row. One of probability 0 is never drawn, whatever the rounding."""
    totals = probabilities.cumsum(axis=1)
    return (totals <= random.random((len(totals), 1)) * totals[:, -1:]).sum(axis=1)

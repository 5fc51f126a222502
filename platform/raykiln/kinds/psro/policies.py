"""The members of a population. Each is played by sampling, in training, payoffs and NashConv alike."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from raykiln.engines.rl.network import ILLEGAL_LOGIT, Network, softmax
from raykiln.errors import InputError
from raykiln.kinds.psro.games.interface import Views


@dataclass(frozen=True)
class Uniform:
    def probabilities(self, views: Views) -> np.ndarray:
        return views.masks / views.masks.sum(axis=1, keepdims=True)


@dataclass(frozen=True)
class Neural:
    network: Network

    def probabilities(self, views: Views) -> np.ndarray:
        return softmax(np.where(views.masks, self.network(views.observations), np.float32(ILLEGAL_LOGIT)))


@dataclass(frozen=True)
class Tabular:
    numbers: Mapping[str, int]
    """Each information state's place in `choices`. A population's members share it."""
    choices: np.ndarray

    def probabilities(self, views: Views) -> np.ndarray:
        try:
            chosen = self.choices[[self.numbers[key] for key in views.keys]]
        except KeyError as error:
            raise InputError(f"The game that was solved has no state {error!s:.200}. Give one of its own.") from None
        return (chosen[:, None] == np.arange(views.masks.shape[1])).astype(np.float64)


Policy = Uniform | Neural | Tabular

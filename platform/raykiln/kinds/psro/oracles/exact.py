"""The best response, from the game tree."""

import numpy as np

from raykiln.kinds.psro.loop import Response
from raykiln.kinds.psro.payoffs import Plans
from raykiln.kinds.psro.policies import Tabular
from raykiln.kinds.psro.state import State

_TREMBLE = 1e-9


class ExactOracle:
    def __init__(self, plans: Plans) -> None:
        self._plans = plans
        self._numbers = [{key: index for index, key in enumerate(side.views.keys)} for side in plans.tree.sides]

    def respond(self, state: State, seat: int, beta: float) -> Response:
        # Where the mixture never goes, every action ties. A trace of random play picks a sound one there.
        mixture = state.mixture(1 - seat) + _TREMBLE * (np.arange(state.iteration + 1) == 0)
        tree, other = self._plans.tree, self._plans.mixed(1 - seat, state.population(1 - seat), mixture)
        return Tabular(self._numbers[seat], tree.sides[seat].best(tree.gains(seat, other))[1]), None

"""Penalties that stand for "never do this". A scale that counted them would hide all the other rewards."""

from dataclasses import replace

import numpy as np

from raykiln.kinds.robust_rl.tabular.iteration import Iterate, iterate
from raykiln.kinds.robust_rl.tabular.model import Mdp
from raykiln.kinds.robust_rl.tabular.sets import UncertaintySet

_GAP = 10.0
"""A penalty lies this many times farther below the usual rewards than those lie apart."""
_WIDE_GAP = 1000.0
_STEPS_AHEAD = 100


def usual_range(model: Mdp) -> float:
    """The rewards' range, without the penalties that a policy can avoid."""
    return float(model.rewards.max()) - _lowest_usual(model, _GAP)


def without_penalties(model: Mdp, uncertainty: UncertaintySet) -> Mdp:
    """For a network, which has only a few digits: a model with the same best policy, and rewards of one size.

    Each action pays, in place of its penalty, the penalties that it adds in the long run to those of the safest action.
    It is forbidden where those are more than the usual rewards could make up for.
    """
    # Under contamination the values span at most the rewards' range over the radius. Other sets have no such bound.
    gap = max(_GAP, 1 / uncertainty.jump) if uncertainty.jump else _WIDE_GAP
    if (lowest := _lowest_usual(model, gap)) == model.rewards[model.allowed].min():
        return model
    penalties = replace(model, rewards=np.minimum(model.rewards - lowest, 0))
    values = iterate(penalties, uncertainty, Iterate(np.zeros(model.states))).iterate.values
    returns = penalties.rewards + uncertainty.worst_but_jump(penalties, values)
    added = returns.max(axis=1, keepdims=True) - returns
    bearable = added <= gap * (model.rewards.max() - lowest)
    return replace(model, rewards=np.where(bearable, np.maximum(model.rewards, lowest) - added, -np.inf))


def _lowest_usual(model: Mdp, gap: float) -> float:
    levels = np.unique(model.rewards[model.allowed])[::-1]
    above_gaps = levels[1:-1][levels[1:-1] - levels[2:] > gap * (levels[0] - levels[1:-1])]
    return float(next((level for level in above_gaps if _can_keep_to(model, model.rewards >= level)), levels[-1]))


def _can_keep_to(model: Mdp, actions: np.ndarray) -> bool:
    """Whether from some state a policy can go on with these actions alone."""
    for _ in range(_STEPS_AHEAD):
        stays = np.logical_and.reduceat(actions.max(axis=1)[model.successors], model.starts[:-1])
        before, actions = actions, actions & stays.reshape(actions.shape)
        if np.array_equal(before, actions):
            break
    return bool(actions.any())

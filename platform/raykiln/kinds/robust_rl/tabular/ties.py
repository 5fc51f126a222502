"""Tell whether all the policies of a finite model have one gain."""

from dataclasses import replace

import numpy as np

from raykiln.kinds.robust_rl.tabular.iteration import Iterate, iterate
from raykiln.kinds.robust_rl.tabular.model import Mdp
from raykiln.kinds.robust_rl.tabular.penalties import usual_range
from raykiln.kinds.robust_rl.tabular.sets import UncertaintySet

_TIE = 1e-9
"""As a share of the rewards' range."""


class _OutOfSweeps(Exception):
    pass


def why_all_tie(model: Mdp, uncertainty: UncertaintySet, most_sweeps: int) -> str | None:
    """None if the best policy gains more than the worst, or if so many sweeps do not tell."""
    highest, allowed = float(model.rewards.max()), model.allowed
    if allowed.sum() == model.states:
        return "each state allows only one action. Give some state a second one."
    if not (scale := usual_range(model)):
        return f"every allowed action pays {highest:g}. Pay more for the outcomes that you want."

    def watch(now: Iterate, excess: float) -> None:
        if now.sweeps >= most_sweeps:
            raise _OutOfSweeps

    def worst_actions(returns: np.ndarray) -> np.ndarray:
        return np.where(allowed, returns, np.inf).argmin(axis=1)

    shifted, start = replace(model, rewards=model.rewards - highest), Iterate(np.zeros(model.states))
    for tolerance in (0.1 * scale, 1e-3 * scale, 0.1 * _TIE * scale):
        try:
            best = iterate(shifted, uncertainty, start, tolerance, watch)
            worst = iterate(shifted, uncertainty, start, tolerance, watch, worst_actions)
        except _OutOfSweeps:
            return None
        if best.least_gain - worst.most_gain > _TIE * scale or not (best.settled and worst.settled):
            return None
    if best.most_gain - worst.least_gain > _TIE * max(scale, abs(best.most_gain) * 1e-4):
        return None
    return (
        f"the best and the worst both gain {highest + best.most_gain:.6g} a step. The gain counts only what is paid "
        "again and again, so if the model has a final state, lead from it back to a start."
    )

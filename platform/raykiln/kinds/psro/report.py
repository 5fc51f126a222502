"""What the report of a `psro` run says."""

from collections.abc import Mapping
from typing import Any

from raykiln.engines.tasks.saved import read_model
from raykiln.sdk import Report, RunFolder, Table

_LEAST_WEIGHT = 1e-6


def report(run: RunFolder, result: Mapping[str, Any]) -> Report:
    exact = result["nash_conv_is"] == "exact"
    mixtures = enumerate(zip(*read_model(run).values["mixtures"], strict=True))
    policies = [
        {"policy of iteration": index, "player 0": weights[0], "player 1": weights[1]}
        for index, weights in mixtures
        if max(weights) >= _LEAST_WEIGHT
    ]
    actions = [
        {"player": seat} | {f"action {action}": chance for action, chance in enumerate(chances)}
        for seat, chances in enumerate(result.get("strategies", ()))
    ]
    unseen = "No better response exists than those that the oracle learned. A weak oracle hides regret."
    return Report(
        f"The players' returns sum to {result['welfare']:.4g}. By changing their own play, they could together gain "
        f"{'' if exact else 'at least '}{result['nash_conv']:.4g}. At an equilibrium that is 0.",
        [
            *[Table("Each action's probability", actions)] * bool(actions),
            Table("The final mixtures", policies, "Policies without weight are left out."),
        ],
        assumptions=[
            *[unseen] * (not exact),
            "Both players keep to this solution. A game may have other equilibria, with other welfare.",
        ],
        together=("value",),
        undrawn=("solver",),
    )

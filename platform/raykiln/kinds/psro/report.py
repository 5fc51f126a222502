"""What the report of a `psro` run says."""

from collections.abc import Mapping
from typing import Any

from raykiln.kinds.psro.regret import NOT_AN_EQUILIBRIUM
from raykiln.sdk import Report, RunFolder, Table, read_model

_LEAST_WEIGHT, _ROUNDING = 1e-6, 1e-12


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
    first, second = result["values"]
    zero_sum = abs(result["welfare"]) <= _ROUNDING * max(1, abs(first))
    missed = (said := result.get("welfare_is", "")) == NOT_AN_EQUILIBRIUM
    advice = "Add iterations, or where responses are learned, raise oracle.steps or try the other oracle.start."
    return Report(
        f"The players expect {first:.4g} and {second:.4g}{f', which is {said}' * (NOT_AN_EQUILIBRIUM in said)}. "
        "By changing their own play, they could together gain "
        f"{'' if exact else 'at least '}{result['nash_conv']:.4g}. At an equilibrium that is 0.",
        [
            *[Table("Each action's probability", actions)] * bool(actions),
            Table("The final mixtures", policies, "Policies without weight are left out."),
        ],
        warnings=[f"This is {NOT_AN_EQUILIBRIUM}, so players would not keep to this welfare. {advice}"] * missed,
        assumptions=[
            *[unseen] * (not exact),
            "Both players keep to this solution. A game may have other equilibria, with other welfare.",
        ],
        together=("value",),
        headlines=["nash_conv", *["welfare"] * (not zero_sum)],
        undrawn=["solver", *["welfare"] * zero_sum],
    )

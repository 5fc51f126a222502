"""A `causal.counterfactual` run's report: a table of what-ifs, and a check of the noises."""

from statistics import NormalDist
from typing import Any

from raykiln import sdk

_MOST_LINES = 8


def report(run: sdk.RunFolder, result: dict[str, Any]) -> sdk.Report:
    found = run.artifacts.read_json("what-if.json")
    lines = {
        name: [(NormalDist().inv_cdf((rank + 0.5) / len(noises)), each) for rank, each in enumerate(noises)]
        for name, noises in list(found["noise"].items())[:_MOST_LINES]
    }
    what_if = "In validation rows. The last column is the share of them that this takes out of the data."
    fit = "Each column's noises in validation rows. Where the model fits, they lie on the diagonal."
    return sdk.Report(
        f"The model takes {', '.join(found['names'])} in this order. When one is set, each later one keeps its rank "
        "among rows with the same causes. For your own rows, give raykiln predict do.COLUMN=VALUE.",
        [
            *([sdk.Table("What if", found["effects"], what_if)] if found["effects"] else []),
            sdk.Chart("The noises", lines, x="normal quantile", y="noise", caption=fit),
        ],
        assumptions=[
            "The order is the causal one. A flow fits any order, so the likelihood cannot confirm it.",
            "No cause of two columns is missing. The seeds' disagreement cannot see one, and is no interval.",
            "Each column rises with its own noise, whatever the earlier ones are.",
        ],
    )

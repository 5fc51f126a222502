"""A `causal.ate` run's report: the estimate or why there is none, the overlap, and the learners."""

from typing import Any

from raykiln import sdk

_AVERAGES = {
    "aipw": "on average over all the rows",
    "att": "on average over the treated rows",
    "plr": "on average over the rows that could have gone either way",
}
_NOTABLE_CLIPPED, _NOTABLE_PULL = 0.01, 0.3
_ASSUMPTIONS = (
    "All that drives both the treatment and the outcome is in the named columns, and none follows the treatment.",
    "One row's treatment does not change another's outcome.",
    "The learners are good enough. The interval leaves out their bias, which few rows and tangled causes make large.",
)
_EMBEDDED = "The embeddings hold all that matters in the text or the images. What they miss still biases the estimate."


def report(run: sdk.RunFolder, result: dict[str, Any]) -> sdk.Report:
    found, warnings = run.artifacts.read_json("diagnostics.json"), []
    alone = f"{result['clipped_share']:.0%} of the rows have next to no counterpart in the other arm"
    if result["estimate"] is None:
        summary = f"There is no estimate, as the treated and the untreated are too unlike: {alone}. "
        if other := next(iter(result["supported_estimators"]), None):
            summary += f"The data can support estimator={other}, the effect {_AVERAGES[other]}."
        else:
            summary += "The columns all but decide the treatment, so no estimator works. Does one follow from it?"
        warnings.append(summary)
    else:
        effect, low, high = map(sdk.show, (result["estimate"], *result["interval"]))
        summary = f"Treatment ({found['treatment']}) changes {found['outcome']} by {effect}, "
        summary += f"{_AVERAGES[found['estimator']]}. The {100 * found['confidence']:g}% interval is {low} to {high}."
        if found["estimator"] == "aipw" and result["clipped_share"] > _NOTABLE_CLIPPED:
            warnings.append(f"The overlap is thin: {alone}. For those, the estimate leans on the outcome's models.")
        if (pull := found["largest_pull"]) > _NOTABLE_PULL:
            warnings.append(f"One row or group gives {pull:.0%} of the variance, so the interval is rough.")
    losses = [{"prediction": name, "chosen": result["learners"][name]} | each for name, each in found["losses"].items()]
    caption = "The chance of treatment, out of fold. An effect can be told only where both arms have rows."
    return sdk.Report(
        summary,
        [
            sdk.Chart("Overlap", found["overlap"], x="propensity", y="share of the arm's rows", caption=caption),
            sdk.Table("The learners' losses", losses, "Out of fold: log loss for the propensity, and else the RMSE."),
        ],
        warnings,
        [*_ASSUMPTIONS, *[_EMBEDDED] * found["embeds"]],
        references=("naive", "regression"),
        headlines=("clipped_share",) if result["estimate"] is None else ("estimate", "standard_error"),
    )

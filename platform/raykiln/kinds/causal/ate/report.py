"""A `causal.ate` run's report: the estimate or why there is none, the overlap, and the learners."""

from typing import Any

from raykiln import sdk

_AVERAGES = {
    "aipw": "on average over all the rows",
    "att": "on average over the treated rows",
    "plr": "on average over the rows that could have gone either way",
}
_NOTABLE_CLIPPED, _NOTABLE_PULL = 0.01, 0.3


def report(run: sdk.RunFolder, result: dict[str, Any]) -> sdk.Report:
    found, estimator = run.artifacts.read_json("diagnostics.json"), result["estimator"]
    names, settings, warnings = found["names"], found["settings"], []
    extreme = f"{result['clipped_share']:.0%} of the rows have a propensity under {settings['clip']:g} or over {1 - settings['clip']:g}"
    if result["estimate"] is None:
        summary = f"There is no estimate, as the treated and the untreated are too unlike: {extreme}."
        if other := next(iter(result["supported_estimators"]), None):
            summary += f" The data can support estimator={other}, the effect {_AVERAGES[other]}."
        else:
            summary += " No estimator is supported, as the columns all but decide the treatment. Check that none follows from it."
        warnings.append(summary)
    else:
        low, high = map(sdk.show, result["interval"])
        summary = f"Treatment ({names['treatment']} = {names['treated']}) changes {names['outcome']} by {sdk.show(result['estimate'])}, "
        summary += f"{_AVERAGES[estimator]}. The {100 * settings['confidence']:g}% interval is {low} to {high}."
        if estimator == "aipw" and result["clipped_share"] > _NOTABLE_CLIPPED:
            warnings.append(f"The overlap is thin: {extreme}. For those, the estimate leans on the outcome's models.")
        if found["largest_pull"] > _NOTABLE_PULL:
            warnings.append(
                f"One row or group makes up {found['largest_pull']:.0%} of the variance, so the interval is rough. Look at rows.parquet."
            )
    losses = [{"prediction": name, "chosen": result["learners"][name]} | each for name, each in found["losses"].items()]
    assumptions = [
        "Everything that drives both the treatment and the outcome is among the named columns, and none follows the treatment.",
        "One row's treatment does not change another's outcome.",
    ]
    embedded = (
        "The embeddings hold all that matters in the text or the images. What they miss still biases the estimate."
    )
    caption = "The chance of treatment, out of fold. An effect can be told only where both arms have rows."
    return sdk.Report(
        summary,
        [
            sdk.Chart("Overlap", found["overlap"], x="propensity", y="share of the arm's rows", caption=caption),
            sdk.Table("The learners' losses", losses, "Out of fold: log loss for the propensity, and else the RMSE."),
        ],
        warnings,
        assumptions + [embedded] * settings["embeds"],
        references=("naive", "regression"),
        headlines=("clipped_share",) if result["estimate"] is None else ("estimate", "standard_error"),
    )

"""A `preferences` run's report: the ranking, and the next pairs."""

from typing import Any

from raykiln import sdk


def report(run: sdk.RunFolder, result: dict[str, Any]) -> sdk.Report:
    found, is_simulated = run.artifacts.read_json("ranking.json"), "regret" in result
    (first, second, *_), unweighted = found["ranking"], result["baselines"]["unweighted"]
    if is_simulated:
        tuned = result["baselines"]["unweighted_tuned"]
        own, same, best = (sdk.show(each["regret"]) for each in (result, unweighted, tuned))
        summary = f"The regret is {own}. Unit weights have {same} with the same beta, and {best} with the best one, "
        summary += f"{result['tuned_beta']:g}. The model and the ranking are those of the first problem."
        if abs(result["regret"] - tuned["regret"]) < 2 * tuned["regret_standard_error"]:
            summary += " The gap to the tuned baseline is within the noise."
    else:
        summary = f"{first['item']} leads, with a reward of {first['reward']:.2f} ± {first['standard_error']:.2f}. "
        summary += f"{second['item']} has {second['reward']:.2f} ± {second['standard_error']:.2f}. "
        summary += "Guessing has a log loss of 0.693."
        if result["log_loss"] == unweighted["log_loss"]:
            summary += " All the weights are 1, so the baseline is the same fit. More corruptions would lower some."
    ranks = [
        (rank, each["reward"], *(each["reward"] + side * each["standard_error"] for side in (-2, 2)))
        for rank, each in enumerate(found["ranking"], start=1)
    ]
    pairs = [{"left": left, "right": right} for left, right in result["next_pairs"]]
    slopes = [
        {"feature": name, "reward": each}
        for name, each in sorted(found["slopes"].items(), key=lambda each: -abs(each[1]))
    ]
    parts = [
        sdk.Table("The ranking", found["ranking"], "A lead of 1 wins 73% of the time. ranking.csv has all."),
        sdk.Table("The next pairs to compare", pairs, "They may hold the best item, and are least certain."),
        sdk.Table("What the reward follows", slopes, "For a number, the reward of one standard deviation more."),
    ]
    warnings = []
    if unasked := [each["item"] for each in found["ranking"] if each.get("comparisons") == 0]:
        warnings.append(
            f"{len(unasked)} of the items, such as {unasked[0]!r}, were never compared. Their ranks are guesses."
        )
    if found["islands"] > 1:
        warnings.append(f"The items fall into {found['islands']} sets that never met. Ranks across them mean nothing.")
    return sdk.Report(
        summary,
        [
            sdk.Chart("The rewards", {"reward": ranks}, x="rank", y="reward ± 2 errors", dots=["reward"]),
            *(each for each in parts if each.rows),
        ],
        warnings,
        assumptions=[
            "One reward explains all the judges, and the answers are independent. Else the errors are too small.",
            "No more answers are false on purpose than corruptions says. A weight measures novelty, not dishonesty.",
            *["A logged file has no guarantee of regret, and its weights depend on the order of its rows."]
            * ("mean_weight" in result),
        ],
        together=["regret"],
    )

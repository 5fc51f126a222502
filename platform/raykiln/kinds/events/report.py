"""An `events` run's report: which types set off which, and how well each arm fits the gaps."""

from typing import Any

import numpy as np

from raykiln import sdk

_ARMS = {
    "poisson": "the Poisson process",
    "hawkes": "the Hawkes process",
    "neural": "the network alone",
    "residual": "Residual TPP",
}
_MOST_LINKS, _MOST_DRAWN, _WEAK = 30, 25, 0.02


def report(run: sdk.RunFolder, result: dict[str, Any]) -> sdk.Report:
    found, served, unit = run.artifacts.read_json("excitation.json"), result["served"], result["time_unit"]
    types, children = found["types"], np.array(found["children"])
    strongest = zip(*np.unravel_index(np.argsort(-children, axis=None)[:_MOST_LINKS], children.shape), strict=True)
    links = [
        {"an event of": types[j], "sets off": types[k], "how many": children[k, j], "mean delay": found["delays"][k][j]}
        for k, j in strongest
        if children[k, j] >= _WEAK
    ]
    summary = f"The model is {_ARMS[served]}. Scores are per event, and the unit of time is {unit}."
    scores = {name: each["val_log_likelihood"] for name, each in result["baselines"].items()}
    if (best := max(scores, key=scores.__getitem__)) != "residual":
        summary += (
            f" On the validation events {_ARMS[best]} beats Residual TPP, by {scores[best] - scores['residual']:.2g}."
        )
    if scores["hawkes"] <= scores["poisson"]:
        summary += " The Hawkes process is no better than Poisson's, so its links may be noise."
    unstable = f"The Hawkes process is explosive: its spectral radius is {result['spectral_radius']:.3g}. "
    unstable += "Rates that drift, or very short sequences, can overstate its links."
    caption = "Validation gaps. An arm that has their lengths right lies on the diagonal."
    strongest_links = sdk.Table("Which types set off which", links, "The Hawkes process's strongest links.")
    parts: list[Any] = [strongest_links] if links else []
    parts += [_matrix(types, children, found["rates"])] if len(types) > 1 else []
    return sdk.Report(
        summary,
        [
            *parts,
            sdk.Chart(
                "The fit of the gaps",
                run.artifacts.read_json("gaps.json"),
                x="predicted share of shorter gaps",
                y="actual share",
                caption=caption,
            ),
        ],
        [unstable] * (result["spectral_radius"] >= 1),
        assumptions=[
            "A link says that one type often follows another. A shared cause, or a busy sequence, gives one too.",
            "No event is missing from the time in which a sequence is watched.",
            "The validation events chose the decays, epochs and arm, so their score flatters those. Give data.test.",
        ],
        references=[served],
    )


def _matrix(types: list[str], children: np.ndarray, rates: list[float]) -> sdk.Picture:
    from matplotlib.figure import Figure

    shown = np.sort(np.argsort(rates)[-_MOST_DRAWN:])
    side, names = 2.5 + 0.25 * len(shown), [types[each][:24] for each in shown]
    axes = (figure := Figure(figsize=(side + 1.2, side), layout="constrained")).add_subplot()
    figure.colorbar(axes.imshow(children[np.ix_(shown, shown)].T, cmap="Blues", vmin=0), label="events set off")
    axes.set_xticks(range(len(shown)), names, rotation=90, parse_math=False)
    axes.set_yticks(range(len(shown)), names, parse_math=False)
    axes.set(xlabel="sets off", ylabel="an event of")
    return sdk.Picture(
        "The excitation matrix", figure, f"Of the {len(shown)} most frequent types. excitation.json has all."
    )

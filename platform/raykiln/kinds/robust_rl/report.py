"""What the report of a `robust-rl` run says."""

from collections.abc import Mapping, Sequence
from typing import Any

from raykiln.sdk import Chart, Report, RunFolder

CURVE_FILE = "evaluation.json"
BASELINE = "not_robust"

Curve = Sequence[Mapping[str, Any]]


def worst_along(curve: Curve, name: str) -> list[tuple[float, float, float]]:
    """For each value of one parameter: that value, the least gain over the other parameters, and its standard error."""
    worst = {point["at"][name]: point for point in sorted(curve, key=lambda point: -point["gain"])}
    return [(value, point["gain"], point.get("standard_error", 0)) for value, point in sorted(worst.items())]


def _chart(curves: Mapping[str, Curve], name: str, among_several: bool) -> Chart:
    series = {
        label: [(value, gain, gain - error, gain + error) for value, gain, error in worst_along(curve, name)]
        for label, curve in curves.items()
    }
    simulated = any("standard_error" in point for curve in curves.values() for point in curve)
    notes = ["The worst over the other parameters."] * among_several + ["The band is one standard error."] * simulated
    return Chart(f"Gain against {name}", series, x=name, y="reward per step", caption=" ".join(notes))


def report(run: RunFolder, result: Mapping[str, Any]) -> Report:
    runs = {"this run": run} | ({BASELINE: run.beside(result["baseline_run"])} if "baseline_run" in result else {})
    curves = {label: each.artifacts.read_json(CURVE_FILE) for label, each in runs.items()}
    names = list(curves["this run"][0]["at"]) if curves["this run"] else []
    summary = f"The policy earns {result['nominal_gain']:.4g} a step on the model as it is"
    assumptions = ["The real system lies inside the uncertainty set. Outside it, nothing is promised."]
    if "robust_gain" in result:
        worst = "dynamics of the uncertainty set" if result["robust_gain_is"] == "exact" else "simulated dynamics"
        summary += f", and {result['robust_gain']:.4g} under the worst {worst}"
    if result.get("robust_gain_is", "exact") != "exact":
        assumptions.append("No dynamics between or beyond the simulated points are worse than they are.")
    return Report(
        f"{summary}.",
        [_chart(curves, name, len(names) > 1) for name in names],
        warnings=[f"The run missed its epsilon: {result['epsilon_missed']}"] if "epsilon_missed" in result else [],
        assumptions=assumptions,
        better={"worst_case_gain": "max"},
        undrawn=("perturbed", "perturbations"),
    )

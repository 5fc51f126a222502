"""A `table.controllable` run's report: the trade-off curve and its band."""

import itertools
from typing import Any

from raykiln import sdk

_MOST_CLASSES, _FEW_ROWS = 12, 30


def report(run: sdk.RunFolder, result: dict[str, Any]) -> sdk.Report:
    certificate = run.artifacts.read_json("certificate.json")
    classes, parts, warnings = certificate["classes"], list[sdk.Chart | sdk.Table](), []
    risks = ("misses", "false_alarms") if classes else ("under", "over")
    for side, group in itertools.groupby(certificate["curve"], key=lambda point: point["side"]):
        points, subject = list(group), f"missing {classes[side]}" if classes else "forecasting too high"
        if not all(points[0][risk] for risk in risks):
            warnings.append(f"{classes[side]!r} has no band: none of the certifying rows is of it, or all are.")
            continue
        if side < _MOST_CLASSES:
            parts += _curve(subject, points, risks, certificate["clipped_at"])
        rising = risks[1] if classes else risks[0]
        if reversals := sum(after[rising][0] < before[rising][0] for before, after in itertools.pairwise(points)):
            warnings.append(
                f"The dial for {subject} goes backward at {reversals} of its steps. Read the report's table."
            )
    if (rows := certificate["rows"]) < _FEW_ROWS:
        warnings.append(f"The band rests on {rows} rows, and so says little. Give more.")
    order = f"an error on {', then on '.join(classes)}" if classes else "a unit too low, then too high"
    summary = f"One model serves every preference, which is the cost of {order}. "
    summary += f"All the bands hold together with a probability of {100 * certificate['confidence']:g}%, "
    summary += f"by {rows:,} rows that had no part in training or choosing it."
    if not result["networks"]:
        summary += " No network clearly beat the linear model on the validation rows, so the dial is that model's."
    return sdk.Report(
        summary,
        parts,
        warnings,
        assumptions=[
            "New rows are drawn as the certifying rows were, each independently. The band says nothing of drift.",
            "The band holds at the listed preferences, not between them. It is void if you choose among runs by it.",
            "The validation rows chose the networks and their epochs, so their score flatters those. Give data.test.",
        ],
    )


def _curve(subject: str, points: list[dict[str, Any]], risks: tuple[str, str], clipped_at: float | None) -> list[Any]:
    def is_beaten(point: dict[str, Any]) -> bool:
        gaps = ([point[risk][0] - other[risk][0] for risk in risks] for other in points)
        return any(min(each) >= 0 and max(each) > 0 for each in gaps)

    series = {risk: [(each["preference"][each["side"]], *each[risk]) for each in points] for risk in risks}
    rows = [
        {"preference": sdk.show(each["preference"])}
        | {risk: "{:.3g} ({:.3g} to {:.3g})".format(*each[risk]) for risk in risks}
        | {"note": "another setting beats it" if is_beaten(each) else None}
        for each in points
    ]
    unit = f"mean amount, each row's clipped at {clipped_at:.3g}" if clipped_at else "rate"
    chart = sdk.Chart(f"The trade-off in {subject}", series, x=f"the share of the costs that is on {subject}", y=unit)
    return [chart, sdk.Table(f"Certified settings for {subject}", rows, "Each risk, with its band.")]

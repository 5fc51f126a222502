"""The objective against one setting."""

from collections.abc import Sequence

from matplotlib.figure import Figure

from raykiln.checks.points import spell
from raykiln.driver.sweeps.trials import Trial
from raykiln.engines.charts import png
from raykiln.plugins.interface import Objective
from raykiln.spec.tune import Axis

_STYLES = {"succeeded": {"color": "C0"}, "stopped": {"facecolors": "none", "edgecolors": "grey"}}


def draw_setting(key: str, axis: Axis, trials: Sequence[Trial], objective: Objective) -> bytes:
    figure = Figure(figsize=(6.5, 4.2), layout="constrained")
    axes = figure.subplots()

    def place(trial: Trial) -> float:
        return float(trial.settings[key] if axis.is_range else axis.values.index(trial.settings[key]))

    for outcome, style in _STYLES.items():
        if points := [
            (place(each), each.objective) for each in trials if each.outcome == outcome and each.objective is not None
        ]:
            across, up = zip(*points, strict=True)
            axes.scatter(across, up, label="stopped early" if outcome == "stopped" else outcome, **style)  # type: ignore[arg-type]
    if failed := [place(trial) for trial in trials if trial.outcome == "failed"]:
        axes.plot(failed, [0.97] * len(failed), "x", color="C3", label="failed", transform=axes.get_xaxis_transform())
    if axis.form == "loguniform":
        axes.set_xscale("log")
    elif not axis.is_range:
        axes.set_xticks(range(len(axis.values)), [spell(value)[-30:] for value in axis.values], parse_math=False)
        axes.set_xlim(-0.5, len(axis.values) - 0.5)
    axes.set_xlabel(key, parse_math=False)
    axes.set_ylabel(
        f"{objective.metric} ({'lower' if objective.mode == 'min' else 'higher'} is better)", parse_math=False
    )
    axes.grid(alpha=0.3)
    axes.legend()
    return png(figure)

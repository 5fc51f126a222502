"""Runs side by side: the settings that differ, the results over seeds, and the steps to a common level."""

import json
import math
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from raykiln.api.runs import Run, open_run
from raykiln.errors import InputError
from raykiln.kinds import Objective, load_kind
from raykiln.runs.storage import PathLike
from raykiln.spec.job import flatten
from raykiln.spec.validation import validate
from raykiln.terminal import show, show_spread
from raykiln.tuning.checks import sweep_objective
from raykiln.tuning.objective import Curve, badness, curve_of
from raykiln.tuning.points import spell

_NOT_SETTINGS = ("name", "seed")


@dataclass(frozen=True)
class Group:
    """Runs that differ only in their seed, and that ended alike."""

    runs: list[Run]
    settings: dict[str, Any]
    """Those that differ between the groups."""
    results: dict[str, dict[str, Any]]
    """Each numeric result's `mean`, and its `spread`: the standard deviation over the runs."""
    curves: dict[str, Curve]
    """Each metric's mean, at the steps that all the runs logged."""

    @property
    def name(self) -> str:
        return self.runs[0].name + f" and {len(self.runs) - 1} more" * (len(self.runs) > 1)


@dataclass(frozen=True)
class Comparison:
    groups: list[Group]
    objective: Objective | None
    """The sweep's or else the kind's own, if all the runs are of one kind."""

    def common_level(self) -> float | None:
        """The best value of the objective that every group reached. Those that were cut short do not lower it."""
        if (objective := self.objective) is None:
            return None
        whole = [group for group in self.groups if group.runs[0].status == "succeeded"] or self.groups
        curves = [curve for group in whole if len(curve := curve_of(objective, group.curves)) > 1]
        worst = max((min(badness(objective, value) for _, value in curve) for curve in curves), default=None)
        return None if worst is None else badness(objective, worst)

    def steps_to(self, level: float | None, group: Group) -> int | None:
        if level is None or (objective := self.objective) is None:
            return None
        curve = curve_of(objective, group.curves)
        return next((step for step, value in curve if badness(objective, value) <= badness(objective, level)), None)

    def to_json(self) -> dict[str, Any]:
        level = self.common_level()
        rows = [
            {
                "name": group.name,
                "runs": [run.id for run in group.runs],
                "status": group.runs[0].status,
                "settings": group.settings,
                "results": group.results,
                "steps_to_common_level": self.steps_to(level, group),
            }
            for group in self.groups
        ]
        return {"metric": self.objective and self.objective.metric, "common_level": level, "rows": rows}

    def table(self) -> list[list[str]]:
        """With its header first."""
        level, results = self.common_level(), _names(group.results for group in self.groups)
        header = ["name", "runs", "status", *self.groups[0].settings, *results]
        rows = [
            header
            + ([f"steps to {self.objective.metric} {show(level)}"] if self.objective and level is not None else [])
        ]
        for group in self.groups:
            row = [group.name, " ".join(run.id for run in group.runs), group.runs[0].status]
            row += ["-" if value is None else spell(value) for value in group.settings.values()]
            row += [show_spread(**group.results[name]) if name in group.results else "-" for name in results]
            rows.append(row + ([] if level is None else [show(self.steps_to(level, group))]))
        return rows

    def html(self) -> str:
        """One page that needs no other file and runs no script."""
        from raykiln.api.comparison_page import render

        return render(
            self.table(), [group.curves for group in self.groups], self.objective.metric if self.objective else None
        )


def compare(*runs: Run | PathLike, storage: PathLike | None = None) -> Comparison:
    """A sweep stands for its trials."""
    opened = [open_run(run, storage=storage) for run in runs]
    members = {
        each.dir: each for run in opened for each in ([own for _, own in run.trials()] if run.record.sweep else [run])
    }
    if not members:
        raise InputError("There is nothing to compare. Name runs, or a sweep whose trials have started.")
    alike: dict[str, tuple[dict[str, Any], list[Run]]] = {}
    for run in members.values():
        settings = {key: value for key, value in flatten(run.folder.job_document().values) if key not in _NOT_SETTINGS}
        alike.setdefault(json.dumps([run.status, settings], sort_keys=True), (settings, []))[1].append(run)
    everyone = [settings for settings, _ in alike.values()]
    differing = [key for key in _names(everyone) if any(each.get(key) != everyone[0].get(key) for each in everyone)]
    groups = [
        Group(own, {key: settings.get(key) for key in differing}, _results(own), _curves(own))
        for settings, own in alike.values()
    ]
    return Comparison(groups, _objective(opened))


def _objective(runs: Sequence[Run]) -> Objective | None:
    if len({run.record.entry for run in runs}) > 1:
        return None
    try:
        kind = load_kind(runs[0].record.entry)
    except InputError:  # The kind's package is not installed here.
        return None
    return (
        sweep_objective(kind, validate(runs[0].folder.job_document(), kind.job))[0]
        if runs[0].record.sweep
        else kind.objective
    )


def _names(mappings: Iterable[Iterable[str]]) -> list[str]:
    return list(dict.fromkeys(name for mapping in mappings for name in mapping))


def _results(runs: Sequence[Run]) -> dict[str, dict[str, Any]]:
    results, summary = [run.record.result or {} for run in runs], {}
    for name in _names(results):
        if values := [
            each[name] for each in results if type(each.get(name)) in (int, float) and math.isfinite(each[name])
        ]:
            summary[name] = {
                "mean": statistics.mean(values),
                "spread": statistics.stdev(values) if len(values) > 1 else None,
            }
    return summary


def _curves(runs: Sequence[Run]) -> dict[str, Curve]:
    metrics, curves = [run.metrics() for run in runs], dict[str, Curve]()
    for name in _names(metrics):
        by_step = [{step: value for step, value in each.get(name, ()) if math.isfinite(value)} for each in metrics]
        steps = sorted(set(by_step[0]).intersection(*by_step[1:]))
        curves[name] = [(step, statistics.fmean(each[step] for each in by_step)) for step in steps]
    return curves

"""Runs side by side: the settings that differ, the results over seeds, and the steps to a common level."""

import base64
import io
import itertools
import math
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from raykiln.api.comparison_curves import mean_curves
from raykiln.api.comparison_rows import LeftOut, Member, data_of, into_rows, read_other_data, trials_of
from raykiln.api.runs import Run, open_run
from raykiln.checks.objective import Curve, badness, curve_of, differing_keys, objective_among
from raykiln.checks.sweep import describe, spell
from raykiln.errors import InputError
from raykiln.plugins.interface import Objective, load_kind
from raykiln.runs.lookup import PathLike
from raykiln.runs.series import Series
from raykiln.spec.job import Job
from raykiln.terminal import show, show_spread

_PAGE = Path(__file__).with_name("comparison.html.jinja")


@dataclass(frozen=True)
class Group:
    """Runs that differ only in their seed, and that ended alike."""

    runs: list[Run]
    settings: dict[str, Any]
    """Those that differ between the groups."""
    results: dict[str, dict[str, Any]]
    """Each numeric result's `mean`, and its `spread`: the standard deviation over the runs."""
    curves: dict[str, Curve]
    """Each metric's mean, at the steps that all the runs logged. A long one is thinned, and keeps its extremes."""
    origin: dict[str, str | None]
    """Those of `data`, `code`, `raykiln` and `forked_from` that differ between the groups."""

    @property
    def name(self) -> str:
        return self.runs[0].name + f" and {len(self.runs) - 1} more" * (len(self.runs) > 1)


@dataclass(frozen=True)
class Comparison:
    groups: list[Group]
    objective: Objective | None
    """The sweep's or else the kind's own, if all the runs are of one kind."""
    incomparable: str | None
    """Why the objective does not mean the same in every group."""
    left_out: list[LeftOut]
    _bests: Series = field(repr=False, compare=False)
    """For each group, every point at which the objective got better."""

    def notes(self) -> list[str]:
        """What a reader of the table must know."""
        warning = [f"The results cannot be ranked: {self.incomparable}."] if self.incomparable else []
        return [*warning, *map(_describe, self.left_out)]

    def common_level(self) -> float | None:
        """The best value of the objective that every group reached. Those that were cut short do not lower it."""
        if (objective := self.objective) is None or self.incomparable:
            return None
        whole = [group for group in self.groups if group.runs[0].status == "succeeded"] or self.groups
        curves = [curve for group in whole if len(curve := curve_of(objective, group.curves)) > 1]
        worst = max((min(badness(objective, value) for _, value in curve) for curve in curves), default=None)
        return None if worst is None else badness(objective, worst)

    def steps_to(self, level: float | None, group: Group) -> int | None:
        if level is None or (objective := self.objective) is None:
            return None
        bests = self._bests.get(str(group.runs[0].dir), ())
        return next((step for step, value in bests if badness(objective, value) <= badness(objective, level)), None)

    def to_json(self) -> dict[str, Any]:
        level = self.common_level()
        rows = [
            {
                "name": group.name,
                "runs": [run.id for run in group.runs],
                "status": group.runs[0].status,
                "settings": group.settings,
                "origin": group.origin,
                "results": group.results,
                "steps_to_common_level": self.steps_to(level, group),
            }
            for group in self.groups
        ]
        return {
            "metric": self.objective and self.objective.metric,
            "common_level": level,
            "incomparable": self.incomparable,
            "rows": rows,
            "left_out": [asdict(each) for each in self.left_out],
        }

    def table(self) -> list[list[str]]:
        """With its header first."""
        level, results = self.common_level(), _names(group.results for group in self.groups)
        header = ["name", "runs", "status", *self.groups[0].origin, *self.groups[0].settings, *results]
        if self.objective and level is not None:
            header.append(f"steps to {self.objective.metric} {show(level)}")
        rows = [header]
        for group in self.groups:
            row = [group.name, " ".join(run.id for run in group.runs), group.runs[0].status]
            differing = (*group.origin.values(), *group.settings.values())
            row += ["-" if value is None else spell(value) for value in differing]
            row += [show_spread(**group.results[name]) if name in group.results else "-" for name in results]
            rows.append(row + ([] if level is None else [show(self.steps_to(level, group))]))
        return rows

    def html(self) -> str:
        """One page that needs no other file and runs no script. None of the user's text enters a chart."""
        from jinja2 import Template
        from matplotlib.colors import TABLEAU_COLORS

        lines = itertools.product(("solid", "dashed", "dotted"), TABLEAU_COLORS.values())
        styles = [(str(colour), dashes) for (dashes, colour), _ in zip(itertools.cycle(lines), self.groups)]
        names = {name for group in self.groups for name, curve in group.curves.items() if len(curve) > 1}
        first = self.objective and self.objective.metric
        charts = {
            name: _chart([group.curves.get(name, ()) for group in self.groups], styles)
            for name in sorted(names, key=lambda name: (name != first, "loss" not in name, name))
        }
        header, *rows = self.table()
        page = Template(_PAGE.read_text(encoding="utf-8"), autoescape=True, keep_trailing_newline=True)
        return page.render(header=header, rows=zip(styles, rows, strict=True), notes=self.notes(), charts=charts)


def compare(*runs: Run | PathLike, storage: PathLike | None = None) -> Comparison:
    """A sweep stands for its trials."""
    opened = list({run.dir: run for run in (open_run(each, storage=storage) for each in runs)}.values())
    found = [trials_of(run) if run.record.sweep else ([Member.of(run)], []) for run in opened]
    left_out = [each for _, own in found for each in own]
    if not (rows := into_rows([each for own, _ in found for each in own])):
        advice = "There is nothing to compare. Name runs, or a sweep whose trials have started."
        raise InputError(advice, *map(_describe, left_out))
    origins = [{"data": data_of(row), **row[0].origin} for row in rows]
    keys, sources = differing_keys(row[0].settings for row in rows), differing_keys(origins)
    sweep = next((Member.of(run).job for run in opened if run.record.sweep), None)
    objective, incomparable = _objective([row[0] for row in rows], sweep)
    groups, bests = [], Series()
    for row, origin in zip(rows, origins, strict=True):
        seeds, settings = [each.run for each in row], {key: row[0].settings.get(key) for key in keys}
        curves = mean_curves(seeds, objective, bests)
        groups.append(Group(seeds, settings, _results(seeds), curves, {key: origin[key] for key in sources}))
    return Comparison(groups, objective, incomparable, left_out, bests)


def _objective(rows: Sequence[Member], sweep: Job | None) -> tuple[Objective | None, str | None]:
    """And why it cannot be compared between the rows."""
    jobs = [each.job for each in rows if each.job]
    if len({each.run.record.entry for each in rows}) > 1 or len(jobs) < len(rows):
        return None, None
    kind = load_kind(rows[0].run.record.entry)
    if kind.objective_of(asking := sweep if isinstance(sweep, kind.job) else jobs[0]) is None:
        return None, None
    objective, mismatch = objective_among(kind, asking, jobs)
    if mismatch:
        return objective, str(mismatch)
    if len({each.origin["code"] for each in rows}) > 1:
        return objective, f"the runs' own code differs, and may change what {objective.metric} measures"
    for one, other in itertools.combinations(rows, 2):
        if read_other_data(one, other):
            return objective, f"runs {one.run.id} and {other.run.id} read different data"
    return objective, None


def _describe(left_out: LeftOut) -> str:
    if left_out.run is None:
        return f"Sweep {left_out.sweep} shows no trial: {left_out.reason}."
    trial = f"Trial {left_out.trial} of sweep {left_out.sweep} ({left_out.run}, {describe(left_out.settings)})"
    return f"{trial} is left out: {left_out.reason}."


def _names(mappings: Iterable[Iterable[str]]) -> list[str]:
    return list(dict.fromkeys(name for mapping in mappings for name in mapping))


def _results(runs: Sequence[Run]) -> dict[str, dict[str, Any]]:
    results, summary = [run.record.result or {} for run in runs], {}
    for name in _names(results):
        numbers = [each[name] for each in results if type(each.get(name)) in (int, float)]
        if values := list(filter(math.isfinite, numbers)):
            spread = statistics.stdev(values) if len(values) > 1 else None
            summary[name] = {"mean": statistics.mean(values), "spread": spread}
    return summary


def _chart(curves: Sequence[Curve], styles: Sequence[tuple[str, str]]) -> str:
    """An SVG, in base 64."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(5, 3.2), layout="constrained")
    axes = figure.subplots()
    for curve, (colour, dashes) in zip(curves, styles, strict=True):
        if curve:
            axes.plot(*zip(*curve, strict=True), color=colour, linestyle=dashes, marker="." if len(curve) < 30 else "")
    axes.set_xlabel("step")
    axes.grid(alpha=0.3)
    figure.savefig(buffer := io.BytesIO(), format="svg", metadata={"Date": None})
    return base64.b64encode(buffer.getvalue()).decode()

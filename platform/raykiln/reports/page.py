"""Write a finished run's report: one HTML file with no script, which asks for no other file."""

import base64
import functools
import json
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from raykiln.reports.baselines import baselines_in, compare, verdicts
from raykiln.reports.drawing import draw
from raykiln.reports.history import History
from raykiln.reports.parts import Chart, Part, Picture, Report, Table
from raykiln.runs.folder import RunFolder
from raykiln.runs.record import Record
from raykiln.spec.job import flatten
from raykiln.terminal import printable, show, show_duration
from raykiln.tracking.contents import Withheld, params_of, unused_keys

REPORT_FILE = "report.html"

_MOST_CHARTS, _MOST_LOGGED, _MOST_ROWS, _MOST_CHARACTERS, _MOST_HEADLINES = 48, 12, 200, 20_000, 4
_COSTS = ("_per_second", "_seconds", "_mib")
"""They say as much of the machine as of the method."""


def write_page(
    folder: RunFolder,
    record: Record,
    result: Mapping[str, Any],
    report: Report,
    objectives: Mapping[str, str],
    mask: Callable[[str], str],
) -> None:
    """`objectives` has `min` or `max` for each metric that can rank the run, the chief one first."""
    from markupsafe import Markup

    withheld, history, job = Withheld.of(folder), History(folder), folder.job_document().values

    def clean(value: Any) -> Any:
        """Every value on the page passes here, before it is escaped. A cut comes last, as it could split a secret."""
        if isinstance(value, Markup) or not isinstance(value, str):
            return value
        text = printable(withheld.from_log(mask(value)))
        return text if len(text) <= _MOST_CHARACTERS else f"{text[:_MOST_CHARACTERS]}… (cut short)"

    comparisons, baselines = compare(result, {**objectives, **report.better}, report.references), baselines_in(result)
    figures = {name: value for name, value in result.items() if not (name == "baselines" and baselines)}
    leading = report.headlines or [*objectives, *report.better, *(each.metric for each in comparisons)]
    charts = history.charts(report, next(iter(objectives), ""), "trial" if record.sweep else "step")
    logged = [each for _, each in zip(range(_MOST_LOGGED), history.newest(report), strict=False)]
    settings = params_of(job, unused_keys(record.entry, job))
    page = _template().render(
        clean=clean,
        record=record,
        facts=_facts(record),
        report=report,
        headlines=_headlines(figures, leading),
        figures=figures,
        comparisons=comparisons,
        baselines=list(baselines),
        verdicts=verdicts(each for each in comparisons if not each.metric.endswith(_COSTS)),
        children=[] if record.sweep else [each.record() for each in folder.own_children()],
        inputs={each.key: str(each) for each in record.inputs},
        warnings=list(dict.fromkeys([*record.warnings, *report.warnings])),
        parts=[_laid_out(part) for part in (*report.parts, *logged)],
        curves=[_laid_out(chart) for chart in charts[:_MOST_CHARTS]],
        more_curves=history.has_more_metrics or len(charts) > _MOST_CHARTS,
        plan=dict(flatten(record.plan)),
        chosen={key: value for key, value in settings.items() if key in record.places},
        defaults={key: value for key, value in settings.items() if key not in record.places},
        most_rows=_MOST_ROWS,
    )
    folder.artifacts.write(REPORT_FILE, page.encode(errors="replace"))


@functools.cache
def _template() -> Any:
    from jinja2 import Environment, StrictUndefined, pass_context

    finalize = pass_context(lambda context, value: context["clean"](value))
    pages = Environment(autoescape=True, finalize=finalize, undefined=StrictUndefined, trim_blocks=True)
    pages.filters["show"] = show
    return pages.from_string(Path(__file__).with_name("page.html.jinja").read_text(encoding="utf-8"))


def _facts(record: Record) -> list[str]:
    now, last = record.ended_at or time.time(), record.attempts[-1]
    seconds = record.with_attempt(ended_at=now).seconds_run_since(1)
    took = show_duration(seconds) + (f" on {last.placement}" if last.placement else "")
    attempts = [f"{len(record.attempts)} attempts"] * (len(record.attempts) > 1)
    ended = time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(now))
    return [record.kind + " sweep" * record.sweep, f"run {record.id}", ended, took, *attempts]


def _headlines(figures: Mapping[str, Any], preferred: Sequence[str]) -> dict[str, Any]:
    """The few numbers to show large: those that rank runs, or else the first ones."""
    numbers = [name for name, value in figures.items() if type(value) in (int, float) and not name.endswith(_COSTS)]
    named = [each for name in preferred for each in (name, name.replace("/", "_")) if each in numbers]
    return {name: figures[name] for name in list(dict.fromkeys(named or numbers))[:_MOST_HEADLINES]}


def _laid_out(part: Part) -> dict[str, Any]:
    from markupsafe import Markup

    if isinstance(part, Chart):
        return {"shape": "chart", "part": part, "drawing": draw(part)}
    if isinstance(part, Picture):
        if not isinstance(image := part.image, bytes):
            from raykiln.engines.charts import png

            image = png(image)
        return {"shape": "picture", "part": part, "png": Markup(base64.b64encode(image).decode())}
    if isinstance(part, Table):
        # As JSON has them, so that NumPy's numbers are shown like any others.
        rows = json.loads(json.dumps([dict(row) for row in part.rows[:_MOST_ROWS]], default=_plain))
        header = list(dict.fromkeys(name for row in rows for name in row))
        header = [name for name in header if any(row.get(name) is not None for row in rows)]
        numeric = {name for name in header if all(isinstance(row.get(name), int | float | None) for row in rows)}
        return {"shape": "table", "part": part, "header": header, "rows": rows, "numeric": numeric}
    return {"shape": "text", "part": part}


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)

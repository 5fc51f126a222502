"""The journal as parts of a report, in one pass. However long the run, each curve has a few hundred points."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from raykiln.reports.parts import Chart, Excerpt, Picture, Report
from raykiln.runs.folder import RunFolder
from raykiln.runs.journal import JournalReader
from raykiln.runs.series import Point, Series

_MOST_POINTS = 400
_FOLDED_AT_ONCE = 4096
_MOST_METRICS = 200
_MOST_LINES = 8
_SPLITS = ("train", "val", "test", "eval")
_ONE_UNIT = ("lr", "seconds")
_LAST = ("lr", "perf", "seconds")
_LOG_SCALE_RATIO = 200


@dataclass
class _Curve:
    """Steps are folded into spans of equal width, which doubles as the run goes on."""

    spans: dict[int, tuple[int, float, float, float, float]] = field(default_factory=dict)
    """Each one's count, its sums of steps and of values, and its least and greatest value."""
    width: int = 1
    not_finite: int = 0

    @classmethod
    def of(cls, points: Iterator[Point]) -> "_Curve":
        curve = cls()
        while batch := list(itertools.islice(points, _FOLDED_AT_ONCE)):
            curve._fold(batch)
        return curve

    def _fold(self, batch: list[Point]) -> None:
        finite = [point for point in batch if math.isfinite(point[1])]
        self.not_finite += len(batch) - len(finite)
        for index, points in itertools.groupby(finite, lambda point: point[0] // self.width):
            steps, values = zip(*points, strict=True)
            self._merge(index, (len(steps), sum(steps), sum(values), min(values), max(values)))
        while len(self.spans) > _MOST_POINTS:
            narrow, self.spans, self.width = self.spans, {}, 2 * self.width
            for index, span in narrow.items():
                self._merge(index // 2, span)

    def _merge(self, index: int, new: tuple[int, float, float, float, float]) -> None:
        old = self.spans.get(index, (0, 0, 0, math.inf, -math.inf))
        self.spans[index] = (
            old[0] + new[0],
            old[1] + new[1],
            old[2] + new[2],
            min(old[3], new[3]),
            max(old[4], new[4]),
        )

    def points(self) -> list[tuple[float, float, float, float]]:
        spans = (span for _, span in sorted(self.spans.items()))
        return [(steps / count, total / count, low, high) for count, steps, total, low, high in spans]


class History:
    def __init__(self, folder: RunFolder) -> None:
        self._folder, series, names = folder, Series(), dict[str, float]()
        self._texts, self._pictures = dict[str, tuple[int, str]](), dict[str, str]()
        for entry in JournalReader(folder.metrics).new_entries():
            series.add(entry.step, entry.metrics)
            if len(names) <= _MOST_METRICS:
                names |= entry.metrics
            self._texts |= {name: (entry.step, text) for name, text in entry.texts.items()}
            self._pictures |= {path.rpartition("/")[0]: path for path in entry.files if path.startswith("pictures/")}
        self._curves = {name: _Curve.of(series[name]) for name in itertools.islice(names, _MOST_METRICS)}
        self.has_more_metrics = len(names) > _MOST_METRICS

    def newest(self, report: Report) -> Iterator[Picture | Excerpt]:
        """The last picture and the last text of each name."""
        for folder, path in self._pictures.items():
            name = folder.removeprefix("pictures/")
            if self._folder.artifacts.exists(path) and not _is_under(name, report.undrawn):
                yield Picture(name, self._folder.artifacts.read(path))
        yield from (Excerpt(name, text, f"At step {step:,}.") for name, (step, text) in self._texts.items())

    def charts(self, report: Report, first: str, x: str) -> list[Chart]:
        """That of the metric `first` leads, with the loss and the held-out scores. Rates and times come last."""
        groups: dict[str, dict[str, _Curve]] = {}
        for name, curve in sorted(self._curves.items()):
            if not _is_under(name, report.undrawn):
                title, label = _place(name, (*_ONE_UNIT, *report.together))
                groups.setdefault(title, {})[label] = curve
        leading = _place(first, report.together)[0]
        scores = {title for title in groups if any(_is_under(label, _SPLITS[1:]) for label in groups[title])}
        titles = sorted(
            groups, key=lambda each: (each != leading, each != "loss", each not in scores, _is_under(each, _LAST))
        )
        drawn = (title for title in titles if any(len(each.spans) > 1 for each in groups[title].values()))
        return [
            _chart(title, dict(list(groups[title].items())[start : start + _MOST_LINES]), x)
            for title in drawn
            for start in range(0, len(groups[title]), _MOST_LINES)
        ]


def _is_under(name: str, prefixes: Sequence[str]) -> bool:
    return f"{name}/".startswith(tuple(f"{prefix}/" for prefix in prefixes))


def _place(metric: str, together: Sequence[str]) -> tuple[str, str]:
    """Its chart's title, and its label there. `train/loss`, `val/loss` and `val/loss/books` share a chart."""
    head, _, rest = metric.partition("/")
    if rest and head in _SPLITS:
        return rest.partition("/")[0], metric
    return (head, rest) if rest and head in together else (metric, metric)


def _chart(title: str, curves: dict[str, _Curve], x: str) -> Chart:
    series = {label: curve.points() for label, curve in curves.items()}
    values = [value for points in series.values() for point in points for value in point[2:]] or [0]
    width, lost = max(each.width for each in curves.values()), sum(each.not_finite for each in curves.values())
    notes = [f"The line is the mean of {width:,} steps, and the band their range."] * (width > 1)
    notes += [f"Values that were not finite, {lost:,} in all, are left out."] * (lost > 0)
    wide = min(values) > 0 and max(values) > _LOG_SCALE_RATIO * min(values) and title not in _LAST
    return Chart(title, series, x=x, log_y=wide, caption=" ".join(notes))

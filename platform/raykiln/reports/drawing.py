"""Lay a chart out as SVG paths and ticks. Importing Matplotlib would take longer than many runs do.

The paths stretch to fill any box. Labels are HTML beside them, so they keep their size on a narrow screen.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from raykiln.reports.parts import Chart
from raykiln.runs.series import outline

_SIDE = 1000
_MOST_POINTS = 2000
_LARGEST = 1e250
"""Beyond it an axis's own arithmetic would overflow."""
_FEW_POINTS = 30
"""A line of no more than these shows each as a dot."""


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    log: bool
    whole: bool
    """Whether all its values are whole numbers, as steps are."""

    @classmethod
    def over(cls, values: Sequence[float], log: bool, margin: float) -> "Axis":
        low, high = (math.log10(each) if log else each for each in (min(values), max(values)))
        room = (high - low) * margin if high - low > max(1e-12 * abs(high), 1 / _LARGEST) else _room_around(high)
        return cls(low - room, high + room, log, all(each == int(each) for each in values))

    def share(self, value: float) -> float:
        return ((math.log10(value) if self.log else value) - self.low) / (self.high - self.low)

    def ticks(self) -> list[tuple[float, str]]:
        """Three to six round values, each with its place in per cent."""
        if self.log and self.high - self.low >= 2:
            powers = range(math.ceil(self.low), math.floor(self.high) + 1, math.ceil((self.high - self.low) / 5))
            values = [10.0**power for power in powers]
        elif self.log and self.high - self.low >= 1:
            powers = range(math.floor(self.low), math.ceil(self.high))
            values = [
                each for power in powers for digit in (1, 2, 5) if 0 <= self.share(each := digit * 10.0**power) <= 1
            ]
        else:
            low, high = (10**self.low, 10**self.high) if self.log else (self.low, self.high)
            unit = 10.0 ** math.floor(math.log10((high - low) / 5))
            gap = max(next(unit * each for each in (1, 2, 5, 10) if high - low <= 5.5 * unit * each), self.whole)
            values = [index * gap for index in range(math.ceil(low / gap), math.floor(high / gap) + 1)]
        return [(round(100 * self.share(value), 2), _label(value)) for value in values]


def _room_around(value: float) -> float:
    return abs(value) / 10 if abs(value) > 1 / _LARGEST else 1


def _label(value: float) -> str:
    for unit, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if max(unit, 1e4) <= abs(value) < 1e12:
            return f"{value / unit:.8g}{suffix}"
    mantissa, _, power = f"{value:.8g}".partition("e")
    return f"{mantissa}e{int(power)}" if power else mantissa


@dataclass(frozen=True)
class Line:
    label: str
    path: str
    band: str
    dots: str


@dataclass(frozen=True)
class Drawing:
    lines: list[Line]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def draw(chart: Chart) -> Drawing | None:
    """None if it has no point that can be drawn."""
    series = {label: _thinned(_drawable(points, chart), label in chart.dots) for label, points in chart.series.items()}
    if not (everything := [point for points in series.values() for point in points]):
        return None
    across = Axis.over([point[0] for point in everything], chart.log_x, margin=0.02)
    up = Axis.over([value for point in everything for value in point[1:]], chart.log_y, margin=0.06)

    def spots(points: Iterable[Sequence[float]], column: int) -> list[str]:
        return [f"{_SIDE * across.share(each[0]):.0f},{_SIDE * (1 - up.share(each[column])):.0f}" for each in points]

    lines = []
    for label, points in series.items():
        middle, joined = spots(points, 1), label not in chart.dots
        banded = [point for point in points if len(point) == 4]
        lows, highs = spots(banded, 2), spots(banded, 3)
        if lows == highs:
            band = ""
        elif joined and len(points) > 1:
            band = f"M{' '.join(lows + highs[::-1])}Z"
        else:
            band = "".join(f"M{low} {high}" for low, high in zip(lows, highs, strict=True))
        dots = "" if joined and len(points) > _FEW_POINTS else "".join(f"M{spot}h0" for spot in middle)
        lines.append(Line(str(label), f"M{' '.join(middle)}" if joined and middle else "", band, dots))
    return Drawing(lines, across.ticks(), up.ticks())


def _drawable(points: Iterable[Sequence[float]], chart: Chart) -> Iterator[tuple[float, ...]]:
    return (
        point
        for point in (tuple(map(float, each)) for each in points)
        if all(abs(each) < _LARGEST for each in point)
        and not (chart.log_x and point[0] < 1 / _LARGEST)
        and not (chart.log_y and min(point[1:]) < 1 / _LARGEST)
    )


def _thinned(points: Iterator[tuple[float, ...]], as_dots: bool) -> list[tuple[float, ...]]:
    """A line keeps its spikes. Dots are sampled evenly, as their extremes alone would misstate their spread."""
    if not as_dots:
        return outline(points, _MOST_POINTS)
    given = list(points)
    return given[: -1 : max(1, math.ceil(len(given) / _MOST_POINTS))] + given[-1:]

"""The set of a simulator's parameters: a range for each. A place in the set has a number from 0 to 1 for each."""

import itertools
import math
import random
from collections.abc import Collection, Mapping, Sequence

Ranges = Mapping[str, tuple[float, float]]

_MOST_POINTS = 64
"""Of a default grid, inside the ranges and again outside."""
_BEYOND = 0.25


def value_at(share: float, low: float, high: float) -> float:
    """A positive range is spread by ratios, so that [0.25, 4] has as much below 1 as above."""
    return low ** (1 - share) * high**share if low > 0 else low + share * (high - low)


def point_at(place: Sequence[float], ranges: Ranges, whole: Collection[str] = ()) -> dict[str, float]:
    values = {name: value_at(share, *ends) for share, (name, ends) in zip(place, ranges.items(), strict=True)}
    return {name: round(value) if name in whole else value for name, value in values.items()}


def is_inside(point: Mapping[str, float], ranges: Ranges, nominal: Mapping[str, float | None]) -> bool:
    """A parameter that has no range is inside only at its nominal value. Where that is None, it is not one number."""
    for name in {*point, *ranges}:
        value = point.get(name, usual := nominal[name])
        if value is not None and not (
            ranges[name][0] <= value <= ranges[name][1] if name in ranges else value == usual
        ):
            return False
    return True


def corners(ranges: Ranges) -> list[dict[str, float]]:
    return [dict(zip(ranges, point, strict=True)) for point in sorted(set(_some(list(ranges.values()))))]


def default_grid(ranges: Ranges) -> list[dict[str, float]]:
    """Points across the ranges, their ends among them, and points that lie about a quarter of a range beyond."""
    count = {1: 5, 2: 3}.get(len(ranges), 2)
    inside, anywhere = [], []
    for low, high in ranges.values():
        between = [value_at(share / (count - 1), low, high) for share in range(1, count - 1)]
        below, above = value_at(-_BEYOND, low, high), value_at(1 + _BEYOND, low, high)
        if low % 1 == high % 1 == 0:  # The parameter may be a count.
            between, below, above = [round(value) for value in between], math.floor(below), math.ceil(above)
        else:
            *between, below, above = (float(f"{value:.4g}") for value in (*between, below, above))
        inside.append(sorted({low, *between, high}))
        # Past 0 or 1, a size or a chance would be impossible.
        beyond = [below] * (below > 0 or low < 0) + [above] * (high != 1)
        anywhere.append(sorted({*inside[-1], *beyond}))
    return [dict(zip(ranges, point, strict=True)) for point in sorted({*_some(inside), *_some(anywhere)})]


def _some(values: Sequence[Sequence[float]]) -> list[tuple[float, ...]]:
    if math.prod(map(len, values)) <= _MOST_POINTS:
        return list(itertools.product(*values))
    chooser = random.Random(0)
    return [tuple(chooser.choice(each) for each in values) for _ in range(_MOST_POINTS)]

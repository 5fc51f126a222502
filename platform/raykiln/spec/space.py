"""The values that a sweep tries for one setting. They are parsed, and never evaluated as code."""

import functools
import math
import random
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from raykiln.errors import InputError, nearest, suggest
from raykiln.spec.document import YamlReader

FORMS = ("grid", "choice", "uniform", "loguniform", "randint")
_MOST_VALUES = 1000
_LARGEST = 1e300
"""The distance between a range's ends must be finite too."""
_CALL = re.compile(r"\s*(\w+)\s*\((.*)\)\s*", re.DOTALL)


@dataclass(frozen=True)
class Axis:
    form: str
    values: tuple[Any, ...]
    """The choices, or a range's two ends."""

    @property
    def is_range(self) -> bool:
        return self.form not in ("grid", "choice")

    @property
    def size(self) -> float:
        """How many values it has."""
        if self.form == "randint":
            return float(self.values[1] - self.values[0])
        return math.inf if self.is_range else len(self.values)

    def draw(self, chooser: random.Random) -> Any:
        if not self.is_range:
            return chooser.choice(self.values)
        low, high = self.values
        if self.form == "randint":
            return chooser.randrange(int(low), int(high))
        if self.form == "uniform":
            return chooser.uniform(low, high)
        return math.exp(chooser.uniform(math.log(low), math.log(high)))


def is_axis(text: str) -> bool:
    """Whether a word of the command line is meant as one. `kuhn_poker(players=2)` is a plain value."""
    match = _CALL.fullmatch(text)
    return match is not None and nearest(match[1], FORMS) is not None


@functools.lru_cache(maxsize=256)  # It is asked again for each point of a sweep.
def parse_axis(text: str, folder: Path, key: str) -> Axis:
    """Relative paths among the values start at `folder`."""
    match = _CALL.fullmatch(text)
    if match is None or match[1] not in FORMS:
        advice = suggest(match[1], FORMS) if match else "Write it as in grid(1, 2) or loguniform(1e-4, 1e-2)."
        raise InputError.at(key, f"{text!r} is not a space. {advice}")
    try:
        axis = Axis(match[1], tuple(YamlReader("", folder, numbered=False).read(f"[{match[2]}]", key)))
    except InputError:
        raise InputError.at(key, f"the values of {text!r} cannot be read. Part them by commas.") from None
    if problem := _problem(axis):
        raise InputError.at(key, f"{text[:100]}{'...' * (len(text) > 100)} {problem}")
    return axis


def _problem(axis: Axis) -> str | None:
    if not axis.is_range:
        if len(axis.values) > _MOST_VALUES:
            return f"has {len(axis.values):,} values, and the limit is {_MOST_VALUES:,}. List fewer, or use a range."
        if len(set(map(repr, axis.values))) < len(axis.values):
            return "has a value twice. To repeat a point, set tune.seeds."
        return None if axis.values else "is empty. Give it values."
    numbers = [each for each in axis.values if isinstance(each, int | float) and not isinstance(each, bool)]
    if not len(numbers) == len(axis.values) == 2 or not all(abs(each) <= _LARGEST for each in numbers):
        return "needs two finite numbers: the low end and the high end."
    low, high = numbers
    if low > high:
        return f"is reversed. Write {axis.form}({high:g}, {low:g})."
    if low == high:
        return f"is empty{', as its high end is left out' * (axis.form == 'randint')}. Widen it."
    if axis.form == "loguniform" and low <= 0:
        return "must stay above 0. Raise its low end, or use uniform."
    if axis.form == "randint" and max(-low, high) > 2**63:
        return "reaches past 2^63. Narrow it."
    return "needs whole numbers." if axis.form == "randint" and (low % 1 or high % 1) else None

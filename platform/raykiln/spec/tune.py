"""The `tune` section, which makes any job a sweep. Its spaces are parsed, and never evaluated as code."""

import functools
import math
import random
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from raykiln.errors import InputError, nearest, suggest
from raykiln.spec.document import YamlReader
from raykiln.spec.values import Auto, Count, FullPath, Label, Settings, Text

MOST_TRIALS = 1000
_MOST_KEYS = 100
_USUAL_POINTS = 10
FORMS = ("grid", "choice", "uniform", "loguniform", "randint")
_MOST_VALUES = 1000
_LARGEST = 1e300
"""The distance between a range's ends must be finite too."""
_CALL = re.compile(r"\s*(\w+)\s*\((.*)\)\s*", re.DOTALL)


@dataclass(frozen=True)
class Axis:
    """The values that a sweep tries for one setting."""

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


def _dotted(space: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """The override `tune.space.optimizer.lr=…` arrives nested."""
    flat: dict[str, Any] = {}
    for key, value in space.items():
        flat |= _dotted(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flat


class Tune(Settings):
    """Run the job many times with other settings, and rank the runs."""

    space: Annotated[dict[str, Text], Field(min_length=1, max_length=_MOST_KEYS)]
    """Dotted keys, each with grid(…), choice(…), uniform(a, b), loguniform(a, b) or randint(a, b)."""
    trials: Count | Auto = "auto"
    """Points to try. auto is the whole grid, and at least 10 if anything is drawn at random."""
    seeds: Count = 1
    """Runs of each point. Points are ranked by their mean."""
    search: Literal["auto", "grid", "random", "optuna"] = "auto"
    """auto is grid if every setting is a grid, and else random."""
    scheduler: Literal["none", "asha"] = "none"
    """asha stops a trial early when it is not among the best third at its step."""
    grace: Annotated[int, Field(ge=1, le=10**12)] | Auto = "auto"
    """asha: the first step at which a trial may be stopped. auto is a ninth of the run."""
    metric: Label | None = None
    """What ranks the trials. The default is the kind's own."""
    mode: Literal["auto", "min", "max"] = "auto"
    """Whether less or more of the metric is better."""
    concurrency: Annotated[int, Field(ge=1, le=MOST_TRIALS)] | Auto = "auto"
    """The most trials at once. auto is as many as the cluster can hold."""
    paths_from: FullPath | None = None
    """Where relative paths in the space start. The default is where the space was written."""

    @model_validator(mode="before")
    @classmethod
    def _settle_space(cls, values: Any) -> Any:
        if not isinstance(values, dict) or not isinstance(values.get("space"), dict):
            return values
        space = {key: value for key, value in _dotted(values["space"]).items() if value is not None}
        folder = getattr(next(reversed(space.values()), None), "folder", Path.cwd())
        return {**values, "space": space, "paths_from": values.get("paths_from") or str(Path(folder).absolute())}

    def axes(self) -> dict[str, Axis]:
        folder = Path(self.paths_from or ".")
        return {key: parse_axis(text, folder, f"tune.space.{key}") for key, text in self.space.items()}

    @property
    def grid_size(self) -> int:
        return math.prod(len(axis.values) for axis in self.axes().values() if axis.form == "grid")

    @property
    def method(self) -> str:
        all_grids = all(axis.form == "grid" for axis in self.axes().values())
        return "optuna" if self.search == "optuna" else "grid" if all_grids else "random"

    @property
    def points(self) -> int:
        asked = self.grid_size * -(-_USUAL_POINTS // self.grid_size) if self.trials == "auto" else self.trials
        sizes = [axis.size for axis in self.axes().values()]
        return asked if math.inf in sizes else min(asked, math.prod(map(int, sizes)))

    @model_validator(mode="after")
    def _parts_agree(self) -> Self:
        axes, grid = self.axes(), self.grid_size
        for key, axis in axes.items():
            if key.partition(".")[0] in ("kind", "name", "notify", "tune") or (key == "seed" and self.seeds > 1):
                raise InputError.at(f"tune.space.{key}", "cannot be tuned. Remove it.")
            if ".".join(key.split(".")[:2]) in ("env", "env.vars", "env.secrets", "env.pip"):
                advice = "is the same for all trials, as they run in one Ray job. Start a sweep for each value."
                raise InputError.at(f"tune.space.{key}", advice)
            if self.search == "grid" and axis.form != "grid":
                raise InputError.at(f"tune.space.{key}", f"is {axis.form}, and tune.search is grid. Write grid(…).")
            if self.search == "optuna" and axis.form == "grid":
                raise InputError.at(f"tune.space.{key}", "is a grid, and optuna picks its own points. Write choice(…).")
        if (total := max(grid, self.points) * self.seeds) > MOST_TRIALS:
            advice = "Use fewer values or seeds, or choice(…) to sample them."
            raise InputError.at("tune.space", f"makes {total:,} trials, and the limit is {MOST_TRIALS:,}. {advice}")
        if self.trials != "auto" and self.trials < grid:
            raise InputError.at(
                "tune.trials", f"{self.trials} cannot cover the grid's {grid} points. Raise or remove it."
            )
        if self.scheduler == "none":
            self.refuse_if_set("tune", "grace", because="only the scheduler asha uses it")
        return self

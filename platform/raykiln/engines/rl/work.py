"""What lets a method's mathematics run on any number of workers, or on none, with one answer."""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol, TypeVar

import numpy as np

from raykiln.errors import TrainingError

Item = TypeVar("Item")
Result = TypeVar("Result")


class Spread(Protocol):
    def __call__(self, function: Callable[[Any, Item], Result], shared: Any, items: Sequence[Item]) -> list[Result]:
        """`function(shared, item)` for each item, in their order."""


def in_this_process(function: Callable[[Any, Item], Result], shared: Any, items: Sequence[Item]) -> list[Result]:
    return [function(shared, item) for item in items]


def random_stream(*key: int) -> np.random.Generator:
    """Numbers that depend on the key alone, never on who draws them."""
    # The length comes along because NumPy pads a seed with zeros, which would make (1,) and (1, 0) one stream.
    return np.random.default_rng([len(key), *key])


def draw(probabilities: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """One column for each row. One of probability 0 is never drawn, whatever the rounding."""
    totals = probabilities.cumsum(axis=1)
    return (totals <= random.random((len(totals), 1)) * totals[:, -1:]).sum(axis=1)


@contextlib.contextmanager
def naming_step(step: int) -> Iterator[None]:
    try:
        yield
    except TrainingError as error:
        raise type(error)(f"At step {step}: {error}") from error


class Stopwatch:
    """Seconds by activity."""

    def __init__(self) -> None:
        self._seconds: dict[str, float] = {}

    @contextlib.contextmanager
    def timing(self, activity: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self._seconds[activity] = self._seconds.get(activity, 0.0) + time.perf_counter() - started

    def take(self) -> dict[str, float]:
        """The times since the last call, as metrics."""
        taken, self._seconds = self._seconds, {}
        return {f"seconds/{activity}": seconds for activity, seconds in taken.items()}

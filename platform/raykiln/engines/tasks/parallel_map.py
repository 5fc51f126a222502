"""The parallel map: a function over items, in this process or in Ray tasks, with one answer either way."""

import contextlib
import functools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from raykiln.errors import RaykilnError, WorkerLost

Item = TypeVar("Item")
Result = TypeVar("Result")

_MOST_PREFLIGHT_TASKS = 64
_RESULTS_PER_TASK = 4
"""How many results may wait behind a slow item. It bounds the memory."""

_using_ray = ContextVar("using_ray", default=False)


@dataclass(frozen=True)
class ParallelMap:
    """Gives `function(shared, item)` for each item, in their order. A task whose process dies raises `WorkerLost`."""

    tasks: int = 0
    """How many Ray tasks run at once. With 0 the function runs in this process, and Ray is not imported."""
    placement_group: Any = None
    """An attempt's, with a bundle for each task. Without it the tasks go to any node."""

    def __call__(self, function: Callable[[Any, Item], Result], shared: Any, items: Sequence[Item]) -> list[Result]:
        """For many small items: each task takes an equal share of them."""
        if not (count := min(self.tasks, len(items))):
            return _each(function, shared, items)
        shares = [items[index::count] for index in range(count)]
        results = list(self.stream(functools.partial(_each, function), shared, shares))
        return [results[index % count][index // count] for index in range(len(items))]

    def stream(self, function: Callable[[Any, Item], Result], shared: Any, items: Iterable[Item]) -> Iterator[Result]:
        """For large items: each has its own task, and only a bounded number of them are in memory."""
        if not self.tasks:
            yield from (function(shared, item) for item in items)
            return
        import ray

        # The tasks reserve no CPU. An attempt's group holds its own, and a preflight runs while the job waits for room.
        task, stored, started = ray.remote(num_cpus=0)(_result_or_refusal), ray.put(shared), deque[Any]()
        for index, item in enumerate(items):
            if len(started) == _RESULTS_PER_TASK * self.tasks:
                yield _fetch(started.popleft())
            if len(started) >= self.tasks:
                ray.wait(list(started), num_returns=len(started) - self.tasks + 1, fetch_local=False)
            started.append(task.options(**self._options(index)).remote(function, stored, item))
        yield from map(_fetch, started)

    def _options(self, index: int) -> dict[str, Any]:
        from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

        if self.placement_group is None:
            return {"scheduling_strategy": "SPREAD", "max_retries": 1}
        # A retry that waits for a lost node's bundle would hold up the driver's own recovery.
        bundle = PlacementGroupSchedulingStrategy(self.placement_group, index % self.tasks)
        return {"scheduling_strategy": bundle, "max_retries": 0}


IN_THIS_PROCESS = ParallelMap()


def _each(function: Callable[[Any, Item], Result], shared: Any, items: Sequence[Item]) -> list[Result]:
    return [function(shared, item) for item in items]


def _result_or_refusal(function: Callable[[Any, Item], Result], shared: Any, item: Item) -> Result | RaykilnError:
    try:
        return function(shared, item)
    except RaykilnError as error:
        return error  # Raised, it would come back wrapped in a traceback.


def _fetch(reference: Any) -> Any:
    import ray

    try:
        outcome = ray.get(reference)
    except ray.exceptions.WorkerCrashedError as error:
        raise WorkerLost("a worker died", died=True) from error
    if isinstance(outcome, RaykilnError):
        raise outcome
    return outcome


@contextlib.contextmanager
def using_ray() -> Iterator[None]:
    """Lets a preflight use the cluster. That Ray is connected does not say so, as a notebook may have its own."""
    token = _using_ray.set(True)
    try:
        yield
    finally:
        _using_ray.reset(token)


def preflight_map() -> ParallelMap:
    """Inside `using_ray`, a task for each CPU of the cluster. Elsewhere, this process."""
    if not _using_ray.get():
        return IN_THIS_PROCESS
    import ray

    return ParallelMap(min(_MOST_PREFLIGHT_TASKS, max(1, int(ray.cluster_resources().get("CPU", 1)))))


def random_stream(*key: int) -> np.random.Generator:
    """Numbers that depend on the key alone, never on which task draws them."""
    # The length comes along because NumPy pads a seed with zeros, which would make (1,) and (1, 0) one stream.
    return np.random.default_rng([len(key), *key])

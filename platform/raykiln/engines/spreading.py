"""Spread a preflight's work over the cluster, where there is one."""

import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

_MOST_AT_ONCE = 64


def on_a_cluster() -> bool:
    ray = sys.modules.get("ray")
    return ray is not None and bool(ray.is_initialized())


def in_ray_tasks(function: Callable[[Any, Item], Result], shared: Any, items: Iterable[Item]) -> Iterator[Result]:
    """`function(shared, item)` for each item in order, with a bounded number of items in memory."""
    ray = sys.modules["ray"]
    # The tasks reserve no CPU, so that a job can prepare while it waits for room. Their number is capped instead.
    task, stored = ray.remote(num_cpus=0, scheduling_strategy="SPREAD")(function), ray.put(shared)
    at_once = min(_MOST_AT_ONCE, max(1, int(ray.cluster_resources().get("CPU", 1))))
    running: deque[Any] = deque()
    for item in items:
        if len(running) == at_once:
            yield ray.get(running.popleft())
        running.append(task.remote(stored, item))
    yield from map(ray.get, running)

"""Get an attempt's nodes: this process, or an actor on each node that Ray has placed a worker on."""

import contextlib
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from raykiln.errors import RaykilnError, TrainingError, WorkerLost, WorkersNotPlaced
from raykiln.kinds.script.environment import LOOPBACK, Seat
from raykiln.kinds.script.node import Node
from raykiln.kinds.script.settings import ScriptJob
from raykiln.runs.attempt import Attempt
from raykiln.runs.logs import log_to_stderr

_PLACING_SECONDS = 60
_CLOSING_SECONDS = 20


@dataclass(frozen=True)
class Nodes:
    count: int
    each: Callable[..., list[Any]]
    """`each(Node.method, *arguments)` calls it on all nodes at once, and gives their answers in order."""


def nodes_of(attempt: Attempt[ScriptJob]) -> contextlib.AbstractContextManager[Nodes]:
    return _this_process(attempt) if attempt.local else _on_ray(attempt)


@contextlib.contextmanager
def _this_process(attempt: Attempt[ScriptJob]) -> Iterator[Nodes]:
    count, visible = attempt.placement.gpus_per_worker, os.environ.get("CUDA_VISIBLE_DEVICES")
    gpus = visible.split(",") if visible else list(map(str, range(count)))
    with contextlib.closing(Node(attempt, Seat(0, (attempt.placement.workers,), tuple(gpus[:count])))) as node:
        yield Nodes(1, lambda method, *arguments: [method(node, *arguments)])


class _Worker:
    def describe(self) -> tuple[str, list[str]]:
        import ray

        return ray.util.get_node_ip_address(), [str(each) for each in ray.get_gpu_ids()]

    def open(self, attempt: Attempt[ScriptJob], seat: Seat) -> None:
        log_to_stderr()
        self._node = Node(attempt, seat)

    def call(self, method: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return method(self._node, *arguments)
        except RaykilnError as error:
            return error  # Raised, it would come back wrapped in a traceback.


@contextlib.contextmanager
def _on_ray(attempt: Attempt[ScriptJob]) -> Iterator[Nodes]:
    """A node's first worker runs all its ranks. The others need a process only to be given their GPUs."""
    import ray
    from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

    def worker(bundle: int) -> Any:
        strategy = PlacementGroupSchedulingStrategy(group, bundle)
        # It answers for its ranks while it saves a checkpoint.
        return ray.remote(num_cpus=0, num_gpus=gpus, max_concurrency=2, scheduling_strategy=strategy)(_Worker).remote()

    def each(method: Callable[..., Any], *arguments: Any) -> list[Any]:
        return _answers([own[0].call.remote(method, *arguments) for own in workers])

    gpus, workers = attempt.placement.gpus_per_worker, list[list[Any]]()
    group = ray.util.placement_group(attempt.placement.bundles(), strategy="PACK")
    try:
        if not group.wait(_PLACING_SECONDS):
            raise WorkersNotPlaced
        bundles: dict[str, list[int]] = {}
        for bundle, node in sorted(ray.util.placement_group_table(group)["bundles_to_node_id"].items()):
            bundles.setdefault(node, []).append(bundle)
        workers += [list(map(worker, own if gpus else own[:1])) for own in bundles.values()]
        for index, own in enumerate(workers):
            found = _answers([one.describe.remote() for one in own])
            devices = tuple(device for _, devices in found for device in devices)
            seat = Seat(index, tuple(map(len, bundles.values())), devices, found[0][0] if workers[1:] else LOOPBACK)
            _answers([own[0].open.remote(attempt, seat)])
        yield Nodes(len(workers), each)
    finally:
        if closing := [own[0].call.remote(Node.close) for own in workers]:
            ray.wait(closing, num_returns=len(closing), timeout=_CLOSING_SECONDS)
        for one in (one for own in workers for one in own):
            ray.kill(one)
        ray.util.remove_placement_group(group)


def _answers(calls: list[Any]) -> list[Any]:
    import ray

    try:
        answers = ray.get(calls)
    except ray.exceptions.RayTaskError as error:
        raise TrainingError(f"A worker raised {type(error.cause).__name__}: {error.cause}") from error
    except ray.exceptions.RayError as error:
        raise WorkerLost("a worker died", died=True) from error
    if failure := next((each for each in answers if isinstance(each, RaykilnError)), None):
        raise failure
    return list(answers)

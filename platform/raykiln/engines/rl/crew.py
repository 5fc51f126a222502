"""An attempt's workers: a placement group, a lead that runs the method, and tasks that simulate for it.

Learning and simulating take turns, so the learner, the env runners and the tasks all share the group's CPUs.
The group reserves those, and the processes in it reserve none.
"""

import logging
import pkgutil
from collections.abc import Callable, Sequence
from typing import Any

import ray
import ray.exceptions
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from raykiln.engines.rl.work import Item, Result, in_this_process
from raykiln.errors import (
    RaykilnError,
    Stopped,
    TrainingError,
    WorkerLost,
    WorkersNotPlaced,
    is_out_of_memory,
    out_of_memory,
)
from raykiln.runs.attempt import Attempt
from raykiln.runs.logs import log_to_stderr
from raykiln.spec.job import Job

logger = logging.getLogger(__name__)

_PLACING_SECONDS = 60


def run_on_crew(path: str, attempt: Attempt[Job]) -> dict[str, Any]:
    """In the driver: call the `module:function` with (attempt, spread) in the lead, and return its result."""
    placement = attempt.placement
    # RLlib puts env runner i into bundle i, from 1. The last runner's CPU is the lead's, in bundle 0.
    bundles: list[dict[str, float]] = [*placement.bundles(), {"memory": 1 << 20}]
    group, lead = _placed(bundles), None
    try:
        lead = _Lead.options(  # type: ignore[attr-defined]
            num_cpus=placement.cpus_per_worker,
            num_gpus=placement.gpus_per_worker,
            scheduling_strategy=PlacementGroupSchedulingStrategy(group, 0, placement_group_capture_child_tasks=True),
        ).remote()
        outcome = ray.get(lead.run.remote(path, attempt))
    except ray.exceptions.RayError as error:
        raise _explain(error, attempt.job) from None
    finally:
        if lead is not None:
            ray.kill(lead)
        ray.util.remove_placement_group(group)
    if isinstance(outcome, Exception):
        raise outcome
    return dict(outcome)


def _placed(bundles: list[dict[str, float]], nodes: list[str] | None = None) -> Any:
    """Ray puts the last bundle wherever there is memory, even on a head without CPUs. It belongs beside the first."""
    selectors = [{"ray.io/node-id": node} for node in nodes] if nodes else None
    group = ray.util.placement_group(bundles, strategy="PACK", bundle_label_selector=selectors)
    if not group.wait(_PLACING_SECONDS):
        ray.util.remove_placement_group(group)
        raise WorkersNotPlaced
    *found, last = (node for _, node in sorted(ray.util.placement_group_table(group)["bundles_to_node_id"].items()))
    if last == found[0]:
        return group
    ray.util.remove_placement_group(group)
    return _placed(bundles, [*found, found[0]])


@ray.remote
class _Lead:
    def run(self, path: str, attempt: Attempt[Job]) -> dict[str, Any] | Exception:
        log_to_stderr()
        try:
            attempt.require_shared_storage()
            return dict(pkgutil.resolve_name(path)(attempt, _Tasks(attempt.placement.workers)))
        except Exception as error:
            return _explain(error, attempt.job)  # Raised, it would come back wrapped in a traceback.


class _Tasks:
    """A `Spread` that gives each worker one Ray task."""

    def __init__(self, workers: int) -> None:
        self._workers = workers
        # A task that waits for a lost node's bundle would hold up the driver's own recovery.
        self._task = ray.remote(num_cpus=0, max_retries=0)(in_this_process)

    def __call__(self, function: Callable[[Any, Item], Result], shared: Any, items: Sequence[Item]) -> list[Result]:
        count, group, stored = min(self._workers, len(items)), ray.util.get_current_placement_group(), ray.put(shared)
        tasks = [
            self._task.options(scheduling_strategy=PlacementGroupSchedulingStrategy(group, index)).remote(
                function, stored, items[index::count]
            )
            for index in range(count)
        ]
        shares = ray.get(tasks)
        return [shares[index % count][index // count] for index in range(len(items))]


def _explain(error: BaseException, job: Job) -> Exception:
    """Tell a lost process, which the driver retries, from a mistake, which it does not."""
    cause = error
    while isinstance(cause, ray.exceptions.RayTaskError):
        cause = cause.cause
    if isinstance(cause, RaykilnError | Stopped):
        return cause
    if is_out_of_memory(cause):
        return out_of_memory(job.MEMORY_ADVICE)
    logger.error("A worker failed.", exc_info=error)
    if isinstance(cause, ray.exceptions.RayError) and not getattr(cause, "actor_init_failed", False):
        return WorkerLost("a worker died")
    return TrainingError(f"A worker raised {type(cause).__name__}: {cause}")

"""An attempt's workers: a placement group, a lead that runs the method, and tasks that simulate for it.

Learning and simulating take turns, so the learner, the env runners and the tasks all share the group's CPUs.
The group reserves those, and the processes in it reserve none. Ray is imported only where it is used,
as a local attempt has no workers and needs none of it.
"""

import logging
import pkgutil
from typing import Any

from raykiln.engines.tasks.parallel_map import IN_THIS_PROCESS, ParallelMap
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
    """Call the `module:function` with (attempt, map) on the attempt's first worker, and return its result."""
    if attempt.local:
        return dict(pkgutil.resolve_name(path)(attempt, IN_THIS_PROCESS))
    import ray
    from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

    placement = attempt.placement
    # RLlib puts env runner i into bundle i, from 1. The last runner's CPU is the lead's, in bundle 0.
    bundles: list[dict[str, float]] = [*placement.bundles(), {"memory": 1 << 20}]
    group, lead = _placed(bundles), None
    try:
        lead = ray.remote(
            num_cpus=placement.cpus_per_worker,
            num_gpus=placement.gpus_per_worker,
            scheduling_strategy=PlacementGroupSchedulingStrategy(group, 0, placement_group_capture_child_tasks=True),
        )(_Lead).remote()
        outcome = ray.get(lead.run.remote(path, attempt, ParallelMap(placement.workers, group)))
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
    import ray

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


class _Lead:
    def run(self, path: str, attempt: Attempt[Job], parallel_map: ParallelMap) -> dict[str, Any] | Exception:
        log_to_stderr()
        try:
            attempt.require_shared_storage()
            return dict(pkgutil.resolve_name(path)(attempt, parallel_map))
        except Exception as error:
            return _explain(error, attempt.job)  # Raised, it would come back wrapped in a traceback.


def _explain(error: BaseException, job: Job) -> Exception:
    """Tell a lost process, which the driver retries, from a mistake, which it does not."""
    import ray

    cause = error
    while isinstance(cause, ray.exceptions.RayTaskError):
        cause = cause.cause
    if isinstance(cause, RaykilnError | Stopped):
        return cause
    if is_out_of_memory(cause):
        return out_of_memory(job.MEMORY_ADVICE)
    logger.error("A worker failed.", exc_info=error)
    if isinstance(cause, ray.exceptions.RayError) and not getattr(cause, "actor_init_failed", False):
        return WorkerLost("a worker died", died=True)
    return TrainingError(f"A worker raised {type(cause).__name__}: {cause}")

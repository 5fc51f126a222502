"""Ask the autoscaler for an attempt's nodes."""

import itertools
from collections.abc import Callable

import ray
import ray.util

from raykiln.launch.cluster import scalable_nodes
from raykiln.spec.placement import Placement

_POLL_SECONDS = 1.0


def wait_for_nodes(placement: Placement, keep_waiting: Callable[[float], bool]) -> None:
    """Return once the nodes are up, or when `keep_waiting(seconds so far)` says no.

    The demand is a pending placement group, as it adds to other jobs' and goes with its driver. Each call of Ray's
    `request_resources` would replace the last one's.
    """
    if not scalable_nodes():
        return
    group = ray.util.placement_group([_bundle(part) for part in placement.parts() for _ in range(part.workers)])
    try:
        for polls in itertools.count(1):
            if group.wait(_POLL_SECONDS) or not keep_waiting(polls * _POLL_SECONDS):
                return
    finally:
        ray.util.remove_placement_group(group)


def _bundle(part: Placement) -> dict[str, float]:
    bundle: dict[str, float] = {"CPU": part.cpus_per_worker}
    if part.gpus_per_worker:
        bundle["GPU"] = part.gpus_per_worker
    return bundle | ({f"accelerator_type:{part.gpu_type}": 0.001} if part.gpu_type else {})

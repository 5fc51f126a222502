"""React to the cluster's nodes while an attempt runs: a preemption notice, or room for more workers."""

import contextlib
import itertools
import logging
import threading
import time
from dataclasses import replace
from typing import Self

import ray
import ray.exceptions

from raykiln.cluster.nodes import draining_nodes, live_nodes, nodes_of_own_actors
from raykiln.queue.admission import Admission
from raykiln.queue.scaling import Demand, may_scale
from raykiln.runs.attempt import Attempt
from raykiln.runs.folder import StopRequest
from raykiln.spec.job import Job
from raykiln.spec.placement import Placement, resized

logger = logging.getLogger("raykiln.driver")

PREEMPTED = "a node got a preemption notice"
_POLL_SECONDS = 0.5
_SETTLING_SECONDS = 5.0
"""Nodes tend to join in bunches, and each restart costs time."""
_WORTH_A_RESTART_SECONDS = 30.0


class NodeWatch:
    def __init__(self, attempt: Attempt[Job], admission: Admission) -> None:
        self._attempt, self._admission = attempt, admission
        self._elastic = len(attempt.job.worker_counts()) > 1
        self._offer: tuple[list[Placement], float] = ([], 0.0)
        self._over = threading.Event()
        self.cause: str | None = None
        """Why the attempt was asked to checkpoint and make way for another, if it was."""

    def __enter__(self) -> Self:
        threading.Thread(target=self._watch, daemon=True).start()
        return self

    def __exit__(self, *error: object) -> None:
        self._over.set()

    def _watch(self) -> None:
        demands = [(Demand(), more) for more in self._steps_up()] if self._elastic and may_scale() else []
        try:
            while not self._over.wait(_POLL_SECONDS):
                with contextlib.suppress(ray.exceptions.RayError, OSError):
                    if self._heed_a_notice() or (self._elastic and self._grow()):
                        return
                    for demand, more in demands:
                        demand.show(more)
        finally:
            for demand, _ in demands:
                demand.withdraw()

    def _steps_up(self) -> list[Placement]:
        """The workers from each size to the next, as an autoscaler starts nothing for a demand beyond its limits."""
        now = self._attempt.placement
        counts = sorted(count for count in self._attempt.job.worker_counts() if count >= now.workers)
        return [replace(now.parts()[-1], workers=high - low) for low, high in itertools.pairwise(counts)]

    def _heed_a_notice(self) -> bool:
        if not (draining := draining_nodes()):
            return False
        with_driver = ray.get_runtime_context().get_node_id() in draining
        if not with_driver and draining.isdisjoint(nodes_of_own_actors()):
            return False
        # Where nodes come on demand, another will take this one's place.
        if not with_driver and (may_scale() or (self._elastic and self._choices())):
            self._restart(PREEMPTED)
        else:
            self._attempt.folder.request_stop(StopRequest(PREEMPTED, interruption=True))
        return True

    def _grow(self) -> bool:
        larger = [each for each in self._choices() if each.workers > self._attempt.placement.workers]
        if larger != self._offer[0]:
            self._offer = (larger, time.monotonic())
        if not larger or time.monotonic() - self._offer[1] < _SETTLING_SECONDS:
            return False
        progress = self._attempt.folder.progress()
        if progress and progress.seconds_left is not None and progress.seconds_left < _WORTH_A_RESTART_SECONDS:
            return False
        # Ray goes on listing a dead node for a while, which is no room to grow into.
        if granted := self._admission.resize(larger, list(live_nodes(asking=True).values())):
            self._restart(f"the cluster has room for {granted.workers} workers")
        return granted is not None

    def _choices(self) -> list[Placement]:
        return resized(self._attempt.job, self._attempt.placement, list(live_nodes().values()))

    def _restart(self, cause: str) -> None:
        logger.info("Asking for a checkpoint, as %s.", cause)
        self.cause = cause
        self._attempt.folder.request_restart(self._attempt.number)

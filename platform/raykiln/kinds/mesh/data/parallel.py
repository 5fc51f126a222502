"""Fill the cache with Ray tasks, where there is a cluster."""

import logging
import sys
from collections.abc import Sequence
from typing import Any

from raykiln.engines.spreading import on_a_cluster
from raykiln.errors import InputError, RaykilnError
from raykiln.kinds.mesh.data.entries import Recipe, cache_case
from raykiln.kinds.mesh.data.layouts import Case
from raykiln.runs.staged import Staged
from raykiln.storage.shared_check import CACHE_SETTING, SharedCheck
from raykiln.storage.store import Store

logger = logging.getLogger(__name__)


def cache_cases(cases: Sequence[Case], recipe: Recipe, cache: Store) -> list[str]:
    """Each case's key."""
    if not on_a_cluster():
        return [cache_case(case, recipe, cache) for case in cases]
    ray = sys.modules["ray"]

    # The tasks reserve no CPU, so that a job can prepare while it waits for room. Their number is capped instead.
    task = ray.remote(num_cpus=0, max_retries=1, scheduling_strategy="SPREAD")(_cache_or_refuse)
    at_once = max(1, int(ray.cluster_resources().get("CPU", 1)))
    logger.info("Reading %d cases in Ray tasks, %d at a time.", len(cases), at_once)
    waiting, keys = list(reversed(list(enumerate(cases)))), [""] * len(cases)
    shared_check, staged = (
        SharedCheck.of(cache, CACHE_SETTING),
        Staged.holding(path for case in cases for path in case.paths),
    )
    running: dict[Any, int] = {}
    while waiting or running:
        while waiting and len(running) < at_once:
            index, case = waiting.pop()
            running[task.remote(case, recipe, cache, shared_check, staged and staged.only(case.files()))] = index
        [done], _ = ray.wait(list(running))
        index = running.pop(done)
        try:
            outcome = ray.get(done)
        except ray.exceptions.WorkerCrashedError:
            advice = "crashed its reader twice. It may be damaged, or too large for a node's memory."
            outcome = InputError.at(cases[index].key, f"{cases[index].paths[0]} {advice}")
        if isinstance(outcome, RaykilnError):
            raise outcome
        keys[index] = outcome
    return keys


def _cache_or_refuse(
    case: Case, recipe: Recipe, cache: Store, shared_check: SharedCheck, staged: Staged | None
) -> str | RaykilnError:
    try:
        shared_check.require()
        if staged:
            staged.require()
        return cache_case(case, recipe, cache)
    except RaykilnError as error:
        return error  # Raised, it would come back wrapped in a traceback.

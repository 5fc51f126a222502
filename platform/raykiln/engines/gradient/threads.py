"""A worker's threads. On borrowed cores they must get along with other jobs, and still give the same bits each time.

Between two operations an OpenMP thread spins for milliseconds, which is fastest while it has a core to itself. Where
two jobs' threads share the cores, each spins on the core that its partner needs, and both run several times slower.
"""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import psutil
import torch
from threadpoolctl import ThreadpoolController

from raykiln.engines.gradient.settings import GradientJob
from raykiln.spec.placement import Placement

_LOOK_SECONDS = 0.25
_SLACK_CORES = 0.4
"""Ray and MLflow take less than this from a job that is alone."""


@contextlib.contextmanager
def worker_threads(job: GradientJob, placement: Placement) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(placement.threads)
        if placement.borrowed_cpus:
            stack.enter_context(_short_spins_while_crowded(placement.threads))
            if not (job.DETERMINISTIC or placement.gpus_per_worker or torch.are_deterministic_algorithms_enabled()):
                stack.enter_context(_deterministic_algorithms())
        yield


@contextlib.contextmanager
def _deterministic_algorithms() -> Iterator[None]:
    """Else threads race to add up the gradient of `x[indices]`, and no two runs agree."""
    settings: Any = torch.utils.deterministic
    fills, settings.fill_uninitialized_memory = settings.fill_uninitialized_memory, False
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        settings.fill_uninitialized_memory = fills
        torch.use_deterministic_algorithms(False)


@contextlib.contextmanager
def _short_spins_while_crowded(threads: int) -> Iterator[None]:
    over, free_cores = threading.Event(), free_cores_meter()

    def stays_crowded() -> bool:
        return not over.wait(_LOOK_SECONDS) and free_cores() < threads - _SLACK_CORES

    def watch() -> None:
        while not over.is_set():
            if stays_crowded():
                with short_spins():
                    while stays_crowded():
                        pass

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
    finally:
        over.set()
        watcher.join()


def free_cores_meter() -> Callable[[], float]:
    """Each call gives the cores that other processes have left to this one since the last: its own and the idle."""
    cores = os.sched_getaffinity(0)

    def read() -> tuple[float, float]:
        times = (each for core, each in enumerate(psutil.cpu_times(percpu=True)) if core in cores)
        idle = sum(each.idle + each.iowait + each.steal for each in times)  # What a hypervisor takes, no job here gets.
        return time.process_time() + idle, time.monotonic()

    last = read()

    def free_cores() -> float:
        nonlocal last
        before, last = last, read()
        return (last[0] - before[0]) / (last[1] - before[1])

    return free_cores


@contextlib.contextmanager
def short_spins() -> Iterator[None]:
    """GNU OpenMP reads GOMP_SPINCOUNT only as it loads, but hardly spins while it has more threads than cores.

    So a further thread starts a team of that many, which sleeps until that thread ends. The teams that compute stay as
    they are.
    """
    team = len(os.sched_getaffinity(0)) + 1
    with ThreadPoolExecutor(1) as owner:
        for runtime in ThreadpoolController().select(prefix="libgomp").lib_controllers:
            owner.submit(runtime.dynlib.GOMP_parallel, runtime.dynlib.omp_get_thread_num, None, team, 0).result()
        yield

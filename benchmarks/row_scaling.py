"""How a default run's time and memory grow with its rows: python benchmarks/row_scaling.py [KIND…], on an idle machine.

Each run has a process of its own, in which a tiny run has paid for the imports.
"""

import multiprocessing
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import simulations
from local_runs import SEEDS, job_on, run
from seeds import spread

from raykiln.api.verification import short_version

CHILDREN = [[0.3, 0.1, 0], [0.2, 0.3, 0], [0, 0.3, 0.2]]
"""With base rates of 0.15, there is about one event in each unit of time."""
CASES = {
    "causal.ate": ((5_000, 50_000), lambda n, seed: {"files": simulations.course(n, seed), **simulations.COURSE}),
    "causal.counterfactual": (
        (5_000, 50_000),
        lambda n, seed: {"files": (f := simulations.batches(n, seed)), "order": list(f)},
    ),
    "table.kan": ((3_000, 30_000), lambda n, seed: {"train": simulations.firings(n, seed), "target": "strength"}),
    "table.controllable": (
        (10_000, 100_000),
        lambda n, seed: {"train": simulations.subscribers(n, seed), "target": "left"},
    ),
    "events": (
        (100_000, 1_000_000),
        lambda n, seed: {"train": simulations.hawkes([0.15] * 3, CHILDREN, 2, 1, 1.1 * n, seed).head(n)},
    ),
    "preferences": (
        (20_000, 200_000),
        lambda n, seed: {"files": simulations.comparisons(np.linspace(-2, 2, 60), n, seed)},
    ),
}


def peak_mib() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def measure(tiny: dict, job: dict) -> tuple[float, float]:
    run(short_version(tiny, {}, "tiny").job.values())
    before, began = peak_mib(), time.perf_counter()
    run(job)
    return time.perf_counter() - began, peak_mib() - before


if __name__ == "__main__":
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver"), max_tasks_per_child=1) as pool:
        for kind in sys.argv[1:] or CASES:
            (sizes, data), keys = CASES[kind], {"corruptions": 50} if kind == "preferences" else {}
            for rows in sizes:
                jobs = [job_on(kind, data(rows, seed), seed=seed, **keys) for seed in SEEDS]
                seconds, peaks = zip(*pool.map(measure, [job_on(kind, data(300, 0))] * len(jobs), jobs), strict=True)
                print(f"{kind}, {rows:,} rows: {spread(seconds, 1)} s, {spread(peaks, 0)} MiB more", flush=True)

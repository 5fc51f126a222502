"""Run a shipped job on several seeds, and sum them up."""

import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path

from local_runs import run

import raykiln

JOBS = Path(__file__).parents[1] / "jobs"


def run_seeds(job: str, variants: Sequence[dict], seeds: int) -> list[list[raykiln.Run]]:
    """For each set of overrides, its runs with the seeds 0, 1, and so on. Each runs in this process, on one core."""
    fixed = {"resources.cpus_per_worker": 1}
    return [[run(JOBS / job, **variant, **fixed, seed=seed) for seed in range(seeds)] for variant in variants]


def spread(values: Iterable[float], digits: int = 2) -> str:
    values = list(values)
    each = ", ".join(f"{value:.{digits}f}" for value in values)
    return f"{statistics.mean(values):.{digits}f} ± {statistics.stdev(values):.{digits}f} ({each})"

"""Run jobs side by side on the embedded cluster, and sum up their seeds."""

import statistics
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import raykiln

JOBS = Path(__file__).parents[1] / "jobs"


def run_seeds(job: str, variants: Sequence[Sequence[str]], seeds: int) -> list[list[raykiln.Run]]:
    """For each list of overrides, its runs with the seeds 0, 1, and so on."""
    raykiln.up()

    def run(overrides: list[str]) -> raykiln.Run:
        return raykiln.submit(JOBS / job, overrides).wait().raise_if_failed()

    with ThreadPoolExecutor(2) as pool:
        runs = list(pool.map(run, [[*variant, f"seed={seed}"] for variant in variants for seed in range(seeds)]))
    return [runs[first : first + seeds] for first in range(0, len(runs), seeds)]


def spread(values: Iterable[float], digits: int = 2) -> str:
    values = list(values)
    each = ", ".join(f"{value:.{digits}f}" for value in values)
    return f"{statistics.mean(values):.{digits}f} ± {statistics.stdev(values):.{digits}f} ({each})"

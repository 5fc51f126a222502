"""MetaKAN's error beside its baselines, and its memory beside a plain KAN's.

python benchmarks/table_kan.py scores TABLES, where the folder has concrete.csv and adult.csv; or: memory
"""

import multiprocessing
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import simulations
import torch
from local_runs import SEEDS, by_arm, every_fifth, job_on, run
from seeds import spread

from raykiln.kinds.table.kan.kind import KanJob
from raykiln.kinds.table.kan.method import train


def scores(tables: Path) -> None:
    def noisy(seed: int) -> dict:
        rows = simulations.noisy_line(5500, seed).drop(columns="label")
        return {"train": rows[:500], "test": rows[500:], "target": "y"}

    cases = {
        "concrete": lambda seed: every_fifth(tables / "concrete.csv", "strength"),
        "formula": lambda seed: {
            "train": simulations.formula(1000, seed),
            "test": simulations.formula(1000, 9),
            "target": "f",
        },
        "noisy": noisy,
        "adult": lambda seed: every_fifth(tables / "adult.csv", "income"),
    }
    for name, data in cases.items():
        runs = [run(job_on("table.kan", data(seed), seed=seed)) for seed in SEEDS]
        for arm, values in by_arm(runs, "test_log_loss" if name == "adult" else "test_rmse").items():
            print(name, arm, spread(values, 4), flush=True)
        print(name, "parameters", {arm: each[0] for arm, each in by_arm(runs, "parameters").items()})


def training_cost(code: int, seed: int) -> tuple[int, float, float]:
    """The kind's own training of one network, for 8 steps."""
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    rows = 2 * torch.rand(512, 784) - 1, torch.zeros(512, 10), torch.randint(10, (512,))
    job = KanJob(kind="table.kan", data={"train": "unused", "target": "y"}, hidden=[1024, 1024], code=code, steps=8)
    train(
        job.model_copy(update={"hidden": [2], "steps": 1}), rows, rows, ("own", 0.1)
    )  # It imports what training needs.
    before, began = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.perf_counter()
    network = train(job, rows, [each[:128] for each in rows], ("own", 0.1)).model
    peak = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024
    return sum(each.numel() for each in network.parameters()), peak, time.perf_counter() - began


def memory() -> None:
    for code in (0, 3, 1):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
            counts, peaks, seconds = zip(*pool.map(training_cost, [code] * len(SEEDS), SEEDS), strict=True)
        print(
            f"code {code}: {counts[0]:,} parameters, MiB {spread(peaks, 0)}, seconds {spread(seconds, 1)}", flush=True
        )


if __name__ == "__main__":
    memory() if sys.argv[1] == "memory" else scores(Path(sys.argv[2]))

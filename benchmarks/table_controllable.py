"""The dial's mean cost beside moved thresholds, and how often its bands hold together.

python benchmarks/table_controllable.py TABLES, where the folder has concrete.csv and adult.csv
"""

import sys
from pathlib import Path

import numpy as np
import simulations
from local_runs import SEEDS, by_arm, every_fifth, job_on, run
from seeds import spread

import raykiln
from raykiln.kinds.table.controllable import costs

KIND, POPULATION, DRAWN, DRAWS = "table.controllable", 200_000, 400, 500


def small(seed: int) -> dict:
    rows = simulations.noisy_line(5300, seed).drop(columns="y")
    return {"train": rows[:300], "test": rows[300:], "target": "label"}


def share_held(trained: raykiln.Run, population, seed: int) -> float:
    """Certify a model again and again on fresh rows. Its risks on the whole population are the truth."""
    model, draw = raykiln.load_model(trained), np.random.default_rng(seed)
    y, decide = costs.truths(model.preprocessor, population), model.decider(model.preprocessor.x(population))
    decided = {tuple(each): decide(each) for _, each in costs.settings(2, costs.CERTIFIED)}
    largest = trained.folder.artifacts.read_json("certificate.json")["clipped_at"]

    def bands(rows: np.ndarray) -> np.ndarray:
        curve = costs.certified_curve(y[rows], lambda each: decided[tuple(each)][rows], 2, 0.95, largest)
        return np.array([band for point in curve for band in point.values() if isinstance(band, costs.Band)]).T

    truth, drawn = bands(np.arange(len(y)))[0], (bands(draw.integers(len(y), size=DRAWN)) for _ in range(DRAWS))
    return float(np.mean([((low <= truth) & (truth <= high)).all() for _, low, high in drawn]))


if __name__ == "__main__":
    tables = Path(sys.argv[1])
    cases = {
        "adult": lambda seed: every_fifth(tables / "adult.csv", "income"),
        "small": small,
        "concrete": lambda seed: every_fifth(tables / "concrete.csv", "strength"),
    }
    for name, data in cases.items():
        for control in ("embedding", "hypernetwork"):
            runs = [run(job_on(KIND, data(seed), seed=seed, control=control)) for seed in SEEDS]
            for arm, values in by_arm(runs, "test_mean_cost").items():
                print(name, control, arm, spread(values, 4), flush=True)
    for make, target in ((simulations.subscribers, "left"), (simulations.firings, "strength")):
        runs = [run(job_on(KIND, {"train": make(1000, seed), "target": target}, seed=seed)) for seed in SEEDS]
        held = [share_held(each, make(POPULATION, 9), seed) for seed, each in enumerate(runs)]
        print(f"all the 95% bands for {target} hold in", spread(held, 3), flush=True)

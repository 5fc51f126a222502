"""The model-based policy's loss and its stated bound against the sample count, on Garnet models.

python benchmarks/robust_samples.py. It writes docs/robust-rl-samples.png.
"""

import sys
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT / "tests"))

from raykiln.kinds.robust_rl.problem import uncertainty_set  # noqa: E402
from raykiln.kinds.robust_rl.tabular.iteration import solve_average, solve_policy  # noqa: E402
from support.controlling import planned, robust_job  # noqa: E402

SAMPLES, MODELS = (10, 30, 100, 300, 1000, 3000, 10_000, 100_000), 20


def loss_and_bound(name: str, samples: int, seed: int) -> tuple[float, float]:
    env = {"name": "garnet", "params": {"states": 20, "actions": 5, "branching": 10, "seed": seed}}
    job = robust_job(
        env=env, uncertainty={"set": name, "radius": 0.2}, epsilon=1e-3, learner={"samples": samples}, seed=seed
    )
    (problem, learned), uncertainty = planned(job), uncertainty_set(job.uncertainty, None)
    best = solve_average(problem.model, uncertainty).least_gain
    return best - solve_policy(learned.policy, problem.model, uncertainty).least_gain, learned.report["loss_bound"]


def main() -> None:
    figure = Figure(figsize=(7, 4.4), layout="constrained")
    axes = figure.subplots()
    for name, colour in (("tv", "C0"), ("chi2", "C1")):
        found = np.array([[loss_and_bound(name, samples, seed) for seed in range(MODELS)] for samples in SAMPLES])
        losses, bounds = found[..., 0], found[..., 1]
        print(
            f"{name}: {(losses <= bounds).sum()} of {losses.size} within the bound; mean losses {losses.mean(axis=1)}"
        )
        axes.plot(SAMPLES, bounds.mean(axis=1), "--", color=colour, label=f"{name}: stated bound")
        axes.plot(SAMPLES, np.maximum(losses.mean(axis=1), 0), "o-", color=colour, label=f"{name}: loss")
    axes.set_yscale("symlog", linthresh=1e-7)
    axes.set(xscale="log", xlabel="samples for each state and action", ylabel="robust gain lost", ylim=(0, 2))
    axes.set_title(f"Mean of {MODELS} Garnet(20, 5, 10) models, radius 0.2")
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(ROOT / "docs/robust-rl-samples.png", dpi=100)


if __name__ == "__main__":
    main()

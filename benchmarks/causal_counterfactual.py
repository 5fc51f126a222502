"""Counterfactual errors where the truth is known: python benchmarks/causal_counterfactual.py"""

import numpy as np
import simulations
from local_runs import SEEDS, job_on, run
from seeds import spread

import raykiln
from raykiln.checks.job import load_job
from raykiln.kinds.causal.counterfactual.additive import AdditiveNoise
from raykiln.kinds.causal.counterfactual.columns import preflight

NOISES = {
    "normal": lambda draw, shape: draw.normal(size=shape),
    "skewed": lambda draw, shape: draw.exponential(size=shape) - 1,
}


def errors(noise, rows: int, seed: int) -> dict[str, float]:
    """The RMSE of c and d in 2,000 new rows, once b is set to a fresh draw."""
    draw = np.random.default_rng(seed)
    data = {"files": simulations.causal_model(noise(draw, (4, rows))), "order": list("abcd")}
    job, new = job_on("causal.counterfactual", data, seed=seed), noise(draw, (4, 2000))
    seen, truth = (
        simulations.causal_model(new),
        simulations.causal_model(new, b := 0.8 * new[0] + 0.6 * noise(draw, 2000)),
    )
    additive = AdditiveNoise.fit(preflight(load_job(job).job, 1, None).data)
    answers = {
        "flow": raykiln.predict(run(job), seen.assign(planned=b), do={"b": "planned"})[list("abcd")].to_numpy(),
        "additive noise": additive.counterfactual(seen.to_numpy(), np.zeros((2000, 0)), {1: b}),
        "no change": seen.to_numpy(),
    }
    return {name: np.sqrt(np.mean((each - truth.to_numpy())[:, 2:] ** 2)) for name, each in answers.items()}


if __name__ == "__main__":
    for name, rows in (("normal", 5000), ("skewed", 5000), ("normal", 300)):
        found = [errors(NOISES[name], rows, seed) for seed in SEEDS]
        for arm in found[0]:
            print(f"{name} noise, {rows} rows, {arm}:", spread((each[arm] for each in found), 3), flush=True)

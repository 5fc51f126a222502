"""Robust PPO beside its baselines on the shipped jobs, and against the best gain on small random models.

python benchmarks/robust_outcomes.py [STUDY...]
"""

import functools
import sys

from local_runs import by_arm
from seeds import run_seeds, spread


def three_states() -> None:
    [runs] = run_seeds("robust-rl/three-states.yaml", [{}], 5)
    for arm, gains in by_arm(runs, "robust_gain").items():
        print(f"robust_gain, {arm}: {spread(gains, digits=3)}", flush=True)


def small_models() -> None:
    """Each model is trained with the seed 0 and the default budget."""
    variants = [
        {
            "env": {"name": "garnet", "params": {"states": states, "actions": 3, "branching": 3, "seed": states}},
            "uncertainty.set": name,
            "baseline": False,
        }
        for states, name in zip((3, 4, 5, 6, 7, 8), ("contamination", "double-sampling") * 3, strict=True)
    ]
    losses = [run.result["loss"] for [run] in run_seeds("robust-rl/three-states.yaml", variants, 1)]
    print(f"loss on Garnets of 3 to 8 states: {spread(losses, digits=4)}", flush=True)


def simulator(job: str) -> None:
    [runs] = run_seeds(f"robust-rl/{job}.yaml", [{}], 5)
    print(f"| {job} | Robust PPO | Plain PPO | Uniform randomisation |\n|---|---|---|---|")
    for name in ("nominal_gain", "robust_gain", "outside_gain", "worst_case_gain"):
        print(f"| `{name}` | {' | '.join(map(spread, by_arm(runs, name).values()))} |", flush=True)
    for run in runs:
        print({name: round(value, 4) for name, value in run.result.items() if name.endswith("gain")})


STUDIES = {
    "three-states": three_states,
    "small-models": small_models,
    **{job: functools.partial(simulator, job) for job in ("inverted-pendulum", "double-pendulum", "hopper")},
}

if __name__ == "__main__":
    for study in sys.argv[1:] or STUDIES:
        STUDIES[study]()

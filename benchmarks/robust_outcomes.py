"""Robust PPO beside plain PPO on the shipped jobs, and against the best gain on small random models.

python benchmarks/robust_outcomes.py [STUDY...]. It leaves the embedded services up.
"""

import sys

from seeds import run_seeds, spread


def three_states() -> None:
    [runs] = run_seeds("robust-rl/three-states.yaml", [[]], 5)
    for name in ("robust_gain", "baseline_robust_gain"):
        print(f"{name}: {spread((run.result[name] for run in runs), digits=3)}", flush=True)


def small_models() -> None:
    """Each model is trained with the seed 0 and the default budget."""
    variants = [
        [
            f"env={{name: garnet, params: {{states: {states}, actions: 3, branching: 3, seed: {states}}}}}",
            f"uncertainty.set={name}",
            "baseline=false",
        ]
        for states, name in zip((3, 4, 5, 6, 7, 8), ("contamination", "double-sampling") * 3, strict=True)
    ]
    losses = [run.result["loss"] for [run] in run_seeds("robust-rl/three-states.yaml", variants, 1)]
    print(f"loss on Garnets of 3 to 8 states: {spread(losses, digits=4)}", flush=True)


def inverted_pendulum() -> None:
    [runs] = run_seeds("robust-rl/inverted-pendulum.yaml", [[]], 3)
    metrics = [run.metrics() for run in runs]
    print("| Mass | Robust PPO | Plain PPO |\n|---|---|---|")
    for index, mass in metrics[0]["perturbed/at/mass"]:
        gains = [
            spread((each[name][index][1] for each in metrics), 3)
            for name in ("perturbed/gain", "perturbed/baseline_gain")
        ]
        print(f"| {mass:g} | {' | '.join(gains)} |", flush=True)


if __name__ == "__main__":
    for study in sys.argv[1:] or ("three_states", "small_models", "inverted_pendulum"):
        {each.__name__: each for each in (three_states, small_models, inverted_pendulum)}[study]()

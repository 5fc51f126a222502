"""The TV solver beside one linear program per row, and how a sweep grows with the model.

python benchmarks/robust_speed.py. Run it on an idle machine.
"""

import resource
import sys
import time
import timeit
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from raykiln.kinds.robust_rl.envs.examples import Garnet
from raykiln.kinds.robust_rl.tabular.sets import UncertaintySet
from support import primal
from support.controlling import planned, robust_job

TV = UncertaintySet("tv", 0.2)


def sweep_seconds(model, uncertainty) -> float:
    values = np.random.default_rng(0).random(model.states)
    return min(timeit.repeat(lambda: uncertainty.worst(model, values), number=1, repeat=4))


def main() -> None:
    model, values = Garnet(states=50, actions=10, branching=50).build(), np.random.default_rng(0).random(50)
    rows = zip(model.probabilities.reshape(-1, 50), model.successors.reshape(-1, 50), strict=True)
    started = time.perf_counter()
    expected = [primal.tv(p, values[successors], TV.radius) for p, successors in rows]
    theirs, ours = time.perf_counter() - started, sweep_seconds(model, TV)
    error = np.abs(TV.worst(model, values).ravel() - expected).max()
    print(
        f"Dense, 50 x 10: scipy {theirs:.2f} s, ours {ours * 1e3:.2f} ms, {theirs / ours:.0f}x, apart by {error:.0e}\n"
    )

    names = ("contamination", "tv", "chi2", "kl", "double-sampling")
    print(f"| Non-zeros | {' | '.join(names)} |\n{'|---' * 6}|")
    for states in (1000, 10_000, 100_000):
        model = Garnet(states=states, actions=10, branching=10).build()
        each = [sweep_seconds(model, UncertaintySet(name, 0.2)) / len(model.successors) for name in names]
        print(f"| {len(model.successors):,} | {' | '.join(f'{seconds * 1e9:.0f} ns' for seconds in each)} |")
    del model

    env = {"name": "garnet", "params": {"states": 100_000, "actions": 10, "branching": 10}}
    for learner in ("exact", "model-based"):
        started = time.perf_counter()
        sweeps = planned(robust_job(env=env, uncertainty={"radius": 0.2}, learner={"name": learner}))[1].step
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        print(f"\n{learner}, 100,000 x 10: {sweeps} sweeps, {time.perf_counter() - started:.1f} s, peak {peak:.0f} MiB")


if __name__ == "__main__":
    main()

"""Leduc poker with the exact oracle: our time to the NashConv that OpenSpiel's psro_v2 has after 15 iterations.

python benchmarks/psro_speed.py. It needs the extra `benchmarks`, and an idle machine.
"""

import sys
import time
from pathlib import Path

import numpy as np
import pyspiel
from open_spiel.python import policy, rl_environment
from open_spiel.python.algorithms import exploitability, policy_aggregator
from open_spiel.python.algorithms.psro_v2 import best_response_oracle, psro_v2

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.equilibria import iterate, psro_job

EPISODES = 1000


def theirs() -> tuple[float, float]:
    """The seconds leave out the NashConv, which ours compute at every iteration."""
    np.random.seed(1)
    started, game = time.perf_counter(), rl_environment.Environment("leduc_poker").game
    first = policy.TabularPolicy(game)
    solver = psro_v2.PSROSolver(
        game,
        best_response_oracle.BestResponseOracle(game=game, policy=first),
        sims_per_entry=EPISODES,
        initial_policies=[first.__copy__() for _ in range(2)],
        meta_strategy_method="nash",
        training_strategy_selector="probabilistic",
        sample_from_marginals=True,
    )
    for _ in range(15):
        solver.iteration()
    seconds = time.perf_counter() - started
    mixed = policy_aggregator.PolicyAggregator(game).aggregate(
        [0, 1], solver.get_policies(), solver.get_meta_strategies()
    )
    return seconds, exploitability.nash_conv(pyspiel.load_game("leduc_poker"), mixed)


def ours(target: float, payoffs: dict[str, object]) -> tuple[float, int, float]:
    started = time.perf_counter()
    job = psro_job(game={"name": "leduc_poker"}, oracle={"name": "exact"}, iterations=100, payoffs=payoffs)
    state = next(state for state in iterate(job) if state.measures["nash_conv"] <= target)
    return time.perf_counter() - started, state.iteration, state.measures["nash_conv"]


def main() -> None:
    seconds, target = theirs()
    print("| Implementation | Payoffs | Iterations | NashConv | Seconds | Share |\n|---|---|---|---|---|---|")
    print(f"| psro_v2 | {EPISODES} episodes a cell | 15 | {target:.2f} | {seconds:.1f} | 1 |")
    for label, payoffs in {"exact": {}, f"{EPISODES} episodes a cell": {"exact": False, "episodes": EPISODES}}.items():
        own, iterations, reached = ours(target, payoffs)
        print(f"| ours | {label} | {iterations} | {reached:.2f} | {own:.2f} | {own / seconds:.3f} |")


if __name__ == "__main__":
    main()

"""What limits a learned response in bargaining: its return against a fixed opponent, beside the exact best one.

python benchmarks/psro_responses.py [responses | loop]

The opponent agrees to any offer that leaves it 6 of its 10, and else asks for the whole pool. Its offers tell nothing,
so a best response follows from a recursion over the deals that its refusals leave possible. The second study changes
one thing at a time in the whole loop.
"""

import collections
import functools
import sys
from pathlib import Path

import numpy as np
from seeds import JOBS, spread

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from raykiln.checks.job import load_job
from raykiln.engines.tasks.loop import Stopwatch
from raykiln.engines.tasks.parallel_map import IN_THIS_PROCESS
from raykiln.kinds.psro.games.catalogue import is_symmetric, load_game
from raykiln.kinds.psro.oracles.learned import learned_oracle
from raykiln.kinds.psro.payoffs import Simulator
from raykiln.kinds.psro.play import Uniform
from raykiln.kinds.psro.state import State
from raykiln.spec.placement import Placement
from support.equilibria import iterate

WANTS, EPISODES, SEEDS = 6, 20_000, range(3)
SMALL = {"oracle.steps": 60_000, "exploration": None}
RESPONSES = {
    "60,000 decisions": ({}, 1),
    "no entropy bonus": ({"oracle.entropy": 0}, 1),
    "entropy 0.1": ({"oracle.entropy": 0.1}, 1),
    "one seat": ({"game.random_seats": False}, 1),
    "4 times the decisions": ({"oracle.steps": 240_000}, 1),
    "4 responses, each from the last": ({}, 4),
    "16 times the decisions": ({"oracle.steps": 960_000}, 1),
}
SHORT = SMALL | {"iterations": 12, "payoffs.episodes": 1000, "regret": {"every": 12, "episodes": 8000}}
LOOPS = {
    "fresh weights": {"oracle.start": "fresh"},
    "fresh weights, uniform mixtures": {"oracle.start": "fresh", "solver": "uniform"},
    "warm starts": {},
    "fresh weights, 200,000 decisions": {"oracle.start": "fresh", "oracle.steps": 200_000, "oracle.batch": 8000},
}


def bargaining(seed: int, changes: dict):
    return load_job(JOBS / "psro/bargaining.yaml", {"oracle.batch": 2000, "seed": seed} | changes).job


class Stubborn:
    def __init__(self, game) -> None:
        self._game = game

    def probabilities(self, views) -> np.ndarray:
        seen, first, rows = views.observations, self._game.turns + 2, np.arange(len(views.masks))
        pool = seen[:, first : first + 24].reshape(-1, 3, 8).sum(axis=2) - 1
        values = seen[:, first + 24 : first + 57].reshape(-1, 3, 11).sum(axis=2) - 1
        offers = seen[:, first + 57 : first + 57 + 24 * self._game.turns].reshape(len(rows), -1, 3, 8).sum(axis=3) - 1
        left = pool - offers[rows, seen[:, 1:first].argmax(axis=1) - 1]
        agrees = views.masks[:, -1] & ((left * values).sum(axis=1) >= WANTS)
        everything = (self._game.offers == pool[:, None]).all(axis=2)
        return np.column_stack([everything & ~agrees[:, None], agrees]).astype(float)


def best_return(game, role: int) -> float:
    alike = collections.defaultdict(list)
    for deal, (pool, values) in enumerate(zip(game.pools, game.values, strict=True)):
        alike[*pool, *values[role]].append(deal)

    @functools.cache
    def total(deals: tuple[int, ...], made: int) -> float:
        """Over the deals that are still possible. The game ends with its last offer, which nobody can take."""
        if not deals or made >= game.turns - 1:
            return 0.0
        offers, possible = game.offers[game.legal[deals[0], :-1]], np.array(deals)
        taken = (game.pools[deals[0]] - offers) @ game.values[possible, 1 - role].T >= WANTS
        worths = offers @ game.values[deals[0], role] * game.discount**made
        return max(
            worth * takers.sum() + total(tuple(possible[~takers].tolist()), made + 2)
            for worth, takers in zip(worths, taken, strict=True)
        )

    return sum(total(tuple(deals), role) for deals in alike.values()) / len(game.pools)


def share_of_the_best(job, responses: int) -> float:
    game, symmetric, ones = load_game(job.game), is_symmetric(job.game), np.ones((2, 1, 1))
    state, policy = State(((Stubborn(game),),) * (2 - symmetric), ones, ones, ones[0], ones), Uniform()
    for index in range(responses):
        seeded = job.model_copy(update={"seed": 10 * job.seed + index})
        with learned_oracle(seeded, False, Placement(1), Stopwatch()) as oracle:
            policy, _ = oracle.respond(state, 0, 0, policy)
    pairs = np.tile([0, 1], (EPISODES, 1))
    got = Simulator(job.game, IN_THIS_PROCESS).returns([policy, Stubborn(game)], pairs, symmetric, (0,))[:, 0].mean()
    return got / np.mean([best_return(game, role) for role in range(1 + symmetric)])


def responses() -> None:
    game = load_game(bargaining(0, {}).game)
    print(f"The best response gets {best_return(game, 0):.2f} if it opens, and else {best_return(game, 1):.2f}.")
    for label, (changes, count) in RESPONSES.items():
        shares = [share_of_the_best(bargaining(seed, SMALL | changes), count) for seed in SEEDS]
        print(f"| {label} | {spread(shares)} |", flush=True)


def loop() -> None:
    for label, changes in LOOPS.items():
        ends = [list(iterate(bargaining(seed, SHORT | changes)))[-1].measures for seed in SEEDS]
        cells = [spread(each[name] for each in ends) for name in ("welfare", "nash_conv_lower_bound")]
        print(f"| {label} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    for study in sys.argv[1:] or ("responses", "loop"):
        {"responses": responses, "loop": loop}[study]()

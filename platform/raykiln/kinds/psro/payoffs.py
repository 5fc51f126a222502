"""Fill the new cells of the empirical game, and measure a solution: its welfare, and the gain from leaving it."""

from collections.abc import Sequence

import numpy as np

from raykiln.engines.tasks.parallel_map import ParallelMap, random_stream
from raykiln.kinds.psro.games.catalogue import load_game
from raykiln.kinds.psro.games.settings import GameSettings
from raykiln.kinds.psro.games.tree import Tree
from raykiln.kinds.psro.play import Policy, play
from raykiln.kinds.psro.state import Populations, State


class Plans:
    """Each member's plan in a game tree, computed once. Populations must only ever grow."""

    def __init__(self, tree: Tree) -> None:
        self.tree = tree
        self._plans: tuple[list[np.ndarray], ...] = ([], [])

    def of(self, seat: int, population: Sequence[Policy]) -> list[np.ndarray]:
        side, known = self.tree.sides[seat], self._plans[seat]
        known += [side.plan(policy.probabilities(side.views)) for policy in population[len(known) :]]
        return known[: len(population)]

    def mixed(self, seat: int, population: Sequence[Policy], mixture: np.ndarray) -> np.ndarray:
        plans = self.of(seat, population)
        return np.sum([mixture[index] * plans[index] for index in np.flatnonzero(mixture)], axis=0)

    def extend(self, payoffs: np.ndarray, populations: Populations) -> np.ndarray:
        """`payoffs` with a row and a column for the newest members."""
        table, (rows, columns) = _grown(payoffs), (self.of(0, populations[0]), self.of(1, populations[-1]))
        for seat, matrix in enumerate((self.tree.payoffs[0], self.tree.payoffs[1].T)):
            of_new_row, of_new_column = rows[-1] @ matrix, matrix @ columns[-1]
            table[seat, -1, :] = [of_new_row @ plan for plan in columns]
            table[seat, :, -1] = [plan @ of_new_column for plan in rows]
        return table


class Simulator:
    def __init__(self, game: GameSettings, parallel_map: ParallelMap) -> None:
        self._game, self._map = game, parallel_map

    def returns(self, policies: Sequence[Policy], pairs: np.ndarray, swaps: bool, key: tuple[int, ...]) -> np.ndarray:
        """[episodes, 2]: what each of an episode's pair got. With `swaps` they change seats every second episode."""
        swapped = (np.arange(len(pairs)) % 2 * swaps).astype(bool)[:, None]
        lineups, chunk = np.where(swapped, pairs[:, ::-1], pairs), load_game(self._game).chunk
        chunks = [(lineups[first : first + chunk], (*key, first)) for first in range(0, len(lineups), chunk)]
        returns = np.concatenate(self._map(_play_chunk, (self._game, policies), chunks))
        return np.where(swapped, returns[:, ::-1], returns)

    def extend(
        self, payoffs: np.ndarray, errors: np.ndarray, populations: Populations, episodes: int, key: tuple[int, ...]
    ) -> tuple[np.ndarray, np.ndarray]:
        """The payoffs and their standard errors, with a row and a column for the newest members."""
        size, symmetric = len(populations[0]), len(populations) == 1
        cells = [(size - 1, j) for j in range(size)] + [(i, size - 1) for i in range(size - 1) if not symmetric]
        policies = [policy for population in populations for policy in population]
        pairs = np.repeat(np.array(cells) + (0, len(policies) - size), episodes, axis=0)  # noqa: RUF005
        samples = self.returns(policies, pairs, symmetric, key).reshape(len(cells), episodes, 2)
        payoffs, errors = _grown(payoffs), _grown(errors)
        for (i, j), returns in zip(cells, samples, strict=True):
            if symmetric and i == j:
                returns = returns.mean(axis=1, keepdims=True)
            payoffs[:, i, j], errors[:, i, j] = returns.mean(axis=0), returns.std(axis=0, ddof=1) / episodes**0.5
            if symmetric:
                payoffs[:, j, i], errors[:, j, i] = payoffs[::-1, i, j], errors[::-1, i, j]
        return payoffs, errors


def _play_chunk(shared: tuple[GameSettings, Sequence[Policy]], chunk: tuple[np.ndarray, tuple[int, ...]]) -> np.ndarray:
    return play(load_game(shared[0]), shared[1], chunk[0], random_stream(*chunk[1]))


def _grown(table: np.ndarray) -> np.ndarray:
    return np.pad(table, ((0, 0), (0, 1), (0, 1)))


def exact_values(state: State, plans: Plans) -> tuple[np.ndarray, np.ndarray]:
    """Each seat's expected return under the mixtures, and under its best response to the other's."""
    mixed = [plans.mixed(seat, state.population(seat), state.mixture(seat)) for seat in (0, 1)]
    gains = [plans.tree.gains(seat, mixed[1 - seat]) for seat in (0, 1)]
    best = [plans.tree.sides[seat].best(gains[seat])[0] for seat in (0, 1)]
    return np.array([mixed[seat] @ gains[seat] for seat in (0, 1)]), np.array(best)


def simulated_values(state: State) -> tuple[np.ndarray, float]:
    """Each seat's expected return in the empirical game, and the standard error of their sum, at most."""
    weights = np.outer(state.mixture(0), state.mixture(1))
    errors = weights * state.errors.sum(axis=0)
    if len(state.populations) == 1:  # A cell and its mirror image come from the same episodes.
        errors = np.tril(errors) + np.tril(errors.T, -1)
    return (weights * state.payoffs).sum(axis=(1, 2)), float(np.linalg.norm(errors))

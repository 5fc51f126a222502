"""A small game in sequence form, where payoffs are matrix products and a best response is one sweep.

A sequence is a player's own actions so far, named by the last: 1 + state * actions + action, or 0 for none.
A plan gives each sequence the probability that its player takes all of it. Mixing plans mixes policies
with the right weight at every state, which averaging their action probabilities would not.
"""

import itertools
import math
import random
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyspiel

from raykiln.kinds.psro.games.interface import Game, Views
from raykiln.kinds.psro.games.loading import explaining
from raykiln.kinds.psro.games.lockstep import Decision, views_of
from raykiln.kinds.psro.games.spiel import SpielGame
from raykiln.kinds.psro.games.table import TableGame

MOST_HISTORIES = 1_000_000
_MOST_NUMBERS = 100_000_000
"""In the observations and masks of all states."""
_PROBES = 30

_Sequences = tuple[int, int]


@dataclass(frozen=True)
class Side:
    """One player's information states."""

    views: Views
    parents: np.ndarray
    """The sequence that leads to each state."""
    levels: list[np.ndarray]
    """The states, by the number of own decisions before them."""

    def plan(self, probabilities: np.ndarray) -> np.ndarray:
        plan = np.ones(1 + self.views.masks.size)
        by_state = plan[1:].reshape(self.views.masks.shape)
        for states in self.levels:
            rows = probabilities[states].astype(np.float64)
            by_state[states] = plan[self.parents[states], None] * rows / rows.sum(axis=1, keepdims=True)
        return plan

    def best(self, gains: np.ndarray) -> tuple[float, np.ndarray]:
        """The most that can be had when each sequence pays `gains`, and each state's action for it."""
        gains, choices = gains.copy(), np.zeros(len(self.parents), dtype=np.int64)
        by_state = gains[1:].reshape(self.views.masks.shape)
        for states in reversed(self.levels):
            options = np.where(self.views.masks[states], by_state[states], -np.inf)
            choices[states] = options.argmax(axis=1)
            np.add.at(gains, self.parents[states], options.max(axis=1))
        return float(gains[0]), choices


@dataclass(frozen=True)
class Tree:
    sides: tuple[Side, Side]
    payoffs: tuple[Any, Any]
    """For each seat a sparse matrix, [its sequences, the other's], of returns times chance's probability."""

    def gains(self, seat: int, other_plan: np.ndarray) -> np.ndarray:
        return self.payoffs[seat] @ other_plan


class NoTree(Exception):
    """The message says why."""


def require_plausible(game: Game) -> None:
    """Raise NoTree where a few random playouts show that there is none. This takes milliseconds."""
    if isinstance(game, TableGame):
        return
    if not isinstance(game, SpielGame):
        raise NoTree("can only be simulated")
    if game.spiel.get_type().chance_mode == pyspiel.GameType.ChanceMode.SAMPLED_STOCHASTIC:
        raise NoTree("does not list its chance outcomes")
    if game.spiel.get_type().short_name == "efg_game":
        return  # A file's limit bounds its tree, and the estimate is far off for a lopsided one.
    # Knuth's estimate: the product of the choices along a random path has the number of leaves as its mean.
    chooser, total = random.Random(0), 0
    for _ in range(_PROBES):
        state, leaves = game.spiel.new_initial_state(), 1
        while not state.is_terminal():
            roles = game.roles_to_move(state)
            options = [state.legal_actions(role) for role in roles] or [state.legal_actions()]
            leaves *= math.prod(map(len, options))
            if total + leaves > 20 * _PROBES * MOST_HISTORIES:
                raise NoTree(f"has far more than {MOST_HISTORIES:,} histories")
            game.apply(state, roles, [chooser.choice(each) for each in options])
        total += leaves
    if not game.has_keys:
        raise NoTree("does not name its information states")


def walk(game: Game) -> Tree:
    from scipy.sparse import csr_array

    require_plausible(game)
    walker = _Walker(game)
    if isinstance(game, SpielGame):
        for swap in range(1 + game.random_seats):
            with explaining(game.title):
                walker.walk_spiel(game, swap, 1 / (1 + game.random_seats))
    elif isinstance(game, TableGame):
        walker.walk_table(game)
    first, second = walker.side(0), walker.side(1)
    own, other, *returns = np.array(walker.leaves).T
    places, shape = (
        (own.astype(np.int64), other.astype(np.int64)),
        (1 + first.views.masks.size, 1 + second.views.masks.size),
    )
    return Tree(
        (first, second), (csr_array((returns[0], places), shape), csr_array((returns[1], places), shape).T.tocsr())
    )


class _Walker:
    def __init__(self, game: Game) -> None:
        self._game, self._histories = game, 0
        self._numbers: tuple[dict[str, int], ...] = ({}, {})
        self._decisions: tuple[list[Decision], ...] = ([], [])
        self._parents: tuple[list[int], ...] = ([], [])
        self.leaves: list[tuple[int, int, float, float]] = []

    def _add(self, decision: Decision, parent: int) -> None:
        seat, game = decision.seat, self._game
        self._numbers[seat][decision.key] = len(self._parents[seat])
        self._decisions[seat].append(decision)
        self._parents[seat].append(parent)
        if sum(map(len, self._parents)) * (game.actions + game.observation_size) > _MOST_NUMBERS:
            raise NoTree("has too many information states to hold")

    def walk_table(self, game: TableGame) -> None:
        for seat, count in enumerate(game.payoffs.shape[1:]):
            self._add(Decision(seat, [1.0], range(count)), 0)
        self.leaves += [(1 + i, 1 + j, *game.payoffs[:, i, j]) for i, j in np.ndindex(game.payoffs.shape[1:])]

    def walk_spiel(self, game: SpielGame, swap: int, chance: float) -> None:
        stack: list[tuple[Any, float, _Sequences]] = [(game.spiel.new_initial_state(), chance, (0, 0))]
        while stack:
            state, chance, sequences = stack.pop()
            self._histories += 1
            if self._histories + len(stack) > MOST_HISTORIES:
                raise NoTree(f"has more than {MOST_HISTORIES:,} histories")
            if state.is_terminal():
                returns = state.returns()
                self.leaves.append((*sequences, chance * returns[swap], chance * returns[1 - swap]))
            elif state.is_chance_node():
                stack += [(state.child(outcome), chance * odds, sequences) for outcome, odds in state.chance_outcomes()]
            else:
                roles = game.roles_to_move(state)
                numbers = [self._number(game, state, role, role ^ swap, sequences[role ^ swap]) for role in roles]
                options = [state.legal_actions(role) for role in roles]
                if math.prod(map(len, options)) > MOST_HISTORIES:
                    raise NoTree(f"has more than {MOST_HISTORIES:,} histories")
                for actions in itertools.product(*options):
                    child, after = state.clone(), list(sequences)
                    game.apply(child, roles, actions)
                    for role, number, action in zip(roles, numbers, actions, strict=True):
                        after[role ^ swap] = 1 + number * game.actions + action
                    stack.append((child, chance, (after[0], after[1])))

    def _number(self, game: SpielGame, state: Any, role: int, seat: int, parent: int) -> int:
        if (key := game.key(state, role)) not in self._numbers[seat]:
            self._add(game.decision(state, role, seat, keys=True), parent)
        if self._parents[seat][number := self._numbers[seat][key]] != parent:
            raise NoTree("lets a player forget their own moves")
        return number

    def side(self, seat: int) -> Side:
        depths: list[int] = []
        for parent in self._parents[seat]:
            depths.append(depths[(parent - 1) // self._game.actions] + 1 if parent else 0)
        levels = [np.flatnonzero(np.equal(depths, depth)) for depth in range(max(depths, default=-1) + 1)]
        parents = np.array(self._parents[seat], dtype=np.int64)
        return Side(views_of(self._game, self._decisions[seat], keys=True), parents, levels)

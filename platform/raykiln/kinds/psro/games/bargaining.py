"""OpenSpiel's bargaining, played on arrays of many episodes at once.

The deals, the offers and the observations are OpenSpiel's own, so a policy also plays on OpenSpiel's states.
"""

from typing import Any

import numpy as np

from raykiln.kinds.psro.games.interface import Matches, Turn, Views
from raykiln.kinds.psro.games.spiel import SpielGame

_MOST_ITEMS, _MOST_VALUE = 7, 10


def _unary(numbers: np.ndarray, most: int) -> np.ndarray:
    """OpenSpiel writes the number n as n + 1 ones."""
    return (numbers[..., None] >= np.arange(most + 1)).reshape(*numbers.shape[:-1], -1).astype(np.float32)


class Bargaining(SpielGame):
    chunk = 2000

    def __init__(self, spiel: Any, random_seats: bool, title: str | None = None) -> None:
        super().__init__(spiel, random_seats, title)
        params, deals = spiel.get_parameters(), spiel.all_instances()
        self.turns, self.discount, self._ends_by_chance = params["max_turns"], params["discount"], params["prob_end"]
        self.pools = np.array([deal.pool for deal in deals])
        self.values = np.array([deal.values for deal in deals])
        """[deal, role, item]"""
        self.offers = np.array([offer.quantities for offer in spiel.all_offers()])
        """[action, item]: what the proposer keeps. The one action after these agrees."""
        self.legal = np.pad((self.offers <= self.pools[:, None]).all(axis=2), ((0, 0), (0, 1)))
        self.seen_pools, self.seen_offers = _unary(self.pools, _MOST_ITEMS), _unary(self.offers, _MOST_ITEMS)
        self.seen_values = _unary(self.values, _MOST_VALUE)

    def start(self, count: int, random: np.random.Generator, keys: bool = False) -> Matches:
        return super().start(count, random, keys) if keys or self._ends_by_chance else _Talks(self, count, random)


class _Talks:
    """The arrays have a row for each episode that is still going. All of those have had the same number of offers."""

    def __init__(self, game: Bargaining, count: int, random: np.random.Generator) -> None:
        self._game, self.returns, self._going = game, np.zeros((count, 2)), np.arange(count)
        self.deals = random.integers(len(game.pools), size=count)
        self.openers = random.integers(1 + game.random_seats, size=count)
        self._offers = np.zeros((count, 0), dtype=np.int64)

    def turn(self) -> Turn | None:
        game, (count, made) = self._game, self._offers.shape
        if not count or made == game.turns:
            return None
        known = [
            game.seen_pools[self.deals],
            game.seen_values[self.deals, made % 2],
            game.seen_offers[self._offers].reshape(count, -1),
        ]
        # An observation: whether they agreed, the number of offers as one-hot, what is known, and our own two roles.
        seen, first = np.zeros((count, game.observation_size), dtype=np.float32), game.turns + 2
        np.concatenate(known, axis=1, out=seen[:, first : first + sum(part.shape[1] for part in known)])
        seen[:, 1 + made] = 1
        if game.random_seats:
            seen[:, made % 2 - 2] = 1
        masks = game.legal[self.deals]
        masks[:, -1] = made > 0
        return Turn(self._going, self.openers ^ made % 2, Views(seen, masks))

    def play(self, actions: np.ndarray) -> None:
        game, made = self._game, self._offers.shape[1]
        if (agreed := actions == len(game.offers)).any():
            deals, kept = self.deals[agreed], game.offers[self._offers[agreed, -1]]
            for role, items in ((made % 2, game.pools[deals] - kept), (1 - made % 2, kept)):
                worth = (game.values[deals, role] * items).sum(axis=1) * game.discount ** (made - 1)
                self.returns[self._going[agreed], self.openers[agreed] ^ role] = worth
        self._going, self.deals, self.openers = self._going[~agreed], self.deals[~agreed], self.openers[~agreed]
        self._offers = np.column_stack([self._offers, actions])[~agreed]

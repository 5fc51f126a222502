"""A one-shot game from two payoff tables."""

import numpy as np

from raykiln.kinds.psro.games.interface import Game, Matches, Turn, Views


class TableGame(Game):
    chunk = 4096
    observation_size = 1

    def __init__(self, payoffs: np.ndarray) -> None:
        self.payoffs = payoffs
        """[seat, the row player's action, the column player's]"""
        self.title = f"a {payoffs.shape[1]} by {payoffs.shape[2]} table"
        self.actions = max(payoffs.shape[1:])
        self.asymmetry = asymmetry_of(payoffs)
        self.return_ranges = np.stack([payoffs.min(axis=(1, 2)), payoffs.max(axis=(1, 2))], axis=1)

    def views(self, seats: np.ndarray) -> Views:
        masks = np.arange(self.actions) < np.array(self.payoffs.shape[1:])[seats, None]
        return Views(np.ones((len(seats), 1), dtype=np.float32), masks, [""] * len(seats))

    def start(self, count: int, random: np.random.Generator, keys: bool = False) -> Matches:
        return _OneShot(self, count)


def asymmetry_of(payoffs: np.ndarray) -> str | None:
    row, column = payoffs
    if row.shape != row.T.shape:
        return f"the game is not symmetric: the players have {row.shape[0]} and {row.shape[1]} actions"
    for i, j in np.argwhere(np.abs(row - column.T) > 1e-12 * np.abs(payoffs).max())[:1]:
        return f"the game is not symmetric: row[{i}][{j}] is {row[i, j]:g} and column[{j}][{i}] is {column[j, i]:g}"
    return None


class _OneShot:
    def __init__(self, game: TableGame, count: int) -> None:
        self._game, self._over = game, False
        self.returns = np.zeros((count, 2))

    def turn(self) -> Turn | None:
        if self._over:
            return None
        episodes, seats = np.divmod(np.arange(self.returns.size), 2)
        return Turn(episodes, seats, self._game.views(seats))

    def play(self, actions: np.ndarray) -> None:
        self.returns, self._over = self._game.payoffs[:, actions[::2], actions[1::2]].T, True

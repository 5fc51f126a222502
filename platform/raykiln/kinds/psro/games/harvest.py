"""The two-player Harvest dilemma of the Ex²PSRO paper, on arrays of many episodes at once.

Apples regrow only near other apples, so players who take them all end the game for both.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from raykiln.errors import InputError, suggest
from raykiln.kinds.psro.games.interface import MOST_MOVES, Game, Matches, Turn, Views

MAPS = {
    "sparse": ("P.....P", "..AAA..", ".AAAAA.", "..AAA..", "P.....P"),
    "dense": ("PAA.A.P", ".A.A.AA", "AAA.AAA", "AA.A.A.", "P.A.AAP"),
}
FORWARD, RIGHT, BACK, LEFT, TURN_RIGHT, TURN_LEFT, FIRE, WAIT = range(8)
TIMEOUT_STEPS = 25
REGROWTH = np.array([0, 0.005, 0.02, 0.05])
"""By the number of apples within a distance of 2."""

# The field is one row of cells, with walls around it as deep as a player sees.
_SIGHT = 7
VIEW_SHAPE = (4, 3, _SIGHT)
"""[channel, lane, distance]"""
_WIDTH = 7 + 2 * _SIGHT
_HEADINGS = np.array([-_WIDTH, 1, _WIDTH, -1])
_WINDOWS = _HEADINGS[:, None, None] * np.arange(_SIGHT) + np.roll(_HEADINGS, -1)[:, None, None] * np.c_[[-1, 0, 1]]
"""[heading, lane, distance]: offsets from the player, who stands at the start of the middle lane."""
_NOWHERE = -1


def cell(row: int, column: int) -> int:
    return (row + _SIGHT) * _WIDTH + column + _SIGHT


class Harvest(Game):
    actions = 8
    observation_size = 4 * 3 * _SIGHT
    chunk = 128

    def __init__(self, params: Mapping[str, Any]) -> None:
        for key in set(params) - {"map", "steps"}:
            raise InputError.at(
                f"game.params.{key}", f"harvest has no such parameter. {suggest(key, ['map', 'steps'])}"
            )
        name, self.steps = params.get("map", "sparse"), params.get("steps", 1000)
        if not isinstance(name, str) or name not in MAPS:
            raise InputError.at("game.params.map", f"there is no map {name!r}. {suggest(str(name), MAPS)}")
        if type(self.steps) not in (int, float) or not 1 <= self.steps <= MOST_MOVES or self.steps % 1:
            raise InputError.at(
                "game.params.steps", f"expected a whole number from 1 to {MOST_MOVES:,}, got {self.steps!r}."
            )
        self.title = f"harvest, on the {name} map"
        signs = np.pad(np.array([list(row) for row in MAPS[name]]), _SIGHT, constant_values="#").ravel()
        self.walls, self.orchard, self.spawns = signs == "#", np.flatnonzero(signs == "A"), np.flatnonzero(signs == "P")
        self.hint_size = len(self.orchard) + 6
        rows, columns = np.divmod(self.orchard, _WIDTH)
        self.near = (np.hypot(rows - rows[:, None], columns - columns[:, None]) <= 2).astype(np.float32)

    def start(self, count: int, random: np.random.Generator, keys: bool = False) -> Matches:
        return Fields(self, count, random)


class Fields:
    """The arrays have a row for each episode that is still going."""

    def __init__(self, game: Harvest, count: int, random: np.random.Generator) -> None:
        self._game, self._random, self._step = game, random, 0
        self.returns = np.zeros((count, 2))
        self.going = np.arange(count)
        self.apples = np.zeros((count, len(game.walls)), dtype=bool)
        self.apples[:, game.orchard] = True
        self.places = game.spawns[random.random((count, len(game.spawns))).argsort(axis=1)[:, :2]]
        self.headings = random.integers(4, size=(count, 2))
        self.timeouts = np.zeros((count, 2), dtype=np.int64)

    def _sight(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """[episode, seat, lane, distance]: the cells in view, which are walls, and which holds the other player."""
        cells = self.places[:, :, None, None] + _WINDOWS[self.headings]
        others = np.where(self.timeouts == 0, self.places, _NOWHERE)[:, ::-1, None, None]
        return cells, self._game.walls[cells], cells == others

    def turn(self) -> Turn | None:
        if not (count := len(self.going)):
            return None
        cells, walls, others = self._sight()
        apples = self.apples[np.arange(count)[:, None, None, None], cells]
        # Four channels: empty, wall, apple, and player, which is 1 for oneself and -1 for the other.
        seen = np.stack([~(walls | apples | others), walls, apples, others], axis=2).astype(np.float32)
        seen[:, :, 3] *= -1
        seen[:, :, 0, 1, 0], seen[:, :, 3, 1, 0] = 0, 1
        # A player who was hit still has turns, to wait in, so that a discount counts the time lost.
        away = self.timeouts.ravel() > 0
        observations, masks = seen.reshape(2 * count, -1), ~away[:, None] | (np.arange(8) == WAIT)
        observations[away] = 0
        return Turn(self.going.repeat(2), np.arange(2 * count) % 2, Views(observations, masks), self._hints())

    def _hints(self) -> np.ndarray:
        """The time left, how long each player is still away, and the apples."""
        hints = np.empty((len(self.going), 2, self._game.hint_size), dtype=np.float32)
        apples = self.apples[:, None, self._game.orchard]
        hints[:, :, 0], hints[:, :, 1] = 2 - 4 * self._step / self._game.steps, 4 * apples.mean(axis=2)
        hints[:, :, 2], hints[:, :, 3] = self.timeouts / 10, self.timeouts > 0
        hints[:, :, 4:6], hints[:, :, 6:] = hints[:, ::-1, 2:4], apples
        return hints.reshape(2 * len(hints), -1)

    def play(self, actions: np.ndarray) -> None:
        actions, rows = actions.reshape(-1, 2), np.arange(len(self.going))[:, None]
        back = self.timeouts == 1
        hit = self._hits(actions == FIRE)
        self.timeouts = np.where(hit, TIMEOUT_STEPS, np.maximum(self.timeouts - 1, 0))
        present = (self.timeouts == 0) & ~back

        aims = self.places + _HEADINGS[(self.headings + actions) % 4] * (actions <= LEFT)
        aims = np.where(self._game.walls[aims], self.places, aims)
        clash = (aims[:, :1] == aims[:, 1:]) & present.all(axis=1, keepdims=True)
        self.places = np.where(present & ~clash, aims, self.places)
        self.headings = (self.headings + (actions == TURN_RIGHT) - (actions == TURN_LEFT)) % 4
        for row, seat in np.argwhere(back):
            free = self._game.spawns[self._game.spawns != self.places[row, 1 - seat]]
            self.places[row, seat], self.headings[row, seat] = self._random.choice(free), self._random.integers(4)

        self.returns[self.going] += self.apples[rows, self.places] & present
        orchard = self._game.orchard
        trodden = (np.where(present, self.places, _NOWHERE)[:, :, None] == orchard).any(axis=1)
        left = self.apples[:, orchard] & ~trodden
        chances = REGROWTH[np.minimum(left @ self._game.near, 3).astype(np.int64)]
        self.apples[:, orchard] = left | ((self._random.random(left.shape) < chances) & ~trodden)

        self._step += 1
        if not (goes_on := left.any(axis=1) & (self._step < self._game.steps)).all():
            self.going, self.apples, self.places = self.going[goes_on], self.apples[goes_on], self.places[goes_on]
            self.headings, self.timeouts = self.headings[goes_on], self.timeouts[goes_on]

    def _hits(self, firing: np.ndarray) -> np.ndarray:
        """Who is hit. The field is a rectangle, so no wall ever stands between two players."""
        if not firing.any():
            return firing
        lands = firing & self._sight()[2].any(axis=(2, 3))
        return lands[:, ::-1] & ~lands

"""A run's populations and mixtures, as a policy that plays."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, Self

import numpy as np

from raykiln.engines.rl.network import draw
from raykiln.engines.tasks.parallel_map import IN_THIS_PROCESS
from raykiln.engines.tasks.saved import Saved, read_model
from raykiln.errors import InputError
from raykiln.kinds.psro.arguments import finite_array, require_in_space, require_seat, require_state, require_whole
from raykiln.kinds.psro.games.catalogue import SelfContained, load_game
from raykiln.kinds.psro.games.harvest import VIEW_SHAPE
from raykiln.kinds.psro.games.interface import Game, Views
from raykiln.kinds.psro.games.lockstep import views_of
from raykiln.kinds.psro.games.settings import GameSettings
from raykiln.kinds.psro.games.spiel import SpielGame
from raykiln.kinds.psro.games.table import TableGame
from raykiln.kinds.psro.games.tree import NoTree, walk
from raykiln.kinds.psro.games.zoo import ZooGame, action_mask
from raykiln.kinds.psro.payoffs import Plans, Simulator
from raykiln.kinds.psro.play import Tabular
from raykiln.kinds.psro.regret import verdict
from raykiln.kinds.psro.scoring import changed_game, exact_scores, simulated_scores
from raykiln.kinds.psro.state import State
from raykiln.plugins.protocol import Model
from raykiln.runs.folder import RunFolder
from raykiln.storage.store import Store

_MOST_EPISODES = 10**7
_MOST_SEED = 2**128


class Population(Model):
    """It also serves wherever OpenSpiel takes a policy, as in `exploitability.nash_conv(game, population)`."""

    def __init__(self, settings: GameSettings, state: State) -> None:
        self.settings, self.state = settings, state
        self.mixtures = [state.mixture(seat) for seat in (0, 1)]
        self.has_tables = isinstance(state.populations[0][-1], Tabular)

    @property
    def game(self) -> Game:
        return load_game(self.settings)

    def player(self, seat: int, seed: int | None = None) -> "Player":
        require_whole("seed", seed or 0, 0, _MOST_SEED)
        return Player(self, require_seat(seat), np.random.default_rng(seed))

    def play(self, episodes: int = 1000, seed: int = 0) -> np.ndarray:
        """The returns, [episodes, seats], when both seats draw from their mixtures."""
        require_whole("episodes", episodes, 1, _MOST_EPISODES)
        require_whole("seed", seed, 0, _MOST_SEED)
        random, size = np.random.default_rng(seed), self.state.iteration + 1
        pairs = np.stack(
            [random.choice(size, episodes, p=self.mixtures[seat]) + seat * size for seat in (0, 1)], axis=1
        )
        policies = [*self.state.population(0), *self.state.population(1)]
        return Simulator(self.settings, IN_THIS_PROCESS).returns(policies, pairs, False, (seed,))

    def predict(self, batch: Any) -> dict[str, np.ndarray]:
        """For the decision in each row: each action's probability, and the likeliest action."""
        from raykiln.kinds.psro.serving import probabilities_in  # It imports pandas.

        odds = probabilities_in(self, batch)
        return {"prediction": odds.argmax(axis=1), "probability": odds}

    def example(self) -> Any:
        from raykiln.kinds.psro.serving import serve

        return serve(self).example

    def column_types(self) -> Mapping[str, Literal["number", "text"]]:
        return {"history": "text"}

    def evaluate(self, *, game: Mapping[str, Any] | None = None, episodes: int = 1000, seed: int = 0) -> dict[str, Any]:
        """The mixtures' values, in the game with these changes. `episodes` are played if it is too large to walk."""
        require_whole("episodes", episodes, 2, _MOST_EPISODES)
        population = Population(changed_game(self.settings, game), self.state) if game else self
        try:
            return exact_scores(self.state, Plans(walk(population.game)))
        except NoTree:
            scores = simulated_scores(population.play(episodes, seed))
        if game or "nash_conv_lower_bound" not in self.state.measures:
            return scores | {"welfare_is": "not tested for an equilibrium"}
        return scores | {"welfare_is": verdict(self.state.payoffs, self.state.measures)}

    def save(self, folder: Store) -> None:
        self.state.saved(self.settings).write(folder)
        if not self.settings.pettingzoo:
            with contextlib.suppress(NoTree):
                folder.write_json("policy.json", _as_table(self.state, Plans(walk(self.game))))

    @classmethod
    def load(cls, folder: Store) -> Self:
        return cls.restore(Saved.read(folder))

    @classmethod
    def restore(cls, saved: Saved) -> Self:
        return cls(SelfContained.model_validate(saved.values["game"]), replace(State.restore(saved), buffer=None))

    def is_table(self) -> bool:
        if self.settings.name == "nfg_game":
            return not self.spiel_game().random_seats
        return self.settings.payoffs is not None

    def strategies(self) -> list[list[float]]:
        """For a payoff table: each player's probability of each action."""
        if not self.is_table():
            raise InputError(f"{self.game.title} is not a payoff table. Use action_probabilities or player.")
        if not isinstance(game := self.game, TableGame):
            return [list(self.action_probabilities(self.new_initial_state(), seat).values()) for seat in (0, 1)]
        rows = [self.mixtures[seat] @ self._by_member(seat, game.views(np.array([seat])))[:, 0] for seat in (0, 1)]
        return [(row[:count] / row.sum()).tolist() for row, count in zip(rows, game.payoffs.shape[1:], strict=True)]

    def action_probabilities(self, state: Any, player_id: int | None = None) -> dict[int, float]:
        """At an OpenSpiel state. Each member counts by the chance that it made the player's moves so far."""
        require_state(state, game := self.spiel_game())
        role = state.current_player() if player_id is None else player_id
        if role not in (roles := game.roles_to_move(state)):
            advice = (
                f"Give {' or '.join(map(str, roles))} as player_id." if roles else "Give one in which a player does."
            )
            raise InputError(f"Player {role!r} does not move in this state. {advice}")
        replay, history, decisions, taken = game.spiel.new_initial_state(), iter(state.history()), [], []
        for action in history:
            actions = [action, next(history)] if replay.is_simultaneous_node() else [action]
            if role in game.roles_to_move(replay):
                decisions.append(game.decision(replay, role, role, self.has_tables))
                taken.append(actions[role % len(actions)])
            game.apply(replay, (0, 1), actions)
        decisions.append(game.decision(state, role, role, self.has_tables))
        by_member = self._by_member(role, views_of(game, decisions, self.has_tables))
        weights = self.mixtures[role]
        for index, action in enumerate(taken):
            # Past a move that no member makes, the weights stay as they were.
            if (after := weights * by_member[:, index, action]).any():
                weights = after / after.sum()
        mixed = weights @ by_member[:, -1]
        return {int(action): float(mixed[action] / mixed.sum()) for action in decisions[-1].legal}

    def new_initial_state(self) -> Any:
        """Of the OpenSpiel game, which for a Gambit file is made from the model's own copy."""
        return self.spiel_game().spiel.new_initial_state()

    def spiel_game(self) -> SpielGame:
        if not isinstance(game := self.game, SpielGame):
            raise InputError(f"{game.title} is not an OpenSpiel game. Give its observations to player(seat).act.")
        return game

    def _by_member(self, seat: int, views: Views) -> np.ndarray:
        rows = np.array([member.probabilities(views) for member in self.state.population(seat)], dtype=np.float64)
        return rows / rows.sum(axis=-1, keepdims=True)


class Player:
    """One seat. It draws a member of the population at each `reset`, and plays it for the episode."""

    def __init__(self, population: Population, seat: int, random: np.random.Generator) -> None:
        self._population, self._seat, self._random = population, seat, random
        self.reset()

    def reset(self) -> None:
        members = self._population.state.population(self._seat)
        self._member = members[self._random.choice(len(members), p=self._population.mixtures[self._seat])]

    def act(self, observation: Any = None, legal: Sequence[int] | None = None, *, info: Any = None) -> int:
        """`observation` is an OpenSpiel state, a PettingZoo observation, Harvest's vector, or nothing for a table."""
        game, seat, keys = self._population.game, self._seat, self._population.has_tables
        first = 0
        if isinstance(game, TableGame):
            views = game.views(np.array([seat]))
        elif isinstance(game, SpielGame):
            if observation is None and game.one_shot:
                observation = game.spiel.new_initial_state()
            require_state(observation, game)
            if seat not in game.roles_to_move(observation):
                raise InputError(f"It is not player {seat}'s turn in this state.")
            views = views_of(game, [game.decision(observation, seat, seat, keys)], keys)
        elif isinstance(game, ZooGame):
            if info is None and legal is None and game.masks_in_info:
                raise InputError("This environment gives its action mask in the info. Pass that as info=.")
            views, first = _zoo_views(game, seat, observation, info), game.env_action(seat, 0)
        else:
            seen = finite_array("The observation", observation, (game.observation_size,), VIEW_SHAPE)
            views = Views(seen[None], np.ones((1, game.actions), dtype=bool))
        if legal is not None:
            given = np.asarray(legal)
            if given.dtype.kind not in "iu" or not np.isin(given, first + np.arange(game.actions)).all():
                advice = f"Give the legal actions' numbers, from {first} to {first + game.actions - 1}."
                raise InputError(f"legal is {legal!r:.60}. {advice}")
            views = replace(views, masks=views.masks & np.isin(first + np.arange(game.actions), legal))
        if not views.masks.any() or not (probabilities := self._member.probabilities(views) * views.masks).any():
            raise InputError(f"The policy plays none of the actions {legal} here.")
        return first + int(draw(probabilities, self._random)[0])


def _zoo_views(game: ZooGame, seat: int, observation: Any, info: Any) -> Views:
    require_in_space("The observation", observation, game.seen[seat])
    if not isinstance(info := {} if info is None else info, Mapping):
        raise InputError(f"info is {info!r:.60}. Give the dict that the environment returned for this player.")
    mask = action_mask(observation, info)
    if mask is not None and not finite_array("The action mask", mask, (int(game.moves[seat].n),)).any():
        raise InputError("The action mask allows no action. Give the observation of a player who moves.")
    return views_of(game, [game.decision(seat, observation, info)], keys=False)


def load_model(run: RunFolder) -> Population:
    return Population.restore(read_model(run))


def _as_table(state: State, plans: Plans) -> list[dict[str, dict[int, float]]]:
    """For each seat: information state, action, probability. Where the mixture never goes, it is uniform."""
    tables = []
    for seat, side in enumerate(plans.tree.sides):
        weights = plans.mixed(seat, state.population(seat), state.mixture(seat))[1:].reshape(side.views.masks.shape)
        weights = np.where(weights.any(axis=1, keepdims=True), weights, side.views.masks)
        rows = zip(side.views.keys, weights / weights.sum(axis=1, keepdims=True), side.views.masks, strict=True)
        tables.append(
            {key: {int(each): float(row[each]) for each in np.flatnonzero(legal)} for key, row, legal in rows}
        )
    return tables

"""The user's own PettingZoo environment, on the parallel or the turn-based (AEC) interface."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from raykiln.errors import InputError
from raykiln.kinds.psro.games.interface import MOST_MOVES, Game, Matches
from raykiln.kinds.psro.games.lockstep import Decision, Lockstep
from raykiln.spec.imports import import_named

_KEY = "game.pettingzoo"


def action_mask(observation: Any, info: Mapping[str, Any]) -> Any:
    in_observation = observation.get("action_mask") if isinstance(observation, Mapping) else None
    return info.get("action_mask") if in_observation is None else in_observation


class ZooGame(Game):
    chunk = 32
    symmetric_by_default = False  # Nothing in an environment says so. Only its author knows.

    def __init__(self, path: str, params: Mapping[str, Any]) -> None:
        self.title, self._make, self._params = path.rpartition("/")[2], import_named(path, _KEY), params
        try:
            self._envs = [self._make(**params)]
            self.agents = list(self._envs[0].possible_agents)
            self.seen = [self._envs[0].observation_space(agent) for agent in self.agents]
            self.moves = [self._envs[0].action_space(agent) for agent in self.agents]
        except Exception as error:
            advice = "Name a function that takes game.params and returns a PettingZoo environment."
            raise InputError.at(_KEY, f"{path} raised {type(error).__name__}: {error}. {advice}") from error
        if len(self.agents) != 2:
            raise InputError.at(_KEY, f"{path} has {len(self.agents)} players, and psro takes two.")
        for agent, moves in zip(self.agents, self.moves, strict=True):
            if not isinstance(moves, spaces.Discrete):
                raise InputError.at(_KEY, f"{agent}'s actions are {moves}. Wrap them into one Discrete space.")
        self.actions = max(int(moves.n) for moves in self.moves)
        self.observation_size = max(spaces.flatdim(seen) for seen in self.seen)
        if self.seen[0] != self.seen[1] or self.moves[0] != self.moves[1]:
            self.asymmetry = "the game is not symmetric: the players have different observation or action spaces"

    @functools.cached_property
    def masks_in_info(self) -> bool:
        env = self._make(**self._params)
        _, infos = env.reset(seed=0) or ({}, env.infos)
        return any("action_mask" in (info or {}) for info in infos.values())

    def decision(self, seat: int, observation: Any, info: Mapping[str, Any]) -> Decision:
        mask = action_mask(observation, info)
        legal = range(int(self.moves[seat].n)) if mask is None else np.flatnonzero(mask)
        flat, padded = np.asarray(spaces.flatten(self.seen[seat], observation)), np.zeros(self.observation_size)
        padded[: len(flat)] = flat
        return Decision(seat, padded, legal)

    def env_action(self, seat: int, action: int) -> int:
        return int(self.moves[seat].start) + action

    def start(self, count: int, random: np.random.Generator, keys: bool = False) -> Matches:
        self._envs += [self._make(**self._params) for _ in range(count - len(self._envs))]
        seeds = random.integers(2**31, size=count).tolist()
        return Lockstep(self, [_Match(self, env, seed) for env, seed in zip(self._envs, seeds, strict=False)], keys)


class _Match:
    def __init__(self, game: ZooGame, env: Any, seed: int) -> None:
        self._game, self._env, self._in_turns = game, env, hasattr(env, "agent_iter")
        self._returns, self._moves = [0.0, 0.0], 0
        self._look(*(env.reset(seed=seed) or ({}, {})))

    def _look(self, observations: Mapping[Any, Any], infos: Mapping[Any, Any]) -> None:
        env, movers = self._env, list(self._env.agents)
        if self._in_turns:
            while env.agents and (env.terminations[env.agent_selection] or env.truncations[env.agent_selection]):
                env.step(None)
            movers = [env.agent_selection] if env.agents else []
            observations, infos = {agent: env.observe(agent) for agent in movers}, env.infos
        seat = self._game.agents.index
        self._due = [self._game.decision(seat(each), observations[each], infos.get(each) or {}) for each in movers]

    def decisions(self) -> list[Decision]:
        return self._due

    def play(self, actions: list[int]) -> None:
        game, self._moves = self._game, self._moves + 1
        if self._moves > MOST_MOVES:
            raise InputError.at(_KEY, f"an episode has not ended after {MOST_MOVES:,} moves. Have it truncate.")
        chosen = {
            game.agents[due.seat]: game.env_action(due.seat, each) for due, each in zip(self._due, actions, strict=True)
        }
        if self._in_turns:
            self._env.step(*chosen.values())
            observations, rewards, infos = {}, self._env.rewards, {}
        else:
            observations, rewards, _, _, infos = self._env.step(chosen)
        for agent, reward in rewards.items():
            self._returns[game.agents.index(agent)] += float(reward)
        self._look(observations, infos)

    def returns(self) -> Sequence[float]:
        return self._returns

"""A learner's decisions a second against random play: Raykiln's env runner beside RLlib's own, on one core.

python benchmarks/psro_sampling.py. It needs an idle machine.

RLlib's runner steps a Gymnasium environment that holds the opponent. It gets the best of several environment counts,
and the same network. Its opponent costs it nothing but a random choice, and ours is called as any policy is.
"""

import statistics
import time

import gymnasium
import numpy as np
import torch
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.core.columns import Columns
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.core.rl_module.torch import TorchRLModule
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner

from raykiln.engines.rl.algorithm import Perceptron
from raykiln.kinds.psro.games.catalogue import load_game
from raykiln.kinds.psro.games.settings import GameSettings
from raykiln.kinds.psro.oracles.base import masked
from raykiln.kinds.psro.oracles.runner import Opposition
from raykiln.kinds.psro.play import Neural, Uniform

GAMES, HIDDEN, REPEATS = ("kuhn_poker", "leduc_poker", "bargaining"), [64, 64], 3


class AgainstRandomPlay(gymnasium.Env):
    """An observation ends with the mask of the legal actions."""

    def __init__(self, config) -> None:
        self._game = game = load_game(GameSettings(name=config["name"]))
        self.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (game.observation_size + game.actions,))
        self.action_space = gymnasium.spaces.Discrete(game.actions)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._state, self._role = self._game.spiel.new_initial_state(), int(self.np_random.integers(2))
        if self._game.first_deal:
            self._apply_any(self._game.first_deal[0])
        return self._play_on(), {}

    def step(self, action):
        self._state.apply_action(int(action))
        seen = self._play_on()
        return seen, self._state.returns()[self._role], self._state.is_terminal(), False, {}

    def _apply_any(self, actions) -> None:
        """Chance is even in these games."""
        self._state.apply_action(actions[int(self.np_random.random() * len(actions))])

    def _play_on(self) -> np.ndarray:
        while not self._state.is_terminal() and self._state.current_player() != self._role:
            self._apply_any(self._state.legal_actions())
        seen = np.zeros(self.observation_space.shape, np.float32)
        if not self._state.is_terminal():
            decision = self._game.decision(self._state, self._role, 0, keys=False)
            seen[: self._game.observation_size] = decision.observation
            seen[self._game.observation_size :][decision.legal] = 1
        return seen


class Actor(TorchRLModule):
    def setup(self) -> None:
        self._size = self.observation_space.shape[0] - self.action_space.n
        self.network = Perceptron(self._size, HIDDEN, self.action_space.n, 0.01)

    def _forward(self, batch, **_):
        seen = batch[Columns.OBS]
        return {Columns.ACTION_DIST_INPUTS: masked(self.network(seen[:, : self._size]), seen[:, self._size :] > 0)}


def per_second(sample) -> float:
    """`sample` gives the number of decisions. Its first call warms up."""
    rates = []
    for _ in range(1 + REPEATS):
        started = time.perf_counter()
        rates.append(sample() / (time.perf_counter() - started))
    return statistics.median(rates[1:])


def theirs(name: str, environments: int) -> float:
    config = PPOConfig().environment(AgainstRandomPlay, env_config={"name": name}, disable_env_checking=True)
    config.env_runners(num_envs_per_env_runner=environments).rl_module(rl_module_spec=RLModuleSpec(Actor))
    runner = SingleAgentEnvRunner(config=config)
    rate = per_second(lambda: sum(map(len, runner.sample(num_timesteps=4000, explore=True))))
    runner.stop()
    gymnasium.registry.pop("rllib-single-agent-env-v0", None)
    return rate


def ours(name: str) -> float:
    game = load_game(settings := GameSettings(name=name))
    learner = Neural(Perceptron(game.observation_size, HIDDEN, game.actions, 0.01).frozen(""))
    opposition = Opposition(settings, None, [Uniform()], np.ones(1), None)
    return per_second(lambda: sum(len(opposition.play(learner, game.chunk, (index,))[0]) for index in range(20)))


if __name__ == "__main__":
    torch.set_num_threads(1)
    print("| Game | Ours | RLlib's | Ratio |\n|---|---|---|---|")
    for name in GAMES:
        own, other = ours(name), max(theirs(name, count) for count in (16, 64, 250))
        print(f"| {name} | {own:,.0f} | {other:,.0f} | {own / other:.0f} |", flush=True)

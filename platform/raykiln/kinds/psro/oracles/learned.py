"""The oracle that learns. One RLlib Algorithm trains every response of a run."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from raykiln.engines.rl.algorithm import Perceptron, built
from raykiln.engines.rl.arrays import use_runner
from raykiln.engines.tasks.loop import Stopwatch
from raykiln.engines.tasks.parallel_map import random_stream
from raykiln.kinds.psro.games.catalogue import load_game
from raykiln.kinds.psro.loop import RESPONSE_STREAM, Response
from raykiln.kinds.psro.oracles import ppo, sac
from raykiln.kinds.psro.oracles.base import Lesson, masked
from raykiln.kinds.psro.oracles.runner import MatchRunner, Opposition
from raykiln.kinds.psro.plan import random_play
from raykiln.kinds.psro.play import Neural, Policy, Steps, Uniform
from raykiln.kinds.psro.settings import PsroJob
from raykiln.kinds.psro.state import State
from raykiln.spec.placement import Placement

_LEAST_WEIGHT = 1e-9
_LR_FALL = 0.9
"""A falling rate leaves less noise in the weights. In a large game that noise is much of the last regret."""
_CLONING_BATCH = 256
_CLONING_RATE = 3e-3


class LearnedOracle:
    def __init__(
        self, job: PsroJob, is_small: bool, algorithm: Any, stopwatch: Stopwatch, between_batches: Callable[[], None]
    ) -> None:
        self._lr_fall = 0.0 if is_small else _LR_FALL
        self._job, self._algorithm, self._stopwatch, self._between_batches = job, algorithm, stopwatch, between_batches
        returns, decisions = random_play(job)
        self._steps_per_episode = max(decisions, 0.25)
        sizes = [float(each.std()) or float(np.abs(each).max()) or 1.0 for each in returns.T]
        self._scales = [1 / size if job.oracle.reward_scale == "auto" else job.oracle.reward_scale for size in sizes]

    def respond(self, state: State, seat: int, beta: float, start: Policy, budget: int = 1) -> Response:
        job, algorithm = self._job, self._algorithm
        key = (job.seed, RESPONSE_STREAM, state.iteration, seat)
        torch.manual_seed(int(random_stream(*key).integers(2**63)))
        mixture, others = state.mixture(1 - seat), state.population(1 - seat)
        playing = np.flatnonzero(mixture > _LEAST_WEIGHT)
        opposition = Opposition(
            job.game,
            seat if len(state.populations) == 2 else None,
            [others[index] for index in playing],
            mixture[playing] / mixture[playing].sum(),
            job.exploration,
        )
        guide = self._guide(state, seat) if beta else None
        settings = job.oracle.model_copy(update={"steps": job.oracle.steps * budget})
        lesson = Lesson(
            opposition, settings, self._scales[seat], self._steps_per_episode, guide, beta, key, start, self._lr_fall
        )
        algorithm.begin(lesson, self._stopwatch)
        while algorithm.steps_done < settings.steps:
            self._between_batches()
            algorithm.train()
        return algorithm.policy(), algorithm.best_episodes

    def _guide(self, state: State, seat: int) -> Policy:
        """The exploration policy. It never joins the population."""
        exploration = self._job.exploration
        if exploration and exploration.criterion == "previous-response":
            return state.population(seat)[-1]
        if exploration is None or state.buffer is None:
            return Uniform()
        steps = state.buffer.steps
        steps = steps if len(state.populations) == 1 else steps.take(steps.seats == seat)
        with self._stopwatch.timing("cloning"):
            return clone(steps, self._job.oracle.hidden, exploration.clone_steps) if len(steps) else Uniform()


@contextlib.contextmanager
def learned_oracle(
    job: PsroJob,
    is_small: bool,
    placement: Placement,
    stopwatch: Stopwatch,
    between_batches: Callable[[], None] = lambda: None,
) -> Iterator[LearnedOracle]:
    game = load_game(job.game)
    config = ppo.configure(job.oracle, game.hint_size) if job.oracle.name == "ppo" else sac.configure(job.oracle)
    use_runner(config, MatchRunner, game.observation_size, spaces.Discrete(game.actions))
    with built(config, placement) as algorithm:
        yield LearnedOracle(job, is_small, algorithm, stopwatch, between_batches)


def clone(steps: Steps, hidden: Sequence[int], gradient_steps: int) -> Neural:
    """Fit Ex²PSRO's exploration policy to the buffer."""
    observations, masks, actions = map(torch.tensor, (steps.observations, steps.masks, steps.actions))
    network = Perceptron(observations.shape[1], hidden, masks.shape[1], last_gain=0.01)
    optimiser = torch.optim.Adam(network.parameters(), _CLONING_RATE)
    for _ in range(gradient_steps):
        rows = torch.randint(len(steps), (_CLONING_BATCH,)) if len(steps) > _CLONING_BATCH else slice(None)
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(masked(network(observations[rows]), masks[rows]), actions[rows]).backward()
        optimiser.step()
    return Neural(network.frozen("the size of the game's observations"))

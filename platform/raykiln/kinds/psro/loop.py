"""One iteration of PSRO: respond to the mixtures, grow the empirical game, solve it, and measure the solution."""

from dataclasses import replace
from typing import Protocol

import numpy as np

from raykiln.engines.tasks.loop import Stopwatch
from raykiln.engines.tasks.parallel_map import IN_THIS_PROCESS, ParallelMap
from raykiln.kinds.psro.exploration import Buffer, best_of
from raykiln.kinds.psro.games.catalogue import is_symmetric
from raykiln.kinds.psro.payoffs import Plans, Simulator, exact_values, simulated_values
from raykiln.kinds.psro.play import Policy, Tabular, Uniform
from raykiln.kinds.psro.regret import Bound, bound
from raykiln.kinds.psro.settings import PsroJob
from raykiln.kinds.psro.solvers import CORRELATED, solve
from raykiln.kinds.psro.state import Populations, State

PAYOFF_STREAM, REGRET_STREAM, RESPONSE_STREAM = range(3)

Response = tuple[Policy, Buffer | None]
"""With the best episodes of its training, if the job keeps any."""
_TREMBLE = 1e-9


class Oracle(Protocol):
    def respond(self, state: State, seat: int, beta: float, start: Policy, budget: int = 1) -> Response:
        """A response to the other seat's mixture, which depends on nothing but the arguments and the job.

        It learns from `start` on, for `budget` times the job's steps.
        """


class Psro:
    def __init__(
        self,
        job: PsroJob,
        oracle: Oracle,
        plans: Plans | None,
        parallel_map: ParallelMap = IN_THIS_PROCESS,
        stopwatch: Stopwatch | None = None,
    ) -> None:
        """`plans` is None where the game is too large for a tree."""
        self._job, self._oracle, self._plans = job, oracle, plans
        self._simulator, self._stopwatch = Simulator(job.game, parallel_map), stopwatch or Stopwatch()
        self._fresh: dict[int, list[Response]] = {}

    def first(self) -> State:
        """Iteration 0: everyone plays at random."""
        nothing = State((), np.zeros((2, 0, 0)), np.zeros((2, 0, 0)), np.zeros((0, 0)), np.zeros((0, 2, 0)))
        return self._settle(nothing, ((Uniform(),),) * (1 if is_symmetric(self._job.game) else 2))

    def next(self, state: State) -> State:
        responses = self._respond(state, self._job.beta(state.iteration + 1))
        if exploration := self._job.exploration:
            buffers = [state.buffer, *(episodes for _, episodes in responses)]
            state = replace(state, buffer=best_of(buffers, exploration.episodes))
        grown = tuple((*members, policy) for members, (policy, _) in zip(state.populations, responses, strict=True))
        return self._settle(state, grown)

    def _respond(self, state: State, beta: float) -> list[Response]:
        # The plain responses that bound one iteration's regret are those that the next would train.
        if beta == 0 and state.iteration in self._fresh:
            return self._fresh[state.iteration]
        warm = self._job.oracle.start == "warm"
        responses = [
            self._oracle.respond(state, seat, beta, members[-1] if warm else Uniform())
            for seat, members in enumerate(state.populations)
        ]
        if beta == 0:
            self._fresh = {state.iteration: responses}
        return responses

    def _settle(self, state: State, populations: Populations) -> State:
        job, iteration = self._job, len(populations[0]) - 1
        with self._stopwatch.timing("payoffs"):
            if self._plans and job.payoffs.exact is not False:
                payoffs = self._plans.extend(state.payoffs, populations)
                errors = np.zeros_like(payoffs)
            else:
                key = (job.seed, PAYOFF_STREAM, iteration)
                payoffs, errors = self._simulator.extend(
                    state.payoffs, state.errors, populations, job.payoffs.episodes, key
                )
        with self._stopwatch.timing("solving"):
            joint, finished = solve(
                job.solver, payoffs, len(populations) == 1, job.solver_options, iteration / job.iterations
            )
        history = np.pad(state.history, ((0, 1), (0, 0), (0, 1)))
        history[-1] = joint.sum(axis=1), joint.sum(axis=0)
        state = State(populations, payoffs, errors, joint, history, state.buffer)

        measures = self._measure(state) | {"solver/finished": float(finished)}
        if errors.any():
            measures["payoffs/largest_standard_error"] = float(errors.max())
        if job.exploration:
            measures["exploration/beta"] = job.beta(iteration) if iteration else 0.0
        if state.buffer:
            measures["exploration/buffer_score"] = float(state.buffer.scores.mean())
        return replace(state, measures=measures)

    def _measure(self, state: State) -> dict[str, float]:
        job, best, measures = self._job, None, {}
        if self._plans:
            values, best = exact_values(state, self._plans)
        elif state.iteration % job.regret.every == 0 or state.iteration == job.iterations:
            found = self._bound(state)
            values, best = found.values, found.best
            measures = {"welfare_standard_error": found.welfare_error, "nash_conv_standard_error": found.regret_error}
        else:
            values, measures["welfare_standard_error"] = simulated_values(state)
        measures |= {"welfare": float(values.sum()), "value/0": float(values[0]), "value/1": float(values[1])}
        together = (state.joint * state.payoffs).sum(axis=(1, 2))
        if job.solver in CORRELATED:
            measures["joint_welfare"] = float(together.sum())
        if best is not None:
            label = "" if self._plans else "_lower_bound"
            measures[f"nash_conv{label}"] = float(np.maximum(best - values, 0).sum())
            if job.solver in CORRELATED:
                measures[f"cce_gap{label}"] = float(np.maximum(best - together, 0).sum())
        return measures

    def _bound(self, state: State) -> Bound:
        job = self._job
        if state.iteration < job.iterations:
            responses = [[policy] for policy, _ in self._respond(state, 0)]
        else:
            # A warm start finds small gains beside the mixture, and fresh weights find other ways to play.
            responses = [
                [self._oracle.respond(state, seat, 0, start, job.regret.budget)[0] for start in (Uniform(), own[-1])]
                for seat, own in enumerate(state.populations)
            ]
        with self._stopwatch.timing("payoffs"):
            key = job.seed, REGRET_STREAM, state.iteration
            return bound(state, responses, self._simulator, job.regret.episodes, key)


class ExactOracle:
    """The best response, from the game tree."""

    def __init__(self, plans: Plans) -> None:
        self._plans = plans
        self._numbers = [{key: index for index, key in enumerate(side.views.keys)} for side in plans.tree.sides]

    def respond(self, state: State, seat: int, beta: float, start: Policy, budget: int = 1) -> Response:
        # Where the mixture never goes, every action ties. A trace of random play picks a sound one there.
        mixture = state.mixture(1 - seat) + _TREMBLE * (np.arange(state.iteration + 1) == 0)
        tree, other = self._plans.tree, self._plans.mixed(1 - seat, state.population(1 - seat), mixture)
        return Tabular(self._numbers[seat], tree.sides[seat].best(tree.gains(seat, other))[1]), None

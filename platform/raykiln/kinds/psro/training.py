"""Run a `psro` job on its workers: iterate, log, checkpoint and stop."""

import contextlib
import functools
import logging
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from raykiln.kinds.psro.loop import ExactOracle, Oracle, Psro
from raykiln.kinds.psro.payoffs import Plans
from raykiln.kinds.psro.plan import ReadGame
from raykiln.kinds.psro.regret import verdict
from raykiln.kinds.psro.settings import PsroJob
from raykiln.kinds.psro.state import State
from raykiln.kinds.psro.trained import Population
from raykiln.sdk import (
    Attempt,
    Journal,
    ParallelMap,
    Progress,
    Saved,
    Stopwatch,
    TaskLoop,
    model_folder,
    naming_step,
    run_on_crew,
)

logger = logging.getLogger(__name__)

_PICTURE_SECONDS = 60.0
_SHOWN = ("nash_conv", "nash_conv_lower_bound", "welfare")


def run(attempt: Attempt[PsroJob]) -> dict[str, Any]:
    return run_on_crew(f"{__name__}:train", attempt)


def train(attempt: Attempt[PsroJob], parallel_map: ParallelMap) -> dict[str, Any]:
    if isinstance(read := attempt.data, ReadGame):
        attempt = replace(attempt, job=attempt.job.model_copy(update={"game": read.settings}), data=read.tree)
    job, stopwatch, plans = attempt.job, Stopwatch(), Plans(attempt.data) if attempt.data else None
    state = State.restore(Saved.read(attempt.checkpoint.store)) if attempt.checkpoint else None
    with (
        attempt.journal() as journal,
        TaskLoop(attempt, journal) as loop,
        _oracle(attempt, plans, stopwatch, loop.stop_if_asked) as oracle,
    ):
        psro, drawn_at = Psro(job, oracle, plans, parallel_map, stopwatch), time.monotonic()
        journal.set_progress(Progress(state.iteration if state else 0, job.iterations))
        while state is None or state.iteration < job.iterations:
            loop.stop_if_asked()
            started = time.monotonic()
            with naming_step(state.iteration + 1 if state else 0):
                state = psro.next(state) if state else psro.first()
            progress = _log(journal, job, state, stopwatch.take(), time.monotonic() - started)
            if state.iteration == job.iterations or time.monotonic() - drawn_at > _PICTURE_SECONDS:
                _draw(journal, state)
                drawn_at = time.monotonic()
            loop.end_step(progress, functools.partial(state.saved, job.game))
    replace(state, buffer=None).saved(job.game).write(model_folder(attempt.folder))
    return _result(job, state)


def _oracle(
    attempt: Attempt[PsroJob], plans: Plans | None, stopwatch: Stopwatch, between_batches: Callable[[], None]
) -> contextlib.AbstractContextManager[Oracle]:
    if plans and not attempt.job.trains_a_network():
        return contextlib.nullcontext(ExactOracle(plans))
    from raykiln.kinds.psro.oracles.learned import learned_oracle

    return learned_oracle(attempt.job, plans is not None, attempt.placement, stopwatch, between_batches)


def _log(journal: Journal, job: PsroJob, state: State, times: dict[str, float], seconds: float) -> Progress:
    step, measures = state.iteration, state.measures
    journal.log(step, measures | times | {"seconds/iteration": seconds})
    shown = {name.replace("_", " "): measures[name] for name in _SHOWN if name in measures}
    logger.info("Iteration %d: %s", step, ", ".join(f"{name} {value:.4g}" for name, value in shown.items()))
    if not measures["solver/finished"]:
        logger.warning("Iteration %d: %s reached its cap, and gave the best mixture that it had met.", step, job.solver)
    return Progress(step, job.iterations, (job.iterations - step) * seconds if step else None, shown)


def _draw(journal: Journal, state: State) -> None:
    from raykiln.kinds.psro.pictures import draw_mixtures, draw_payoffs

    journal.log_picture(state.iteration, "payoffs", draw_payoffs(state))
    journal.log_picture(state.iteration, "mixtures", draw_mixtures(state))


def _result(job: PsroJob, state: State) -> dict[str, Any]:
    measures, exact = state.measures, "nash_conv" in state.measures
    result: dict[str, Any] = {
        "nash_conv": measures["nash_conv" if exact else "nash_conv_lower_bound"],
        "nash_conv_is": "exact" if exact else "a lower bound",
        "welfare": measures["welfare"],
        "welfare_is": verdict(state.payoffs, measures),
        "values": [measures["value/0"], measures["value/1"]],
    }
    extras = ("nash_conv_standard_error", "welfare_standard_error", "joint_welfare", "cce_gap", "cce_gap_lower_bound")
    result |= {name: measures[name] for name in extras if name in measures}
    if (population := Population(job.game, state)).is_table():
        result["strategies"] = population.strategies()
    return result

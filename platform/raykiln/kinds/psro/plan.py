"""The quick check and the preflight of a `psro` job."""

import functools
import hashlib
import itertools
from typing import Any, NamedTuple

import numpy as np

from raykiln.engines.tasks.parallel_map import random_stream
from raykiln.errors import InputError, TrainingError
from raykiln.kinds.psro.games.catalogue import content_of, is_symmetric, load_game, self_contained
from raykiln.kinds.psro.games.interface import Game, Views
from raykiln.kinds.psro.games.screening import require_playable
from raykiln.kinds.psro.games.settings import GameSettings
from raykiln.kinds.psro.games.tree import NoTree, Tree, require_plausible, walk
from raykiln.kinds.psro.play import Uniform, play
from raykiln.kinds.psro.settings import PsroJob
from raykiln.plugins.interface import Plan, Prepared
from raykiln.spec.imports import require_findable
from raykiln.storage.store import Store

_MOST_NUMBERS = 4_000_000_000
"""That a learner holds at once: 16 GB as float32."""


class ReadGame(NamedTuple):
    """The preflight's `data` for a game from a file, which the workers may lack and the user may since have edited."""

    settings: GameSettings
    tree: Tree | None


def check(job: PsroJob) -> Plan:
    exploration, warnings = job.exploration, []
    facts: dict[str, Any] = {
        "method": f"Ex²PSRO ({exploration.criterion})" if exploration else "PSRO",
        "iterations": job.iterations,
        "solver": job.solver,
        "oracle": job.oracle.name,
    }
    if job.trains_a_network():
        facts["steps_per_response"] = job.oracle.steps
    if job.beta(job.iterations):
        advice = "Lower exploration.anneal, or add iterations."
        warnings.append(f"Exploration is still on in the last iteration, so its response is not a best one. {advice}")
    if job.game.pettingzoo:
        # The user's code may take long to import, so it waits for the preflight.
        require_findable(job.game.pettingzoo, "game.pettingzoo", installed_later=bool(job.env.pip))
        _require_no_need_of_a_tree(job, job.game.pettingzoo, NoTree("can only be simulated"))
        return Plan({"game": job.game.pettingzoo, **facts}, tuple(warnings))
    require_playable(job.game)
    game = load_game(job.game)
    if not game.repeatable:
        warnings.append(f"{game.title} draws random numbers that no seed reaches, so no two runs of it are alike.")
    try:
        require_plausible(game)
    except NoTree as reason:
        _require_no_need_of_a_tree(job, game.title, reason)
    return Plan(_game_facts(job) | facts, tuple(warnings))


def preflight(job: PsroJob, workers: int, cache: Store) -> Prepared:
    """Its `data` is the tree, None for a large game, or a `ReadGame`."""
    job = job.model_copy(update={"game": self_contained(job.game)})
    quick, game, tree = check(job), load_game(job.game), None
    facts = quick.facts | _game_facts(job)
    try:
        tree = walk(game)
        facts["information_states"] = sum(len(side.parents) for side in tree.sides)
    except NoTree as reason:
        _require_no_need_of_a_tree(job, game.title, reason)
    if job.game.pettingzoo:
        _try_users_game(job)
    facts["payoffs"] = "exact" if tree and job.payoffs.exact is not False else f"{job.payoffs.episodes} episodes a cell"
    facts["nash_conv"] = "exact" if tree else "a lower bound, from fresh responses"
    shape = f"{game.actions} {game.observation_size} {facts.get('information_states')}"
    parts = {"the game's actions, observations or information states": shape}
    plan, content = Plan(facts, quick.warnings), content_of(job.game)
    if content is None:
        return Prepared(plan, _digest(shape), tree, parts)
    parts = {str(job.game.file): _digest(content)}
    return Prepared(plan, _digest(content), ReadGame(job.game, tree), parts, former_fingerprint=_digest(shape))


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def has_exact_regret(job: PsroJob) -> bool:
    if not job.trains_a_network() or job.payoffs.exact is True:
        return True  # The preflight refuses such a job if its game has no tree.
    try:
        require_playable(job.game)
        return not job.game.pettingzoo and _has_tree(load_game(job.game))
    except InputError:  # Either the game's file is on another machine, or the job's own check names the mistake.
        return True


@functools.lru_cache(maxsize=8)
def _has_tree(game: Game) -> bool:
    try:
        walk(game)
    except NoTree:
        return False
    return True


def random_play(job: PsroJob) -> tuple[np.ndarray, float]:
    """The returns of a few episodes, and a player's decisions in one."""
    game, decisions = load_game(job.game), 0

    class Counted(Uniform):
        def probabilities(self, views: Views) -> np.ndarray:
            nonlocal decisions
            decisions += len(views.masks)
            return super().probabilities(views)

    returns = play(game, [Counted()], np.zeros((min(game.chunk, 128), 2), dtype=np.int64), random_stream(0))
    return returns, decisions / returns.size


def _game_facts(job: PsroJob) -> dict[str, Any]:
    game = load_game(job.game)
    if job.trains_a_network() and not game.observation_size:
        advice = "Use oracle.name=exact if it is small, or choose another game."
        raise InputError.at("game.name", f"OpenSpiel gives {game.title} no tensor for a network to read. {advice}")
    if job.trains_a_network():
        _require_room(job, game)
    populations = "one, as the game is symmetric" if is_symmetric(job.game) else "one for each player"
    return {
        "game": game.title,
        "actions": game.actions,
        "observation_size": game.observation_size,
        "populations": populations,
    }


def _require_room(job: PsroJob, game: Game) -> None:
    oracle, width = job.oracle, game.observation_size + game.actions
    layers = [game.observation_size, *oracle.hidden, game.actions]
    sizes = {
        "hidden": sum(before * after for before, after in itertools.pairwise(layers)),
        "batch": oracle.batch * width,
        "minibatch": oracle.minibatch * sum(layers) if oracle.name == "sac" else 0,
        "replay": min(oracle.replay, oracle.steps) * 2 * width if oracle.name == "sac" else 0,
    }
    for key, size in sizes.items():
        if size > _MOST_NUMBERS:
            found = f"{getattr(oracle, key)} takes {size:,} numbers in {game.title}"
            raise InputError.at(f"oracle.{key}", f"{found}, and the limit is {_MOST_NUMBERS:,}. Lower it.")


def _require_no_need_of_a_tree(job: PsroJob, title: str, reason: NoTree) -> None:
    if not job.trains_a_network():
        raise InputError.at("oracle.name", f"exact walks the whole game, and {title} {reason}. Use ppo or sac.")
    if job.payoffs.exact is True:
        raise InputError.at("payoffs.exact", f"needs the whole game tree, and {title} {reason}. Remove it.")


def _try_users_game(job: PsroJob) -> None:
    try:
        returns, _ = random_play(job)
    except InputError:
        raise
    except Exception as error:
        cause = error if isinstance(error, TrainingError) else f"it raised {type(error).__name__}: {error}. Correct it."
        raise InputError.at("game.pettingzoo", f"under random legal play, {cause}") from error
    lead = returns[:, 0] - returns[:, 1]
    if is_symmetric(job.game) and abs(lead.mean()) > 5 * lead.std(ddof=1) / len(lead) ** 0.5 + 1e-9:
        got = " and ".join(f"{mean:.3g}" for mean in returns.mean(axis=0))
        raise InputError.at("game.symmetric", f"the game is not symmetric: random players get {got}. Remove it.")

"""Score a trained population again, in its own game or in a variant of it."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from raykiln.errors import InputError
from raykiln.kinds.psro.games.catalogue import SelfContained, load_game
from raykiln.kinds.psro.games.screening import require_playable
from raykiln.kinds.psro.games.settings import GameSettings
from raykiln.kinds.psro.payoffs import Plans, exact_values
from raykiln.kinds.psro.regret import verdict
from raykiln.kinds.psro.state import State
from raykiln.plugins.options import with_changes
from raykiln.spec.values import Settings


class _Variant(Settings):
    game: SelfContained


def changed_game(settings: GameSettings, changes: Mapping[str, Any]) -> GameSettings:
    for key in sorted(changes.keys() - {"params", "payoffs"}):
        raise InputError.at(f"game.{key}", "cannot change for a trained population. Only params and payoffs can.")
    new = with_changes(_Variant, {"game": settings.model_dump()}, {"game": changes}).game
    if new.file != settings.file or new.file_parameter in changes.get("params", {}):
        new = new.model_copy(update={"content": None})
    if not new.pettingzoo:
        require_playable(new)
    if (after := _size(new)) != (before := _size(settings)):
        raise InputError.at("game", f"has {after}, and the population is for {before}. Keep those as they were.")
    return new


def _size(settings: GameSettings) -> str:
    game = load_game(settings)
    return game.title if settings.payoffs else f"{game.actions} actions and {game.observation_size} observed numbers"


def exact_scores(state: State, plans: Plans) -> dict[str, Any]:
    for seat, side in enumerate(plans.tree.sides):
        if any(member.probabilities(side.views)[~side.views.masks].any() for member in state.population(seat)):
            raise InputError.at("game", "forbids a move that the population makes. Keep the legal moves as they were.")
    values, best = exact_values(state, plans)
    regret = float(np.maximum(best - values, 0).sum())
    # The table is filled again, as a variant of the game may pay on another scale.
    rows, columns = (np.array(plans.of(seat, state.population(seat))) for seat in (0, 1))
    payoffs = np.stack([rows @ plans.tree.gains(0, columns.T), plans.tree.gains(1, rows.T).T @ columns.T])
    said = verdict(payoffs, {"nash_conv": regret, "value/0": values[0], "value/1": values[1]})
    return {"nash_conv": regret, "welfare": float(values.sum()), "welfare_is": said, "values": values.tolist()}


def simulated_scores(returns: np.ndarray) -> dict[str, Any]:
    """With no regret, which in a large game takes the training of a response."""
    welfare = returns.sum(axis=1)
    error = float(welfare.std(ddof=1) / len(welfare) ** 0.5)
    return {"welfare": float(welfare.mean()), "welfare_standard_error": error, "values": returns.mean(axis=0).tolist()}

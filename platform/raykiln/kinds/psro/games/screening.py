"""Try an OpenSpiel game's parameters in a process of its own, under limits.

OpenSpiel checks few of them. A wrong one can take all the memory, never end, or crash the process.
"""

import functools
import json
import os
import random
import resource
import signal
import subprocess
import sys

import psutil
import pyspiel

from raykiln.errors import InputError, TrainingError
from raykiln.kinds.psro.games.catalogue import SelfContained, load_game, self_contained
from raykiln.kinds.psro.games.interface import MOST_MOVES
from raykiln.kinds.psro.games.loading import reason_of, unplayable
from raykiln.kinds.psro.games.settings import GAMBIT_GAMES, GameSettings
from raykiln.kinds.psro.games.spiel import SpielGame

_MOST_MIB = 512
_MOST_CPU_SECONDS = 5
_MOST_NUMBERS = 1_000_000
"""Actions, and numbers in an observation."""
_EPISODES = 3
_OUT_OF_MEMORY = 3


def require_playable(settings: GameSettings) -> None:
    stock = {kind.short_name for kind in pyspiel.registered_games() if kind.default_loadable}
    if settings.name not in (None, "harvest", *GAMBIT_GAMES) and (settings.params or settings.name not in stock):
        _screen(self_contained(settings).model_dump_json())


@functools.lru_cache(maxsize=1024)
def _screen(text: str) -> None:
    done = subprocess.run(
        [sys.executable, "-m", __name__],
        input=text,
        capture_output=True,
        encoding="utf-8",
        errors="replace",
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "PYTHONSAFEPATH": "1", "PYTHONUTF8": "1"},
        check=False,
    )
    if done.returncode == InputError.exit_code:
        raise InputError.at(*json.loads(done.stdout.splitlines()[-1]))
    if done.returncode:
        reasons = {
            _OUT_OF_MEMORY: f"one episode needs more than {_MOST_MIB} MiB",
            -signal.SIGXCPU: f"loading it and playing one episode take more than {_MOST_CPU_SECONDS} s",
        }
        settings = SelfContained.model_validate_json(text)
        raise unplayable(settings.name or "", settings.params, reasons.get(done.returncode, "it crashes"))


def _limit(what: int, most: int) -> None:
    hard = resource.getrlimit(what)[1]
    resource.setrlimit(what, (most if hard == resource.RLIM_INFINITY else min(most, hard), hard))


def _allow_time() -> None:
    _limit(resource.RLIMIT_CPU, round(sum(os.times()[:2])) + _MOST_CPU_SECONDS)


def _try(settings: GameSettings) -> None:
    _allow_time()
    game, chooser = load_game(settings), random.Random(0)
    assert isinstance(game, SpielGame), "only OpenSpiel's games are screened"
    for count, what in ((game.actions, "actions"), (game.observation_size, "numbers in an observation")):
        if count > _MOST_NUMBERS:
            raise TrainingError(f"it has {count:,} {what}, and the limit is {_MOST_NUMBERS:,}")
    moved = False
    for _ in range(_EPISODES):
        state = game.spiel.new_initial_state()
        for _ in range(MOST_MOVES):
            if state.is_terminal():
                break
            roles = game.roles_to_move(state)
            options = [game.decision(state, role, role, keys=False).legal for role in roles]
            if not all(map(len, options := options or [state.legal_actions()])):
                raise TrainingError("a turn has no legal action")
            game.apply(state, roles, [chooser.choice(each) for each in options])
            moved = moved or bool(roles)
        else:
            raise TrainingError(f"an episode has not ended after {MOST_MOVES:,} moves")
        state.returns()
        _allow_time()
    if not moved:
        raise TrainingError("it ends before a player moves")


def _main() -> None:
    settings = SelfContained.model_validate_json(sys.stdin.read())
    _limit(resource.RLIMIT_CORE, 0)
    _limit(resource.RLIMIT_AS, psutil.Process().memory_info().vms + (_MOST_MIB << 20))
    try:
        return _try(settings)
    except MemoryError:
        os._exit(_OUT_OF_MEMORY)
    except InputError as error:
        refusal = error
    except Exception as error:
        reason = str(error) if isinstance(error, TrainingError) else reason_of(error)
        refusal = unplayable(settings.name or "", settings.params, reason)
    sys.stdout.write(f"\n{json.dumps([refusal.problems[0].key, refusal.problems[0].message])}\n")
    sys.exit(refusal.exit_code)


if __name__ == "__main__":
    _main()

"""What `raykiln.testing` needs of `psro`."""

from pathlib import Path
from typing import Any

import pyspiel
from open_spiel.python.algorithms.exploitability import nash_conv

from raykiln.kinds.psro.settings import PsroJob
from raykiln.kinds.psro.trained import Population


def examples(folder: Path) -> dict[str, dict[str, Any]]:
    learning = {"iterations": 2, "oracle.steps": 400, "oracle.batch": 200, "oracle.minibatch": 100}
    return {
        "exact": {"oracle.name": "exact"},
        "ppo": learning,
        "sac": learning | {"oracle.name": "sac", "exploration.criterion": "max-min"},
    }


def score(model: Population, job: PsroJob, data: object) -> dict[str, float]:
    """By OpenSpiel's own best response."""
    return {"nash_conv": nash_conv(pyspiel.load_game(job.game.name), model)}

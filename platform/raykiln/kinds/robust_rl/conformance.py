"""What `raykiln.testing` needs of `robust-rl`."""

from pathlib import Path
from typing import Any

from raykiln.kinds.robust_rl.settings import RobustJob
from raykiln.kinds.robust_rl.trained import Controller


def examples(folder: Path) -> dict[str, dict[str, Any]]:
    ppo = {
        "learner.name": "ppo",
        "learner.samples": None,
        "learner.steps": 600,
        "learner.batch": 200,
        "learner.minibatch": 100,
    }
    return {"model-based": {"baseline": True}, "ppo": ppo | {"uncertainty.set": "contamination"}}


def score(model: Controller, job: RobustJob, data: object) -> dict[str, float]:
    return {name: value for name, value in model.evaluate().items() if name.endswith("gain")}

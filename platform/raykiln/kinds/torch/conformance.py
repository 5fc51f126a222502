"""What `raykiln.testing` needs of `torch`."""

from pathlib import Path
from typing import Any

from raykiln.kinds.torch.settings import TorchJob
from raykiln.kinds.torch.trained import TorchModel


def examples(folder: Path) -> dict[str, dict[str, Any]]:
    small = {"params.width": 8, "params.samples": 100, "train.batch": 32}
    by_accuracy = {"objective.metric": "val/accuracy", "objective.mode": "max"}
    return {"adamw": small, "sgd": small | by_accuracy | {"optimizer.name": "sgd", "train.zero": 3}}


def score(model: TorchModel, job: TorchJob, data: Any) -> dict[str, float]:
    return {f"val_{name}": value for name, value in model.evaluate().items()}

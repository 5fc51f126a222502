"""What `raykiln.testing` needs of `mesh.transolver`."""

from pathlib import Path
from typing import Any

from raykiln.kinds.mesh.data.dataset import Dataset
from raykiln.kinds.mesh.data.synth import write_ellipsoids
from raykiln.kinds.mesh.settings import TransolverJob
from raykiln.kinds.mesh.trained import Surrogate


def examples(folder: Path) -> dict[str, dict[str, Any]]:
    list(write_ellipsoids(folder / "ellipsoids", points=100, train=6, val=2))
    tiny = {"model.width": 16, "model.layers": 1, "model.slices": 4, "train.steps": 6, "train.precision": "fp32"}
    return {"sharded": tiny | {"resources.workers": 2, "train.shards": 2}}


def score(model: Surrogate, job: TransolverJob, data: Dataset) -> dict[str, float]:
    files = [sample.case.paths[0] for sample in data.val]
    return {"val_rel_l2": model.evaluate(files, extrapolate=True)["rel_l2"]}

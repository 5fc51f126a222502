"""The kind `mesh.transolver`."""

from pathlib import Path

from raykiln.kinds.mesh.plan import check
from raykiln.kinds.mesh.settings import TransolverJob, safe_names
from raykiln.plugins.interface import Kind, Objective, is_under


def _redefines(job: TransolverJob, key: str, metric: str) -> str | None:
    if not metric.startswith(("val/", "train/")):
        return None
    scores_training = key == "data.train" and (metric == "train/loss" or not job.data.val)
    if scores_training or key in ("data.val", "data.val_fraction", "data.layout", "data.root"):
        return "the meshes that are scored"
    if key in ("data.location", "data.blocks") or (key == "data.targets" and not metric.startswith("val/rel_l2/")):
        return "the fields that are scored"
    if metric == "train/loss":
        return "the loss function" if key == "train.loss" else None
    is_force = not metric.startswith("val/rel_l2")
    return "the true forces" if is_force and is_under(key, "forces", "data.conditions_file") else None


TRANSOLVER = Kind(
    name="mesh.transolver",
    summary="Train a Transolver++ surrogate on CFD or FEA meshes, each sharded across workers.",
    job=TransolverJob,
    template=Path(__file__).with_name("template.yaml").read_text(encoding="utf-8"),
    objective=Objective("val/rel_l2", "min"),
    metrics=lambda job: [
        *(Objective(f"val/rel_l2/{name}") for name in safe_names(job.data.targets)),
        *map(Objective, ("val/drag_error", "val/lift_error", "train/loss", "peak_memory_mib")),
        *(Objective(f"val/{force}_{score}", "max") for force in ("drag", "lift") for score in ("r2", "spearman")),
        Objective("points_per_second", "max"),
    ],
    redefines=_redefines,
    check=check,
    preflight="raykiln.kinds.mesh.training:preflight",
    run="raykiln.kinds.mesh.training:run",
    examples="raykiln.kinds.mesh.conformance:examples",
    score="raykiln.kinds.mesh.conformance:score",
    report="raykiln.kinds.mesh.report:report",
    model="raykiln.kinds.mesh.trained:Surrogate",
    load_model="raykiln.kinds.mesh.trained:load_model",
    serve="raykiln.kinds.mesh.trained:serve",
    workers_read_cache=True,
    workers_read_files=False,
    packages=("torch", "deepspeed", "pyvista", "meshio", "h5py"),
    extra="mesh",
)

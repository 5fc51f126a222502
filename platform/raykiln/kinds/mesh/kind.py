"""The kind `mesh.transolver`."""

from pathlib import Path

from raykiln.kinds import Kind, Objective
from raykiln.kinds.mesh.names import safe_names
from raykiln.kinds.mesh.plan import check
from raykiln.kinds.mesh.settings import TransolverJob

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
    check=check,
    preflight="raykiln.kinds.mesh.training:preflight",
    run="raykiln.kinds.mesh.training:run",
    load_model="raykiln.kinds.mesh.trained:load_model",
    serve="raykiln.kinds.mesh.serving:serve",
    export="raykiln.kinds.mesh.trained:export",
    load_export="raykiln.kinds.mesh.trained:load_export",
    workers_read_cache=True,
    workers_read_files=False,
    packages=("torch", "deepspeed", "pyvista", "meshio", "h5py"),
    extra="mesh",
)

"""The kind `pde.multipdenet`."""

from pathlib import Path
from typing import Any

from raykiln import sdk
from raykiln.kinds.pde.settings import PdeJob

_HERE = "raykiln.kinds.pde"


def check(job: PdeJob, workers: int) -> sdk.Plan:
    from raykiln.kinds.pde.plan import quick_plan  # It imports NumPy.

    job.optimizer.require_warmup_within(job.train.steps)
    return quick_plan(job, workers)


def redefines(job: PdeJob, key: str, metric: str) -> str | None:
    trains_only = key in ("equation.form", "equation.conserved", "data.trajectories") or (
        key == "data.train" and job.data.val
    )
    return (
        "the roll-outs that are scored"
        if sdk.is_under(key, "equation", "data", "grid", "step") and not trains_only
        else None
    )


def examples(folder: Path) -> dict[str, dict[str, Any]]:
    import numpy as np

    # A Taylor-Green vortex, which without a forcing only fades.
    times, line = 0.1 * np.arange(3), np.arange(16) * np.pi / 8
    t, x, y = np.meshgrid(times, line, line, indexing="ij")
    fading = np.exp(-t * (0.1 + 2 / 200))
    np.savez(folder / "vortex.npz", u=np.cos(x) * np.sin(y) * fading, v=-np.sin(x) * np.cos(y) * fading, t=times)
    data = {
        "trajectories": 1,
        "val_trajectories": 1,
        "snapshots": 3,
        "fine_grid": 16,
        "test": str(folder / "vortex.npz"),
    }
    tiny = {
        "grid": 8,
        "step": 0.1,
        "micro_steps": 1,
        "model.width": 2,
        "model.layers": 1,
        "train.steps": 3,
        "train.window": 1,
    }
    return {"flow": {"equation": {"name": "kolmogorov", "forcing": 0}, "data": data} | tiny}


MULTIPDENET = sdk.Kind(
    name="pde.multipdenet",
    summary="Learn a coarse solver of a known equation that follows fine trajectories, with MultiPDENet.",
    job=PdeJob,
    template=Path(__file__).with_name("template.yaml").read_text(encoding="utf-8"),
    objective=sdk.Objective("val/rel_l2"),
    metrics=lambda job: [sdk.Objective("val/correlation_time", "max")],
    redefines=redefines,
    check=check,
    preflight=f"{_HERE}.plan:preflight",
    run=f"{_HERE}.method:run",
    model=f"{_HERE}.model:Simulator",
    report=f"{_HERE}.report:report",
    examples=f"{_HERE}.kind:examples",
    workers_read_cache=True,
    workers_read_files=False,
    packages=("torch", "deepspeed"),
)

"""The kind `robot.imitate`."""

from pathlib import Path
from typing import Any

from raykiln import sdk
from raykiln.kinds.robot.imitate.settings import ImitateJob

_HERE = "raykiln.kinds.robot.imitate"


def check(job: ImitateJob, workers: int) -> sdk.Plan:
    sdk.require_extra("robot.imitate", "mujoco", "mujoco")
    from raykiln.kinds.robot.imitate.preflight import check_inputs  # It imports MuJoCo.

    return check_inputs(job)


def redefines(job: ImitateJob, key: str, metric: str) -> str | None:
    scored_on = "shifts" if metric == "mean_success" else "factors"
    return "the episodes that are scored" if sdk.is_under(key, "scene", scored_on) else None


def examples(folder: Path) -> dict[str, dict[str, Any]]:
    recorded = {"scene": "grasp", "expert": None, "recordings": "example:grasp.csv", "baselines": ["plain"]}
    few = {"factors": {"yaw": [-1, 1]}, "shifts": {"moved": {"x": 0.1}}}
    return {"expert": {"shifts": {"heavy": {"mass": 0.8}}, "factors": {"turn": [-2, 2]}}, "recording": recorded | few}


IMITATE = sdk.Kind(
    name="robot.imitate",
    summary="Multiply an expert or one recording into demonstrations in MuJoCo, and imitate them, with DexScale.",
    job=ImitateJob,
    template=Path(__file__).with_name("template.yaml").read_text(encoding="utf-8"),
    objective=sdk.Objective("val_success", "max"),
    metrics=lambda job: [sdk.Objective("mean_success", "max")],
    redefines=redefines,
    check=check,
    preflight=f"{_HERE}.preflight:preflight",
    run=f"{_HERE}.method:run",
    model=f"{_HERE}.model:Imitator",
    report=f"{_HERE}.report:report",
    examples=f"{_HERE}.kind:examples",
    packages=("torch", "mujoco"),
    extra="mujoco",
)

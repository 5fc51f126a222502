"""The kind `robust-rl`."""

from pathlib import Path

from raykiln.kinds import Kind, Objective, Plan
from raykiln.kinds.robust_rl.settings import RobustJob


def _check(job: RobustJob, workers: int) -> Plan:
    from raykiln.kinds.robust_rl.plan import check  # It loads NumPy, which other commands do without.

    return check(job)


ROBUST_RL = Kind(
    name="robust-rl",
    summary="Learn the policy with the best long-run reward under the worst dynamics near a model.",
    job=RobustJob,
    template=Path(__file__).with_name("template.yaml").read_text(encoding="utf-8"),
    objective=Objective("robust_gain", "max"),
    metrics=lambda job: [
        Objective("nominal_gain", "max"),
        *([Objective("worst_case_gain", "max")] if job.grid() else []),
        *([Objective("train/reward_per_step", "max")] if job.trains_a_network() else []),
    ],
    check=_check,
    preflight="raykiln.kinds.robust_rl.plan:preflight",
    children=lambda job: {"baseline": job.as_baseline()} if job.baseline else {},
    workers_read_files=False,
    packages=("torch", "gymnasium", "scipy"),
    run="raykiln.kinds.robust_rl.training:run",
    load_model="raykiln.kinds.robust_rl.trained:load_model",
    export="raykiln.kinds.robust_rl.trained:export",
    load_export="raykiln.kinds.robust_rl.trained:load_export",
    serve="raykiln.kinds.robust_rl.serving:serve",
)

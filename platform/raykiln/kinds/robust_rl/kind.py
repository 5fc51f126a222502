"""The kind `robust-rl`."""

from pathlib import Path

from raykiln.kinds.robust_rl.settings import RobustJob
from raykiln.plugins.interface import Kind, Objective, Plan, is_under


def _check(job: RobustJob, workers: int) -> Plan:
    from raykiln.kinds.robust_rl.plan import check  # It loads NumPy, which other commands do without.

    return check(job)


def _redefines(job: RobustJob, key: str, metric: str) -> str | None:
    if is_under(key, *(f"env.{name}" for name in ("mdp", "name", "id", "params", "failure_penalty", "action_noise"))):
        return "the system that is scored"
    if metric == "train/reward_per_step":
        if job.uncertainty.ranges and is_under(key, "uncertainty", "learner.robust"):
            return "the simulators that are trained on"
        return "how often the system is restarted" if key == "env.episode_steps" else None
    if is_under(key, "evaluation.episodes", "evaluation.steps", "evaluation.burn_in"):
        return "the rollouts that are scored"
    if metric == "nominal_gain":
        return None
    if metric == "robust_gain" and not job.env.id:
        against = ["uncertainty"]
    else:
        # On a simulator a radius only guides the training. A finite model's grid may have radii of it.
        against, perturb = ["evaluation.perturb"], job.evaluation.perturb
        if job.uncertainty.ranges and (metric == "robust_gain" or not perturb):
            against += ["uncertainty.set", "uncertainty.ranges"]
        if not job.env.id and (not perturb or "radius" in perturb):
            against += ["uncertainty.set", "uncertainty.cost"] if perturb else ["uncertainty"]
    return "the dynamics whose worst is taken" if is_under(key, *against) else None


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
    redefines=_redefines,
    check=_check,
    preflight="raykiln.kinds.robust_rl.plan:preflight",
    children=RobustJob.baselines,
    workers_read_files=False,
    packages=("torch", "gymnasium", "scipy"),
    run="raykiln.kinds.robust_rl.training:run",
    examples="raykiln.kinds.robust_rl.conformance:examples",
    score="raykiln.kinds.robust_rl.conformance:score",
    report="raykiln.kinds.robust_rl.report:report",
    model="raykiln.kinds.robust_rl.trained:Controller",
    load_model="raykiln.kinds.robust_rl.trained:load_model",
    serve="raykiln.kinds.robust_rl.trained:serve",
)

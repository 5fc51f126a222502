"""The kind `psro`."""

from pathlib import Path

from raykiln.kinds.psro.settings import PsroJob
from raykiln.plugins.interface import Kind, Objective, Plan, is_under


def _check(job: PsroJob, workers: int) -> Plan:
    from raykiln.kinds.psro.plan import check  # It loads NumPy and OpenSpiel, which other commands do without.

    return check(job)


def _redefines(job: PsroJob, key: str, metric: str) -> str | None:
    if is_under(key, "game") and key != "game.symmetric":
        return "the game"
    # Where regret is not exact, it is what a fresh response and the noisy table reveal: the weakest oracle finds least.
    if metric == "nash_conv" and is_under(key, "oracle", "regret.episodes", "regret.budget", "payoffs.episodes"):
        from raykiln.kinds.psro.plan import has_exact_regret

        return None if has_exact_regret(job) else "how much regret can be found in a game too large to walk"
    return None


PSRO = Kind(
    name="psro",
    summary="Find an equilibrium of a two-player game with PSRO, or a high-welfare one with Ex²PSRO.",
    job=PsroJob,
    template=Path(__file__).with_name("template.yaml").read_text(encoding="utf-8"),
    objective=Objective("nash_conv", "min", also=("nash_conv_lower_bound",)),
    metrics=lambda job: [Objective(name, "max") for name in ("welfare", "value/0", "value/1")],
    redefines=_redefines,
    check=_check,
    preflight="raykiln.kinds.psro.plan:preflight",
    workers_read_files=False,
    packages=("torch", "pyspiel", "gymnasium", "scipy"),
    run="raykiln.kinds.psro.training:run",
    examples="raykiln.kinds.psro.conformance:examples",
    score="raykiln.kinds.psro.conformance:score",
    report="raykiln.kinds.psro.report:report",
    model="raykiln.kinds.psro.trained:Population",
    load_model="raykiln.kinds.psro.trained:load_model",
    serve="raykiln.kinds.psro.serving:serve",
)

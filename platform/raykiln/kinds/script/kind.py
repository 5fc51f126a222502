"""The kind `script`."""

import os
import shlex
import shutil
from collections.abc import Sequence
from pathlib import Path

from raykiln.errors import InputError
from raykiln.kinds.script import command
from raykiln.kinds.script.settings import OF_THE_NODE, ScriptJob
from raykiln.plugins.interface import Kind, Objective, Plan
from raykiln.spec.files import RELATIVE_PATHS


def _check(job: ScriptJob, workers: int) -> Plan:
    for name, path in job.data.items():
        if not os.path.exists(path):
            raise InputError.at(f"data.{name}", f"{path} is not there. {RELATIVE_PATHS}")
    warnings = [
        f"params.{name} is not in the command, so the script does not get it. Add {{{name}}} there."
        for name in job.unused_params()
    ]
    words = job.words if job.tune else shown_words(job)
    program = words[0]
    if not ("/" in program or "{" in program or program in ("python", "python3") or job.env.pip or _is_found(job)):
        warnings.append(f"There is no program {program} on this machine. The job fails unless the workers have it.")
    return Plan({"command": shlex.join(words)}, tuple(warnings))


def shown_words(job: ScriptJob) -> list[str]:
    return command.fill(job.words, {name: name.upper() for name in OF_THE_NODE} | job.placeholder_values())


def _is_found(job: ScriptJob) -> bool:
    from raykiln.kinds.script.environment import search_path

    return shutil.which(job.words[0], path=search_path(os.environ | job.env.vars)) is not None


def _metrics(job: ScriptJob) -> list[Objective]:
    named = [Objective(job.objective.metric, job.objective.mode)] if job.objective else []
    if job.tune and job.tune.metric and job.tune.mode != "auto" and not job.ranks_by_its_objective():
        named.append(Objective(job.tune.metric, job.tune.mode))
    return named


def _early_stopping_warnings(jobs: Sequence[ScriptJob]) -> list[str]:
    if len({job.steps for job in jobs}) > 1:
        return ["The trials differ in steps, so ASHA compares them at different shares of their length."]
    if jobs[0].steps is None:
        return ["The job has no `steps`, so ASHA may stop a trial at step 1, unless tune.grace gives a later one."]
    return []


SCRIPT = Kind(
    name="script",
    summary="Run your own program on each worker, as torchrun would, with tracking, retries and sweeps.",
    job=ScriptJob,
    template=Path(__file__).with_name("template.yaml").read_text(encoding="utf-8"),
    metrics=_metrics,
    early_stopping_warnings=_early_stopping_warnings,
    check=_check,
    run="raykiln.kinds.script.running:run",
    examples="raykiln.kinds.script.conformance:examples",
    report="raykiln.kinds.script.report:report",
)

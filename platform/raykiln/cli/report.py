"""Print a run, and a sweep's trials."""

import math
import textwrap
from collections.abc import Mapping
from typing import Any, NoReturn

import typer

from raykiln.api import Run
from raykiln.checks.resuming import lower_rates
from raykiln.checks.sweep import describe, spell
from raykiln.driver.sweeps.trials import Trial
from raykiln.runs.folder import JOB_FILE
from raykiln.services.embedded import Embedded
from raykiln.spec.placement import Placement
from raykiln.terminal import columns, command, note, say, say_json, show, show_duration, show_spread

_EXIT_CODES = {"succeeded": 0, "failed": 1}
_BAD_INPUT, _INTERRUPTED = 2, 130
_TRAVELS = {
    "code": ("sends code", "", 30),
    "left_out": ("leaves out", " (ignored by git)", 30),
    "withheld": ("leaves out", " (may hold secrets)", 30),
    "data": ("sends data", " (if the nodes may lack it)", 3),
    "secrets": ("sends secrets", " (never saved)", 30),
}


def fact_rows(facts: Mapping[str, Any]) -> list[tuple[str, str]]:
    return [(name.replace("_mib", " (MiB)").replace("_", " "), show(value)) for name, value in facts.items()]


def travel_rows(travels: Mapping[str, list[str]]) -> list[tuple[str, str]]:
    """What `check` says goes to the cluster with a job."""
    rows = []
    for key, (label, remark, most) in _TRAVELS.items():
        if names := travels.get(key):
            more = f" and {len(names) - most:,} more, which --json lists" * (len(names) > most)
            rows.append((label, f"{', '.join(names[:most])}{more}{remark}"))
    return rows


def steps_done(run: Run) -> str:
    if run.progress is None:
        return "-"
    return str(run.step) if run.progress.total_steps is None else f"{run.step}/{run.progress.total_steps}"


def exit_with(run: Run, as_json: bool) -> NoReturn:
    """Print how a followed run ended, and exit with its code."""
    for problem in run.record.problems:
        note(f"error: {problem}")
    if as_json or not run.record.problems:
        print_run(run, as_json, with_texts=True)
    raise typer.Exit(_BAD_INPUT if run.record.problems else _EXIT_CODES.get(run.status, _INTERRUPTED))


def print_run(run: Run, as_json: bool, *, with_attempts: bool = False, with_texts: bool = False) -> None:
    if run.mirror.error:
        note(f"warning: MLflow is behind the run folder: {run.mirror.error}")
    if run.record.driver_died and run.record.submission.embedded_ray and not run.record.submission.local:
        (embedded := Embedded()).await_fall()
        if words := embedded.why_down("ray"):
            note(f"warning: {words}")
    if as_json:
        say_json(run.to_json())
        return
    record = run.record
    say(f"{run.name} ({run.id}) {'is ' * record.active}{run.status}{f': {run.reason}' if run.reason else ''}")
    figures = dict(_figures(run))
    baselines = figures.pop("baselines") if isinstance(figures.get("baselines"), dict) else {}
    rows = [("step", steps_done(run)), *fact_rows(figures)]
    rows += [(f"baseline {name}", show(scores)) for name, scores in baselines.items()]
    if run.status == "running" and run.progress and run.progress.seconds_left is not None:
        rows.append(("time left", show_duration(run.progress.seconds_left)))
    if record.forked_from:
        rows.append(("forked from", f"{record.forked_from.run} at step {record.forked_from.step}"))
    inputs = {each.key: str(each) for each in record.inputs}
    rows += [(f"input {key}", words) for key, words in inputs.items()]
    settled = {key: value for key, value in run.settled().items() if key not in inputs}
    rows += [(key, f"{show(value)} (settled for the whole run)") for key, value in settled.items()]
    if with_attempts:
        rows.append(("time", ", ".join(f"{name} {_duration(spent)}" for name, spent in run.seconds().items())))
        rows += [(f"attempt {each['number']}", _describe_attempt(each, run)) for each in run.history()]
    rows += [("warning", each) for each in run.warnings() if with_attempts or each not in record.warnings]
    rows.append(("folder", str(run.dir)))
    if report := run.report:
        rows.append(("report", str(report)))
    if run.mlflow_url and (Embedded().running("mlflow") or not record.submission.embedded_mlflow):
        rows.append(("MLflow", run.mlflow_url))
    say(columns(rows, indent="  "))
    if record.sweep:
        say(f"\n{ranking_table(record.result) if record.result else trial_table(run)}")
    if with_texts and run.status == "succeeded":
        for name, text in run.texts().items():
            say(f"\n{name.capitalize()}:\n{textwrap.indent(text, '  | ', lambda line: True)}")
    print_next_commands(run)


def _figures(run: Run) -> Mapping[str, Any]:
    if not (result := run.record.result):
        return run.progress.shown if run.progress else {}
    return {name: value for name, value in result.items() if name.startswith("best")} if run.record.sweep else result


def _describe_attempt(attempt: Mapping[str, Any], run: Run) -> str:
    parts = [attempt["cause"]] if attempt["cause"] in ("resumed", "forked") else []
    if attempt["new_code"]:
        parts.append(f"on new code ({', '.join(attempt['new_code'])})")
    if attempt["placement"]:
        parts.append(f"from step {attempt['from_step']} on {Placement(**attempt['placement'])}")
    parts.append(show_duration(sum(attempt["seconds"].values())))
    return ", ".join([*parts, (attempt["outcome"] or run.status).partition("\n")[0][:100]])


def _duration(seconds: float) -> str:
    return f"{seconds:.1f}s" if 0.05 <= seconds < 10 else show_duration(seconds)


def print_next_commands(run: Run) -> None:
    local, behind = run.record.submission.local, run.folder.mirrored_at() < (run.record.ended_at or math.inf)
    steps = {} if local and not run.mirror.run_id else {"ui": "open it in MLflow"}
    if run.record.active:
        steps = {"wait": "follow its progress", **steps, "stop": "checkpoint and stop"}
    elif run.status == "succeeded":
        steps |= {"compare": "compare its trials"} if run.record.sweep else {"metrics": "list its metrics"}
    elif run.record.diverged:
        steps = {"metrics": "see where it diverged", "logs": "read its log", **steps}
    else:
        steps = {"resume": "go on from the last checkpoint", "logs": "read its log", **steps}
    if not run.record.active and (run.mirror.error or run.record.driver_died or (local and behind)):
        steps["sync"] = "send MLflow what it missed" if run.mirror.run_id or not local else "send it to MLflow"
    flags = ["--local"] * local
    commands = {command(verb, run.reference, *flags * (verb == "resume")): why for verb, why in steps.items()}
    if run.record.diverged and (lower := lower_rates(run.folder)):
        anew = command("run", str(run.folder.store / JOB_FILE), *lower, *flags)
        commands = {anew: "start anew at a lower rate", **commands}
    elif "resume" in steps and run.record.own_fault and run.record.code_digest:
        mended = command("resume", run.reference, *flags, "--new-code")
        commands = {mended: "go on once you have mended your code", **commands}
    note("\nNext:\n" + columns(((words, f"# {why}") for words, why in commands.items()), indent="  "))


def describe_trial(trial: Trial) -> str:
    value = "" if trial.objective is None else f" at {show(trial.objective)}"
    return f"Trial {trial.number} ({trial.id}) {trial.outcome}{value}: {describe(trial.settings)}"


def trial_table(sweep: Run, most_rows: int | None = None) -> str:
    """The newest trials, if not all fit."""
    if not (trials := sweep.trials(newest=most_rows)):
        return ""
    rows = [("TRIAL", "RUN", *trials[0][0].settings, "SEED", "STATUS", "STEP", "OBJECTIVE")]
    for trial, run in trials:
        figures = show(trial.objective) if trial.outcome else show(run.progress.shown if run.progress else None)
        settings, step = map(spell, trial.settings.values()), steps_done(run)
        rows.append((str(trial.number), run.id, *settings, str(trial.seed), trial.outcome or run.status, step, figures))
    return columns(rows, indent="  ")


def ranking_table(result: Mapping[str, Any]) -> str:
    rows = [("RANK", *result["ranking"][0]["settings"], result["objective"]["metric"], "OUTCOME", "RUNS")]
    for rank, each in enumerate(result["ranking"], start=1):
        place = str(rank) if "succeeded" in each["outcome"] else "-"
        value = show_spread(each["mean"], each["spread"])
        rows.append((place, *map(spell, each["settings"].values()), value, each["outcome"], " ".join(each["runs"])))
    return columns(rows, indent="  ")

"""Print a pipeline: what `check` found, and how each of its jobs stands."""

from collections.abc import Sequence
from typing import NoReturn

import typer

from raykiln.api.pipelines import Pipeline, PipelineJob, PipelineReport
from raykiln.cli.report import fact_rows, steps_done, travel_rows
from raykiln.errors import InputError, RaykilnError
from raykiln.terminal import columns, command, note, say, say_json, show

_INTERRUPTED = 130
_MOST_FIGURES = 4


def print_pipeline_report(found: PipelineReport) -> None:
    say(f"{found.name} (a pipeline) is valid.")
    for name, job in found.jobs.items():
        report = found.reports[name]
        say(f"\n{name} ({report.job.kind})")
        rows = [("`run` would", f"{job.action} {f'run {job.run.id}' if job.run else 'it'}, as {job.why}")]
        rows += [("follows", ", ".join(job.needs))] if job.needs else []
        rows += [*fact_rows(report.plan), ("placement", str(report.placement)), *travel_rows(report.travels)]
        say(columns(rows, indent="  "))


def print_pipeline(pipeline: Pipeline, words: Sequence[str], as_json: bool) -> None:
    """`words` are those after `raykiln run` that find this pipeline again."""
    if as_json:
        say_json(pipeline.to_json())
        return
    going = pipeline.status in ("queued", "running")
    say(f"Pipeline {pipeline.name} {'is ' * going}{pipeline.status}")
    say(columns([("JOB", "RUN", "ACTION", "STATUS", "STEP", ""), *map(_row, pipeline.jobs.values())], indent="  "))
    steps, runs = {}, list(pipeline.runs.values())
    if failure := pipeline.failure:
        note(f"\nerror: run {failure.id} failed: {failure.reason}")
        steps[command("logs", failure.reference)] = "read its log"
    if pipeline.status == "succeeded":
        steps[command("status", runs[-1].reference)] = "see the last job's whole result"
    else:
        steps[command("run", *words)] = "follow it; Ctrl-C then stops it" if going else "go on with what is left"
    if runs and runs[-1].mirror.run_id:
        steps[command("ui", runs[-1].reference)] = "open it in MLflow"
    note("\nNext:\n" + columns(((each, f"# {why}") for each, why in steps.items()), indent="  "))


def _row(job: PipelineJob) -> tuple[str, ...]:
    if (run := job.run) is None:
        return job.name, "-", job.action, "-", "-", job.why
    numbers = [(name, value) for name, value in (run.record.result or {}).items() if type(value) in (int, float)]
    outcome = show(dict(numbers[:_MOST_FIGURES])) or (run.reason or "").partition("\n")[0][:80]
    return job.name, run.id, job.action, run.status, steps_done(run), outcome


def exit_with_pipeline(pipeline: Pipeline, words: Sequence[str], as_json: bool) -> NoReturn:
    """With the code that the first job that failed by itself would have had alone."""
    print_pipeline(pipeline, words, as_json)
    if failure := pipeline.failure:
        raise typer.Exit((InputError if failure.record.problems else RaykilnError).exit_code)
    raise typer.Exit(0 if pipeline.status == "succeeded" else _INTERRUPTED)

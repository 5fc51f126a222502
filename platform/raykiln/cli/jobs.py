"""`check`, `run`, `submit`, `tune`, `stop`, `resume` and `verify`, and for job files `kinds`, `init` and `schema`."""

import json
from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Annotated, Literal

import typer

from raykiln import api
from raykiln.api.pipelines import PipelineInterrupted
from raykiln.cli.pipelines import exit_with_pipeline, print_pipeline, print_pipeline_report
from raykiln.cli.progress import ProgressView
from raykiln.cli.report import exit_with, fact_rows, print_next_commands, print_run, travel_rows
from raykiln.errors import InputError
from raykiln.terminal import AsJson, RunName, StorageOption, columns, command, note, say, say_json
from raykiln.tracking.links import without_passwords

JobFile = Annotated[str, typer.Argument(metavar="JOB", help="A YAML job file.")]
JobOrRun = Annotated[
    str, typer.Argument(metavar="JOB", help="A YAML file of a job or a pipeline, or a run whose job starts anew.")
]
OverrideWords = Annotated[
    list[str] | None,
    typer.Argument(metavar="[KEY=VALUE]...", help="Changes to the job, such as train.steps=100."),
]
Address = Annotated[
    str | None,
    typer.Option(metavar="URL", help="A Ray cluster, as http://head:8265. Default: RAY_ADDRESS, else embedded."),
]
FromRun = Annotated[
    str | None,
    typer.Option("--from", metavar="RUN", help="Start at this run's checkpoint, to train longer or with other rates."),
]
RunId = Annotated[
    str | None, typer.Option("--id", metavar="ID", help="The run's id. If that run exists, go on with it instead.")
]
Local = Annotated[
    bool, typer.Option("--local", help="Run in this process, on one worker, with no Ray and no MLflow server.")
]
FromStep = Annotated[int | None, typer.Option(min=0, help="With --from: a kept checkpoint other than the newest.")]


def check(
    job: JobOrRun,
    overrides: OverrideWords = None,
    deep: Annotated[bool, typer.Option("--deep", help="Also read all the data, and ask the cluster.")] = False,
    address: Address = None,
    storage: StorageOption = None,
    as_json: AsJson = False,
) -> None:
    """Validate a job or a pipeline, and print its plan."""
    report = api.check(job, overrides or (), deep=deep, address=address, storage=storage, notify=note)
    if as_json:
        say_json(report.to_json())
    elif isinstance(report, api.PipelineReport):
        print_pipeline_report(report)
    else:
        say(f"{report.job.name} ({report.job.kind}) is valid.")
        rows = [*fact_rows(report.plan), ("placement", str(report.placement)), *travel_rows(report.travels)]
        say(columns(rows, indent="  "))
    for warning in report.warnings:
        note(f"warning: {warning}")
    if not as_json:
        note(f"\nNext: {command('run', *_words(job, overrides, address, storage))}")


def run(
    job: JobOrRun,
    overrides: OverrideWords = None,
    address: Address = None,
    storage: StorageOption = None,
    as_json: AsJson = False,
    from_run: FromRun = None,
    from_step: FromStep = None,
    run_id: RunId = None,
    local: Local = False,
) -> None:
    """Run a job or a pipeline with live progress. Ctrl-C stops it at a checkpoint."""
    start = partial(api.run, job, overrides or (), address=address, storage=storage, local=local)
    _follow(
        partial(start, from_run=from_run, from_step=from_step, run_id=run_id),
        as_json,
        local,
        words=[*_words(job, overrides, address, storage), *["--local"] * local],
    )


def _words(job: str, overrides: list[str] | None, address: str | None, storage: str | None) -> list[str]:
    """Those with which `run` does the same."""
    options = {"--address": address and without_passwords(address), "--storage": storage}
    return [job, *(overrides or ()), *(word for flag, value in options.items() if value for word in (flag, value))]


def submit(
    job: JobOrRun,
    overrides: OverrideWords = None,
    address: Address = None,
    storage: StorageOption = None,
    as_json: AsJson = False,
    from_run: FromRun = None,
    from_step: FromStep = None,
    run_id: RunId = None,
    emit: Annotated[
        Literal["kuberay", "slurm"] | None, typer.Option(help="Print a RayJob or a batch script, and submit nothing.")
    ] = None,
    image: Annotated[str | None, typer.Option(help="With --emit kuberay: the pods' image.")] = None,
    gpus_per_node: Annotated[
        int | None, typer.Option(min=0, help="With --emit: a machine's GPUs. It gives each worker one.")
    ] = None,
    rdma: Annotated[
        str | None, typer.Option(help="With --emit kuberay: the pods' RDMA resource, as NAME or NAME=COUNT.")
    ] = None,
) -> None:
    """Hand a job or a pipeline to a cluster, and print its id."""
    if emit is None:
        if image or rdma or gpus_per_node is not None:
            raise InputError("--image, --rdma and --gpus-per-node apply only with --emit. Remove them.")
        start = partial(api.submit, job, overrides or (), address=address, storage=storage, notify=note)
        submitted = start(from_run=from_run, from_step=from_step, run_id=run_id)
        _print_submitted(submitted, as_json, _words(job, overrides, address, storage))
        return
    if address or from_run or from_step is not None:
        raise InputError("--address and --from do not apply with --emit, which starts a new run on its own cluster.")
    write = partial(api.emit, job, overrides or (), storage=storage, run_id=run_id, notify=note)
    text = write(scheduler=emit, image=image, gpus_per_node=gpus_per_node, rdma=rdma)
    if as_json:
        say_json({"scheduler": emit, "text": text})
    else:
        print(text, end="")
    note(f"Next: save it, and run {'sbatch' if emit == 'slurm' else 'kubectl apply -f'} FILE")


def tune(
    job: JobOrRun,
    overrides: Annotated[
        list[str] | None,
        typer.Argument(metavar="[KEY=SPACE]...", help="Spaces, such as 'optimizer.lr=grid(1e-3,3e-3)', and overrides."),
    ] = None,
    detach: Annotated[bool, typer.Option("--detach", help="Return once the sweep is submitted.")] = False,
    local: Local = False,
    address: Address = None,
    storage: StorageOption = None,
    as_json: AsJson = False,
) -> None:
    """Run a job with many settings, and rank the runs."""
    start = partial(api.tune, job, overrides or (), address=address, storage=storage, local=local, detach=detach)
    _follow(start, as_json, local, detach)


def stop(
    run: RunName,
    now: Annotated[bool, typer.Option("--now", help="Do not wait for a checkpoint.")] = False,
    storage: StorageOption = None,
    as_json: AsJson = False,
) -> None:
    """Checkpoint a run and stop it."""
    opened = api.open_run(run, storage=storage)
    if opened.record.active:
        note("Stopping now." if now else "Stopping at a checkpoint. With --now it stops at once.")
    print_run(opened.stop(now=now), as_json)


def resume(
    run: RunName,
    overrides: OverrideWords = None,
    detach: Annotated[bool, typer.Option("--detach", help="Return once the run is submitted.")] = False,
    local: Local = False,
    new_code: Annotated[
        bool, typer.Option("--new-code", help="Take your modules as they are now, not as the run stored them.")
    ] = False,
    address: Address = None,
    storage: StorageOption = None,
    as_json: AsJson = False,
) -> None:
    """Go on from a run's last checkpoint, on any number of workers."""
    start = partial(api.resume, run, overrides or (), address=address, storage=storage, local=local, detach=detach)
    _follow(partial(start, new_code=new_code), as_json, local, detach)


def _print_submitted(run: api.Run | api.Pipeline, as_json: bool, words: Sequence[str] = ()) -> None:
    if isinstance(run, api.Pipeline):
        print_pipeline(run, words, as_json)
    elif as_json:
        say_json(run.to_json())
    else:
        say(run.id)
        print_next_commands(run)


def _follow(
    start: Callable[..., api.Run | api.Pipeline],
    as_json: bool,
    local: bool,
    detach: bool = False,
    words: Sequence[str] = (),
) -> None:
    if detach:
        _print_submitted(start(notify=note), as_json)
        return
    view = ProgressView(plain=local)
    try:
        with view:
            run = start(notify=view.notify, watch=view.watch)
    except (api.PipelineFailed, PipelineInterrupted) as ended:
        run = ended.pipeline
    except api.RunFailed as failure:
        run = failure.run
    except (KeyboardInterrupt, InputError):
        if view.run is None or (words and view.several):
            raise
        run = view.run.refresh()
    if isinstance(run, api.Pipeline):
        exit_with_pipeline(run, words, as_json)
    exit_with(run, as_json)


def verify(
    job: JobFile,
    overrides: OverrideWords = None,
    tolerance: Annotated[float, typer.Option(min=0, help="The largest difference that passes.")] = 1e-4,
    local: Local = False,
    address: Address = None,
    storage: StorageOption = None,
    as_json: AsJson = False,
) -> None:
    """Run a short version of a job twice, kill a worker in one, and report the largest difference."""
    start = partial(api.verify, job, overrides or (), address=address, storage=storage, local=local)
    with ProgressView(plain=local) as view:
        found = start(tolerance=tolerance, notify=view.notify, watch=view.watch)
    if as_json:
        say_json(found.to_json())
    else:
        _print_verification(found)
    raise typer.Exit(0 if found.passed else 1)


def _print_verification(found: api.Verification) -> None:
    (name, largest), broken = found.largest, found.broken
    fault = "had its attempt ended" if broken.record.submission.local else "lost a worker"
    say(f"Run {broken.id} {fault}, and went on from step {broken.record.attempts[1].from_step}.")
    say(f"Its largest differences from the unbroken run {found.unbroken.id}:")
    ranked = sorted(found.differences.items(), key=lambda item: (-item[1], item[0] != "weights", "loss" not in item[0]))
    say(columns(((each, f"{gap:.3g}") for each, gap in ranked[:8]), indent="  "))
    size = f"the largest of {len(ranked)} differences is {largest:.3g}{f', in {name}' if largest else ''}"
    if not found.passed:
        say(f"Failed: {size}, and the tolerance is {found.tolerance:g}.")
        note("On GPUs some kernels are not deterministic, and bf16 magnifies that. Try train.precision=fp32.")
    elif largest > found.tolerance:
        say(f"It recovered, and {size}. As documented, this learner draws new samples after a resume.")
    else:
        say(f"Passed: {size}.")
    note(f"\nNext: {command('compare', found.unbroken.id, broken.id)}")


def kinds(as_json: AsJson = False) -> None:
    """List what can run."""
    found = api.list_kinds()
    if as_json:
        objectives = {each.name: each.objective and asdict(each.objective) for each in found}
        say_json([{"name": each.name, "summary": each.summary, "objective": objectives[each.name]} for each in found])
        return
    say(columns((each.name, each.summary) for each in found))
    note(f"\nNext: {command('init', 'KIND')} > job.yaml")


def init(
    kind: Annotated[str, typer.Argument(metavar="KIND", help="One of `raykiln kinds`.")],
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Write this new file instead.")] = None,
    as_json: AsJson = False,
) -> None:
    """Print a commented job file."""
    text = api.init(kind)
    if output:
        try:
            with output.open("x", encoding="utf-8") as file:
                file.write(text)
        except OSError as error:
            raise InputError(f"{output}: {error.strerror}. Choose another name.") from None
        note(f"Wrote {output}. Next: {command('run', str(output))}")
    if as_json:
        say_json({"kind": kind, "file": output and str(output), "text": text})
    elif not output:
        say(text.rstrip("\n"))


def schema(
    kind: Annotated[str | None, typer.Argument(metavar="[KIND]", help="Default: all kinds.")] = None,
    as_json: AsJson = False,
) -> None:
    """Print the JSON Schema of job files, for editors."""
    say(json.dumps(api.schema(kind), indent=None if as_json else 2))

"""`check`, `run`, `submit`, `stop` and `resume`."""

from collections.abc import Callable
from typing import Annotated, Literal

import typer

from raykiln import api
from raykiln.cli.progress import ProgressView
from raykiln.cli.report import exit_with, fact_rows, print_next_commands, print_run, travel_rows
from raykiln.errors import InputError
from raykiln.terminal import AsJson, RunName, StorageOption, columns, command, note, say, say_json

JobFile = Annotated[str, typer.Argument(metavar="JOB", help="A YAML job file.")]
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
    job: JobFile,
    overrides: OverrideWords = None,
    deep: Annotated[bool, typer.Option("--deep", help="Also read all the data, and ask the cluster.")] = False,
    address: Address = None,
    storage: StorageOption = None,
    as_json: AsJson = False,
) -> None:
    """Validate a job and print its plan."""
    report = api.check(job, overrides or (), deep=deep, address=address, storage=storage)
    if as_json:
        say_json(report.to_json())
    else:
        say(f"{report.job.name} ({report.job.kind}) is valid.")
        say(
            columns(
                [*fact_rows(report.plan), ("placement", str(report.placement)), *travel_rows(report.travels)],
                indent="  ",
            )
        )
    for warning in report.warnings:
        note(f"warning: {warning}")
    if not as_json:
        note(f"\nNext: {command('run', job, *overrides or ())}")


def run(
    job: JobFile,
    overrides: OverrideWords = None,
    address: Address = None,
    storage: StorageOption = None,
    as_json: AsJson = False,
    from_run: FromRun = None,
    from_step: FromStep = None,
    run_id: RunId = None,
    local: Local = False,
) -> None:
    """Run a job with live progress. Ctrl-C stops it at a checkpoint."""

    def start(view: ProgressView) -> api.Run:
        return api.run(
            job,
            overrides or (),
            address=address,
            storage=storage,
            from_run=from_run,
            from_step=from_step,
            run_id=run_id,
            local=local,
            notify=view.notify,
            watch=view.watch,
        )

    _follow(start, as_json, local)


def submit(
    job: JobFile,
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
) -> None:
    """Hand a job to a cluster, and print its id."""
    if emit is None:
        if image or gpus_per_node is not None:
            raise InputError("--image and --gpus-per-node apply only with --emit. Remove them.")
        where = {"address": address, "storage": storage, "run_id": run_id}
        _print_submitted(
            api.submit(job, overrides or (), **where, from_run=from_run, from_step=from_step, notify=note), as_json
        )
        return
    if address or from_run or from_step is not None:
        raise InputError("--address and --from do not apply with --emit, which starts a new run on its own cluster.")
    text = api.emit(
        job,
        overrides or (),
        scheduler=emit,
        storage=storage,
        run_id=run_id,
        image=image,
        gpus_per_node=gpus_per_node,
        notify=note,
    )
    if as_json:
        say_json({"scheduler": emit, "text": text})
    else:
        print(text, end="")
    note(f"Next: save it, and run {'sbatch' if emit == 'slurm' else 'kubectl apply -f'} FILE")


def tune(
    job: JobFile,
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

    def start(view: ProgressView) -> api.Run:
        return api.tune(
            job,
            overrides or (),
            detach=detach,
            local=local,
            address=address,
            storage=storage,
            notify=view.notify,
            watch=view.watch,
        )

    if detach:
        _print_submitted(start(ProgressView()), as_json)
    else:
        _follow(start, as_json, local)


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

    def start(view: ProgressView) -> api.Run:
        return api.resume(
            run,
            overrides or (),
            detach=detach,
            local=local,
            new_code=new_code,
            address=address,
            storage=storage,
            notify=view.notify,
            watch=view.watch,
        )

    if detach:
        _print_submitted(start(ProgressView()), as_json)
    else:
        _follow(start, as_json, local)


def _print_submitted(run: api.Run, as_json: bool) -> None:
    if as_json:
        say_json(run.to_json())
    else:
        say(run.id)
        print_next_commands(run)


def _follow(start: Callable[[ProgressView], api.Run], as_json: bool, local: bool) -> None:
    view = ProgressView(plain=local)
    try:
        with view:
            run = start(view)
    except api.RunFailed as failure:
        run = failure.run
    except (KeyboardInterrupt, InputError):
        if view.run is None:
            raise
        run = view.run.refresh()
    exit_with(run, as_json)

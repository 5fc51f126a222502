"""`status`, `logs`, `wait`, `metrics`, `sync` and `compare`."""

from pathlib import Path
from typing import Annotated

import typer

from raykiln import api
from raykiln.cli.progress import ProgressView
from raykiln.cli.report import exit_with, print_run
from raykiln.cli.series import print_log, print_log_json, print_points, print_points_json, print_summary
from raykiln.outputs import new_file, require_new
from raykiln.terminal import (
    AsJson,
    RunName,
    StorageOption,
    columns,
    note,
    say,
    say_json,
)

_MOST_COLUMNS = 4


def status(run: RunName, storage: StorageOption = None, as_json: AsJson = False) -> None:
    """Show where a run stands."""
    print_run(api.open_run(run, storage=storage).ask_why(), as_json, with_attempts=True)


def logs(
    run: RunName,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Keep printing until the run ends.")] = False,
    tail: Annotated[
        int | None, typer.Option("--tail", "-n", min=0, metavar="N", help="Begin with the last N lines.")
    ] = None,
    storage: StorageOption = None,
    as_json: AsJson = False,
) -> None:
    """Print what the driver and the workers printed."""
    opened = api.open_run(run, storage=storage)
    parts = opened.follow_logs(tail=tail) if follow else opened.stream_logs(tail=tail)
    if as_json:
        print_log_json(opened.id, parts)
    else:
        print_log(parts)


def wait(
    run: RunName,
    timeout: Annotated[
        float | None, typer.Option(min=0, help="Give up, with exit code 1, after this many seconds.")
    ] = None,
    storage: StorageOption = None,
    as_json: AsJson = False,
) -> None:
    """Follow a run to its end, and exit as `run` would. Ctrl-C leaves the run going."""
    with ProgressView() as view:
        opened = api.open_run(run, storage=storage).wait(timeout, watch=view.watch)
    exit_with(opened, as_json)


def metrics(
    run: RunName,
    names: Annotated[list[str] | None, typer.Argument(metavar="[NAME]...", help="Print every point of these.")] = None,
    storage: StorageOption = None,
    as_json: AsJson = False,
) -> None:
    """Show a run's metrics."""
    series = api.open_run(run, storage=storage).stream_metrics(*names or ())
    if as_json:
        print_points_json(series, names or series)
    elif names:
        print_points(series, names)
    elif series:
        print_summary(series)
    else:
        note("No metrics yet.")


def sync(run: RunName, storage: StorageOption = None, as_json: AsJson = False) -> None:
    """Send MLflow what it missed of a run that has ended."""
    print_run(api.open_run(run, storage=storage).sync(), as_json)


def compare(
    runs: Annotated[list[str], typer.Argument(metavar="RUN...", help="Runs, or a sweep for all its trials.")],
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write a page of charts.")] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the --html file if it exists.")] = False,
    storage: StorageOption = None,
    as_json: AsJson = False,
) -> None:
    """Show the settings that differ between runs, and their results."""
    if html:
        require_new(html, overwrite=overwrite)
    comparison = api.compare(*runs, storage=storage)
    if as_json:
        say_json(comparison.to_json())
    else:
        # A few runs read best side by side, and many one under the other.
        table = comparison.table()
        say(columns(zip(*table, strict=True) if len(comparison.groups) <= _MOST_COLUMNS else table))
        if notes := comparison.notes():
            say("\n".join(["", *notes]))
    if html:
        with new_file(html, overwrite=overwrite) as path:
            path.write_bytes(comparison.html().encode(errors="replace"))
        note(f"\nWrote {html}")

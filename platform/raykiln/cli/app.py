"""The `raykiln` program."""

import contextlib
import inspect
import logging
import os
import sys
from collections.abc import Callable
from dataclasses import asdict
from importlib.metadata import entry_points
from typing import Annotated

import typer

import raykiln
from raykiln.cli import cleanup, clusters, jobs, listing, models, node, probing, runs, sharing
from raykiln.errors import InputError, RaykilnError
from raykiln.terminal import LOCAL_VERBS, diverting_prints, note, say, say_json

_VERBS: dict[str, tuple[Callable[..., None], ...]] = {
    "Jobs": (jobs.check, jobs.run, jobs.submit, jobs.tune, jobs.stop, jobs.resume, jobs.verify),
    "Runs": (listing.ls, runs.status, runs.logs, runs.wait, runs.metrics, runs.compare, probing.probe, runs.sync),
    "Models": (models.predict, models.evaluate, models.export, models.register),
    "Sharing": (sharing.pack, sharing.unpack),
    "Clean-up": (cleanup.rm, cleanup.gc),
    "Embedded Ray and MLflow": (clusters.up, clusters.down, clusters.ui),
    "Clusters": (clusters.doctor,),
    "Job files": (jobs.kinds, jobs.init, jobs.schema),
}


def _verb(function: Callable[..., None]) -> str:
    return "eval" if function is models.evaluate else function.__name__


def _print_version(wanted: bool) -> None:
    if wanted:
        say(f"raykiln {raykiln.__version__}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Train models on Ray from one short YAML file, and watch them in MLflow.

    Start with: raykiln init torch > job.yaml && raykiln run job.yaml
    """


def build_app(verb: str | None = None) -> typer.Typer:
    app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, add_completion=False)
    app.callback()(_root)
    for panel, functions in _VERBS.items():
        for function in functions:
            local = _verb(function) in LOCAL_VERBS
            app.command(_verb(function), rich_help_panel=panel)(
                function if local else clusters.taking_a_cluster(function)
            )
    app.add_typer(clusters.app, name="cluster", rich_help_panel="Clusters")
    app.add_typer(node.app, name="node", rich_help_panel="Clusters")
    # A slow or broken plug-in must not cost the built-in verbs anything.
    if verb not in {*LOCAL_VERBS, *(_verb(function) for functions in _VERBS.values() for function in functions)}:
        for entry in entry_points(group="raykiln.commands"):
            try:
                app.add_typer(_with_clusters(entry.load()), name=entry.name, rich_help_panel="Kinds")
            except (ImportError, AttributeError) as error:
                note(f"warning: the commands of {entry.name!r} cannot be loaded: {error}")
    return app


def _with_clusters(commands: typer.Typer) -> typer.Typer:
    """A kind's commands that take --storage take --cluster too."""
    for each in commands.registered_commands:
        if each.callback and "storage" in inspect.signature(each.callback).parameters:
            each.callback = clusters.taking_a_cluster(each.callback)
    return commands


class _Warnings(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        note(f"warning: {record.getMessage()}")


def main() -> None:
    logging.getLogger("raykiln").addHandler(_Warnings(logging.WARNING))
    try:
        with diverting_prints() if "--json" in sys.argv else contextlib.nullcontext():
            build_app(next(iter(sys.argv[1:]), None))(prog_name="raykiln")
    except BrokenPipeError:
        os._exit(0)
    except (RaykilnError, OSError) as error:
        problems = error.problems if isinstance(error, InputError) else ()
        for line in problems or [error]:
            note(f"error: {line}")
        if "--json" in sys.argv:
            say_json({"error": str(error), "problems": [asdict(problem) for problem in problems]})
        sys.exit(error.exit_code if isinstance(error, RaykilnError) else 1)

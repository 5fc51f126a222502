"""`pack` and `unpack`."""

import os
import shlex
from typing import Annotated

import typer
from pydantic import ByteSize

from raykiln import api
from raykiln.cli.report import print_run
from raykiln.terminal import AsJson, RunName, StorageOption, note, say, say_json


def pack(
    run: RunName,
    output: Annotated[
        str | None, typer.Option("--output", "-o", metavar="FILE", help="Default: ID.raykiln.zip. It may be in S3.")
    ] = None,
    all_checkpoints: Annotated[
        bool, typer.Option("--all-checkpoints", help="Take every checkpoint, not only the newest and the best.")
    ] = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the file if it exists.")] = False,
    storage: StorageOption = None,
    as_json: AsJson = False,
) -> None:
    """Write a run, or a sweep with its trials, into one file for a colleague."""
    packed = api.pack(run, output, all_checkpoints=all_checkpoints, overwrite=overwrite, storage=storage, notify=note)
    if as_json:
        say_json(packed)
        return
    first, *others = packed["runs"]
    more = f" and {len(others):,} that it started" * bool(others)
    say(f"{packed['file']} ({ByteSize(packed['bytes']).human_readable(separator=' ')}): run {first}{more}")
    note(f"It holds {'your code, ' * packed['code']}the settings, the log and the model. The data files stay here.")
    name = packed["file"] if "://" in packed["file"] else os.path.basename(packed["file"])
    note(f"\nNext, on your colleague's machine:\n  {shlex.join(['raykiln', 'unpack', name])}")


def unpack(
    file: Annotated[str, typer.Argument(metavar="FILE", help="What `raykiln pack` wrote. It may be in S3.")],
    no_sync: Annotated[bool, typer.Option("--no-sync", help="Leave MLflow to a later `raykiln sync`.")] = False,
    storage: StorageOption = None,
    as_json: AsJson = False,
) -> None:
    """Add a colleague's run to your storage and your MLflow. A run holds code, so take it only from one you trust."""
    print_run(api.unpack(file, sync=not no_sync, storage=storage, notify=note), as_json)

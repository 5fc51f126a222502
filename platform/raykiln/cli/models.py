"""`export`."""

from pathlib import Path
from typing import Annotated

import typer

from raykiln import api
from raykiln.terminal import AsJson, RunName, StorageOption, note, say, say_json


def export(
    run: RunName,
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A new or empty folder.")],
    storage: StorageOption = None,
    as_json: AsJson = False,
) -> None:
    """Write a run's trained model into a folder."""
    target = api.export(run, folder, storage=storage)
    files = sorted(path.name for path in target.iterdir())
    if as_json:
        say_json({"dir": str(target), "files": files})
    else:
        say(f"{target}: {', '.join(files)}")
        note(f"\nNext, in Python: raykiln.load_model({str(target)!r})")

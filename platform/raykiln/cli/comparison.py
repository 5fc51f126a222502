"""`compare`."""

from pathlib import Path
from typing import Annotated

import typer

from raykiln import api
from raykiln.errors import InputError
from raykiln.runs.store import Store
from raykiln.terminal import AsJson, StorageOption, columns, note, say, say_json

_MOST_COLUMNS = 4


def compare(
    runs: Annotated[list[str], typer.Argument(metavar="RUN...", help="Runs, or a sweep for all its trials.")],
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write a page of charts.")] = None,
    storage: StorageOption = None,
    as_json: AsJson = False,
) -> None:
    """Show the settings that differ between runs, and their results."""
    if html and html.is_dir():
        raise InputError(f"{html} is a folder. Give --html a file's name.")
    comparison = api.compare(*runs, storage=storage)
    if as_json:
        say_json(comparison.to_json())
    else:
        # A few runs read best side by side, and many one under the other.
        table = comparison.table()
        say(columns(zip(*table, strict=True) if len(comparison.groups) <= _MOST_COLUMNS else table))
    if html:
        Store(html.absolute().parent).write(html.name, comparison.html().encode(errors="replace"))
        note(f"\nWrote {html}")

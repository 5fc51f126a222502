"""`compare`."""

from pathlib import Path
from typing import Annotated

import typer

from raykiln import api
from raykiln.outputs import new_file, require_new
from raykiln.terminal import AsJson, StorageOption, columns, note, say, say_json

_MOST_COLUMNS = 4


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

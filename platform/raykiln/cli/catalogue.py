"""`kinds`, `init` and `schema`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from raykiln import api
from raykiln.errors import InputError
from raykiln.terminal import AsJson, columns, command, note, say, say_json


def kinds(as_json: AsJson = False) -> None:
    """List what can run."""
    found = api.list_kinds()
    if as_json:
        say_json([{"name": each.name, "summary": each.summary, "objective": asdict(each.objective)} for each in found])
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

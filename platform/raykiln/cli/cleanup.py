"""`rm` and `gc`."""

import sys
import time
from collections import Counter
from typing import Annotated

import typer
from pydantic import ByteSize

from raykiln import api
from raykiln.errors import InputError
from raykiln.terminal import AsJson, StorageOption, columns, command, note, say, say_json, show_duration

_MOST_ROWS = 10

AnyOwner = Annotated[bool, typer.Option("--any-owner", help="Also delete from runs that other people submitted.")]


def rm(
    runs: Annotated[list[str], typer.Argument(metavar="RUN...", help="A name means the newest run of that name.")],
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")] = False,
    any_owner: AnyOwner = False,
    without_mlflow: Annotated[
        bool, typer.Option("--without-mlflow", help="Neither look for registered models nor mark the pages.")
    ] = False,
    storage: StorageOption = None,
    as_json: AsJson = False,
) -> None:
    """Remove runs with their trials and children, and mark them as deleted in MLflow."""

    def confirm(removal: api.Removal) -> bool:
        rows = [(run.id, run.name or "?", run.status, _size(run.bytes), run.dir) for run in removal.runs]
        (note if as_json else say)(columns([("ID", "NAME", "STATUS", "SIZE", "FOLDER"), *rows]))
        if not (yes or sys.stdin.isatty()):
            raise InputError(
                f"Nothing was removed, as there is no terminal to ask on. To remove {_sum(removal)}, add --yes."
            )
        return yes or typer.confirm(f"Remove {_sum(removal)} for good?", err=True)

    options = {"any_owner": any_owner, "without_mlflow": without_mlflow}
    removal = api.remove_runs(*runs, storage=storage, confirm=confirm, notify=note, **options)
    if as_json:
        say_json(removal.to_json())
    if not removal.removed:
        note("Nothing was removed.")
        raise typer.Exit(1)
    done = f"\nRemoved {_sum(removal)}. " if removal.runs else ""
    note(f"{done}Next: {command('gc', *_storage(storage))}")


def gc(
    older_than: Annotated[
        str | None,
        typer.Option(metavar="AGE", help="Free what was not used for this long, such as 30d. Default: 7d."),
    ] = None,
    max_size: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Free the oldest until all fits in this, such as 200GB.")
    ] = None,
    delete: Annotated[bool, typer.Option("--delete", help="Free it. Without this, it is only listed.")] = False,
    any_owner: AnyOwner = False,
    storage: StorageOption = None,
    as_json: AsJson = False,
) -> None:
    """Show what takes the space, and free old checkpoints, caches, staged files and Ray's logs."""
    space = api.gc(
        older_than=older_than, max_size=max_size, delete=delete, any_owner=any_owner, storage=storage, notify=note
    )
    if as_json:
        say_json(space.to_json())
    else:
        _print(space)
    left = space.bytes - space.free_bytes
    if space.max_bytes is not None and left > space.max_bytes:
        note(f"\nwarning: {_size(left)} stays, which is over --max-size. To free more, remove runs.")
    given = {"--older-than": older_than, "--max-size": max_size}
    words = [word for option, value in given.items() if value for word in (option, value)]
    rest = [*["--any-owner"] * any_owner, *_storage(storage)]
    freeing = any(item.free for item in space.items)
    if freeing and not delete:
        note(f"\nNothing was deleted. To free {_size(space.free_bytes)}: {command('gc', *words, '--delete', *rest)}")
        return
    if failed := sum(item.failed for item in space.items):
        again = command("gc", *words, "--delete", *rest)
        note(f"\nFreed {_size(space.free_bytes)}, but {failed:,} could not be deleted. Mend that, and repeat: {again}")
        raise typer.Exit(1)
    done = f"Freed {_size(space.free_bytes)}." if freeing else "There is nothing to free."
    if any(not (item.free or item.kept) for item in space.items):
        note(f"\n{done} For newer files too: {command('gc', '--older-than', '0', *rest)}")
    else:
        note(f"\n{done} To remove whole runs: {command('rm', 'RUN', *_storage(storage))}")


def _print(space: api.Space) -> None:
    totals = {name: list(each.values()) for name, each in space.categories().items() if each["bytes"]}
    totals["total"] = [sum(each[index] for each in totals.values()) for index in range(3)]
    header = ("WHAT", "SIZE", "SPARE", "FREED" if space.deleted else "TO FREE")
    say(columns([header, *((name, *map(_size, sizes)) for name, sizes in totals.items())]))
    by_run = Counter[str]()
    for item in (item for item in space.items if item.run and not (item.free and space.deleted)):
        by_run[item.run or ""] += item.bytes
    if by_run:
        say("\n" + columns([("LARGEST RUNS", "SIZE"), *((run, _size(size)) for run, size in by_run.most_common(5))]))
    if going := [item for item in space.items if item.free]:
        ages = [show_duration(max(0, time.time() - item.used_at)) for item in going]
        rows = [(item.path, _size(item.bytes), age) for item, age in zip(going, ages, strict=True)]
        say("\n" + columns([(header[-1], "SIZE", "UNUSED FOR"), *rows[:_MOST_ROWS]]))
        if len(rows) > _MOST_ROWS:
            say(f"and {len(rows) - _MOST_ROWS:,} smaller ones, which --json lists")


def _sum(removal: api.Removal) -> str:
    return f"{len(removal.runs):,} run{'s' * (len(removal.runs) != 1)} ({_size(removal.bytes)})"


def _size(size: int) -> str:
    return ByteSize(size).human_readable(separator=" ")


def _storage(storage: str | None) -> list[str]:
    return ["--storage", storage] if storage else []

"""`ls`."""

import json
import time
from collections.abc import Mapping
from typing import Annotated, Any

import typer

from raykiln.api.listing import Filter, Listing, as_tree, differences, select_runs
from raykiln.api.runs import Run
from raykiln.cli.report import steps_done
from raykiln.runs.index import read_each
from raykiln.terminal import AsJson, StorageOption, columns, command, note, say, say_json, show, show_duration

ROWS = 30
_SHOWN_KEYS, _VALUE_WIDTH, _NOTE_WIDTH = 3, 24, 70
_HEADINGS = ("ID", "NAME", "KIND", "OWNER", "STATUS", "STEP", "AGE", "DIFFERS", "NOTE")


def _filter(metavar: str, text: str) -> Any:
    return typer.Option(metavar=metavar, help=text, rich_help_panel="Filters")


def ls(
    status: Annotated[
        list[str] | None, _filter("WORD", "queued, running, succeeded, failed, stopped, damaged.")
    ] = None,
    kind: Annotated[list[str] | None, _filter("GLOB", "A kind, or a family such as llm.")] = None,
    name: Annotated[list[str] | None, _filter("GLOB", "A name, or a pattern such as 'books-*'.")] = None,
    tag: Annotated[list[str] | None, _filter("KEY[=VALUE]", "One of the job's tags. Several must all hold.")] = None,
    owner: Annotated[list[str] | None, _filter("USER", "The account that submitted the run.")] = None,
    since: Annotated[str | None, _filter("TIME", "Submitted in the last 12h, 2d and so on.")] = None,
    older_than: Annotated[str | None, _filter("TIME", "Submitted longer ago than this.")] = None,
    limit: Annotated[
        int | None, typer.Option(metavar="N", help=f"The newest N; 0 is all. Default: {ROWS}, and all with --json.")
    ] = None,
    children: Annotated[
        bool | None,
        typer.Option("--children/--no-children", help="List trials and other child runs. Default: only with --json."),
    ] = None,
    rescan: Annotated[bool, typer.Option("--rescan", help="Read every run again, and rebuild the index.")] = False,
    storage: StorageOption = None,
    as_json: AsJson = False,
) -> None:
    """List the runs, newest first."""
    listing = select_runs(
        Filter.of(status, kind, name, tag, owner, since, older_than),
        limit=ROWS if limit is None and not as_json else limit,
        children=as_json if children is None else children,
        rescan=rescan,
        storage=storage,
    )
    runs, where = listing.runs, ["--storage", storage] if storage else []
    if as_json:
        say_json(read_each(runs[0].folder.store, Run.to_json, runs) if runs else [])
    elif runs:
        say(_table(listing))
        if listing.left_out:
            note(f"\nThese are the newest {len(runs):,}. --limit 0 also lists the other {listing.left_out:,}.")
        if any(run.id in listing.folded for run in runs):
            note("\n" * (not listing.left_out) + "--children also lists the trials and other child runs.")
        note(f"\nNext: {command('status', runs[0].id, *where)}")
    elif any((status, kind, name, tag, owner, since, older_than)):
        note(f"No run passes these filters. Next: {command('ls', *where)}")
    else:
        note(f"No runs yet. Next: {command('kinds')}")


def _table(listing: Listing) -> str:
    differing = differences(listing.runs)

    def row(place: tuple[int, Run]) -> tuple[str, ...]:
        depth, run = place
        age = show_duration(max(0, time.time() - run.record.created_at)) if run.record.created_at else "-"
        remarks = (_family(run, listing.folded.get(run.id, 0), depth), _headline(run))
        facts = (run.id, "  " * depth + run.name, run.kind, run.owner or "-", run.status, steps_done(run), age)
        return *facts, _settings(differing[run]), "; ".join(filter(None, remarks))

    rows = read_each(listing.runs[0].folder.store, row, as_tree(listing.runs))
    cells = dict(zip(_HEADINGS, zip(*rows, strict=True), strict=True))
    if len(set(cells["OWNER"]) - {"-"}) < 2:
        del cells["OWNER"]
    if not any(cells["DIFFERS"]):
        del cells["DIFFERS"]
    return columns([cells, *zip(*cells.values(), strict=True)])


def _family(run: Run, folded: int, depth: int) -> str:
    one, many = ("trial", "trials") if run.record.sweep else ("child", "children")
    parts = [f"child of {run.record.parent}"] if run.record.parent and not depth else []
    return ", ".join(parts + [f"+{folded:,} {one if folded == 1 else many}"] * bool(folded))


def _headline(run: Run) -> str:
    headline = run.reason or show(dict(list((run.record.result or {}).items())[:1]))
    damaged = run.damaged_files()
    headline = f"damaged: {', '.join(damaged)}" if damaged else headline.partition("\n")[0]
    return headline[:_NOTE_WIDTH] + "..." * (len(headline) > _NOTE_WIDTH)


def _settings(values: Mapping[str, Any]) -> str:
    shown = [f"{key}={_value(value)}" for key, value in list(values.items())[:_SHOWN_KEYS]]
    return " ".join(shown + [f"+{len(values) - len(shown)}"] * (len(values) > len(shown)))


def _value(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.6g}"
    text = " ".join((value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)).split())
    # Long values are mostly paths, which differ at their ends.
    return text if len(text) <= _VALUE_WIDTH else f"...{text[3 - _VALUE_WIDTH :]}"

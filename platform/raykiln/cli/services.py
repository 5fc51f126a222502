"""`up`, `down` and `ui`."""

from typing import Annotated

import typer

from raykiln import api
from raykiln.terminal import AsJson, StorageOption, columns, command, note, say, say_json


def up(
    cpus: Annotated[int | None, typer.Option(min=1, help="CPUs that Ray offers. May exceed the cores.")] = None,
    as_json: AsJson = False,
) -> None:
    """Start the embedded Ray and MLflow, and keep them up."""
    addresses = api.up(cpus=cpus, notify=note)
    if as_json:
        say_json(addresses)
        return
    say(columns([("Ray", addresses["ray_address"]), ("MLflow", addresses["tracking_uri"])]))
    note(f"\nNext: {command('run', 'JOB')}, and in the end {command('down')}")


def down(as_json: AsJson = False) -> None:
    """Stop the embedded cluster's runs at a checkpoint, then end Ray and MLflow."""
    ended = api.down(notify=note)
    if as_json:
        say_json(ended)
        return
    say(f"Ended {' and '.join(ended['services'])}." if ended["services"] else "Nothing was up.")
    for run_id in ended["runs"]:
        note(f"Next: {command('resume', run_id)}")


def ui(
    run: Annotated[str | None, typer.Argument(metavar="[RUN]", help="Open this run's page.")] = None,
    browser: Annotated[bool, typer.Option(help="Open the pages, besides printing them.")] = True,
    storage: StorageOption = None,
    as_json: AsJson = False,
) -> None:
    """Open MLflow's page, starting it if needed, and Ray's if that is up."""
    pages = api.ui(run, browser=browser and not as_json, storage=storage, notify=note)
    if as_json:
        say_json(pages)
        return
    rows = [("MLflow", pages["mlflow_url"] or "")]
    if pages["ray_address"]:
        rows.append(("Ray", f"{pages['ray_address']} (it asks for the token in {pages['ray_token_file']})"))
    say(columns(rows))
    note(f"\nWhen you are done: {command('down')}")

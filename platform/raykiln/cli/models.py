"""`export` and `register`."""

from pathlib import Path
from typing import Annotated

import typer

from raykiln import api
from raykiln.runs.trained import read_label, step_words
from raykiln.storage.store import Store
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
    label = read_label(Store(target))
    if as_json:
        origin = {key: label[key] for key in ("run", "finished", "step", "total_steps")}
        say_json({"dir": str(target), "files": files, **origin})
    else:
        unfinished = "" if label["finished"] else f" (unfinished: {step_words(label['step'], label['total_steps'])})"
        say(f"{target}{unfinished}: {', '.join(files)}")
        note(f"\nNext, in Python: raykiln.load_model({str(target)!r})")


def register(
    run: RunName,
    name: Annotated[str, typer.Argument(metavar="NAME", help="The model's name in the registry.")],
    alias: Annotated[
        list[str] | None, typer.Option(help="Point this alias at the new version. May be repeated.")
    ] = None,
    storage: StorageOption = None,
    as_json: AsJson = False,
) -> None:
    """Put a run's model, or a sweep's best, in MLflow's registry."""
    registered = api.register(run, name, aliases=alias or (), storage=storage, notify=note)
    if as_json:
        say_json(registered)
    else:
        already = "" if registered["new"] else " already"
        say(f"Run {registered['run']} is version {registered['version']} of {name}{already}.")
        calls = {"set_tracking_uri": registered["tracking_uri"], "set_workspace": registered["workspace"]}
        if registered["registry_uri"] != registered["tracking_uri"]:
            calls["set_registry_uri"] = registered["registry_uri"]
        calls["pyfunc.load_model"] = registered["uri"]
        note("\n  ".join(["\nNext, in Python:", *(f"mlflow.{call}({word!r})" for call, word in calls.items() if word)]))

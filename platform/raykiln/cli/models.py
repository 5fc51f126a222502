"""`predict`, `eval`, `export` and `register`."""

import glob
import io
import json
import os
import re
import shlex
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from raykiln import api
from raykiln.api.models import find_model
from raykiln.api.predictions import ready_model, write_predictions
from raykiln.driver.registered import variables_to_reach
from raykiln.plugins.protocol import FileModel, Model
from raykiln.runs.trained import read_label, step_words
from raykiln.spec.overrides import override_pairs
from raykiln.storage.store import Store
from raykiln.terminal import (
    AsJson,
    RunName,
    StorageOption,
    answer_stream,
    columns,
    command,
    diverting_prints,
    note,
    printable,
    say,
    say_json,
    show,
)

ModelName = Annotated[
    str, typer.Argument(metavar="MODEL", help="A run, an export's folder, models:/NAME@alias or models:/NAME/VERSION.")
]


@diverting_prints()
def predict(
    model: ModelName,
    words: Annotated[
        list[str],
        typer.Argument(metavar="INPUT... [KEY=VALUE]...", help="Files, folders or patterns, and the model's keys."),
    ],
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="OUT", help="A table; a file or a folder if the model makes files."),
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace output files that exist.")] = False,
    storage: StorageOption = None,
    as_json: AsJson = False,
) -> None:
    """Put new data through a trained model."""
    inputs, given = _split(words)
    loaded, origin = _load(model, storage)
    if not (output or isinstance(loaded, FileModel)):
        _print_rows(loaded, inputs, given, origin, as_json)
        return
    written = write_predictions(loaded, inputs, output, given, overwrite=overwrite)
    if as_json:
        say_json({**written, "model": origin})
    elif "files" in written:
        say("\n\n".join(_table(each) for each in written["files"]))
    else:
        say(f"Wrote {written['rows']:,} row{'s' * (written['rows'] != 1)} to {output}.")


def _print_rows(model: Model, inputs: list[str], given: dict[str, Any], origin: dict[str, Any], as_json: bool) -> None:
    """Through a file, so that a pipe gets all the rows or none."""
    with tempfile.TemporaryDirectory(prefix="raykiln-predict-") as scratch:
        path = Path(scratch, "rows.jsonl" if as_json else "rows.csv")
        count = write_predictions(model, inputs, path, given, overwrite=False)["rows"]
        with path.open(encoding="utf-8-sig") as lines:
            if as_json:
                say_json({"predictions": list(map(json.loads, lines)), "rows": count, "model": origin})
                return
            if isinstance(stream := answer_stream(), io.TextIOWrapper):
                stream.reconfigure(encoding="utf-8")  # As in a file, whatever the locale.
            stream.writelines(map(printable, lines))


@diverting_prints()
def evaluate(
    model: ModelName,
    words: Annotated[
        list[str] | None,
        typer.Argument(metavar="[DATA]... [KEY=VALUE]...", help="Files that have the answers, and the model's keys."),
    ] = None,
    storage: StorageOption = None,
    as_json: AsJson = False,
) -> None:
    """Score a trained model on other data, or under other conditions."""
    data, given = _split(words or [])
    scores = api.evaluate(_load(model, storage)[0], data, options=given)
    if as_json:
        say_json(scores)
        return
    listed = {
        name: rows
        for name, rows in scores.items()
        if isinstance(rows, list) and all(isinstance(each, dict) for each in rows)
    }
    say(_table({name: value for name, value in scores.items() if name not in listed}))
    for rows in filter(None, listed.values()):
        keys = list(dict.fromkeys(key for row in rows for key in row))
        say("\n" + columns([[key.upper() for key in keys], *([show(row.get(key)) for key in keys] for row in rows)]))


def _split(words: list[str]) -> tuple[list[str], dict[str, Any]]:
    """The paths, and the keys. A path may have an = in it, as `year=2024/part.parquet` has."""
    keyed = [
        each for each in words if re.match(r"[^\W\d][^=/]*=", each) and not (os.path.exists(each) or glob.glob(each))
    ]
    return [each for each in words if each not in keyed], dict(override_pairs(keyed))


def _load(name: str, storage: str | None) -> tuple[Model, dict[str, Any]]:
    source = find_model(name, storage, note)
    model, origin = ready_model(source), source.origin()
    note(f"The model is that of {_words(origin)} ({origin['kind']}).")
    return model, origin


def _words(origin: Mapping[str, Any]) -> str:
    return f"run {origin['run']}" + (
        f" at {step_words(origin['step'], origin['total_steps'])}" if origin["step"] else ""
    )


def _table(facts: Mapping[str, Any]) -> str:
    return columns((name, show(value)) for name, value in facts.items())


def export(
    run: Annotated[str, typer.Argument(metavar="RUN", help="A run, or a registered model as models:/NAME@alias.")],
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A new or empty folder.")],
    words: Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="The kind's own keys.")] = None,
    storage: StorageOption = None,
    as_json: AsJson = False,
) -> None:
    """Write a run's trained model into a folder."""
    target = api.export(run, folder, storage=storage, **dict(override_pairs(words or ())))
    files = sorted(path.name for path in target.iterdir())
    label = read_label(Store(target))
    if as_json:
        origin = {key: label[key] for key in ("run", "finished", "step", "total_steps")}
        say_json({"dir": str(target), "files": files, **origin})
    else:
        step = "unfinished: " * (not label["finished"]) + step_words(label["step"], label["total_steps"])
        say(f"{target}{f' ({step})' if label['step'] else ''}: {', '.join(files)}")
        note(f"\nNext:\n  {command('predict', str(target), 'INPUT', '-o', 'OUT')}")
        note(f"Or in Python: raykiln.load_model({str(target)!r})")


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
        say(f"The model of {_words(registered)} is version {registered['version']} of {name}{already}.")
        calls = {"set_tracking_uri": registered["tracking_uri"], "set_workspace": registered["workspace"]}
        if registered["registry_uri"] != registered["tracking_uri"]:
            calls["set_registry_uri"] = registered["registry_uri"]
        calls["pyfunc.load_model"] = registered["uri"]
        note("\n  ".join(["\nNext, in Python:", *(f"mlflow.{call}({word!r})" for call, word in calls.items() if word)]))
        changes = variables_to_reach(registered["tracking_uri"], registered["registry_uri"], registered["workspace"])
        settings = "".join(f"{variable}={shlex.quote(value)} " for variable, value in changes.items())
        note(f"Or in a shell:\n  {settings}{command('predict', registered['uri'], 'INPUT', '-o', 'OUT')}")

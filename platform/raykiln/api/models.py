"""A run's trained model: in this process, or in a folder of its own."""

import os
import pkgutil
import secrets
from pathlib import Path
from typing import Any

from raykiln.api.runs import Run, open_run
from raykiln.errors import InputError
from raykiln.kinds import find_kind, load_kind
from raykiln.runs.record import FORMAT
from raykiln.runs.storage import PathLike
from raykiln.runs.store import Store

_LABEL_FILE = "raykiln.json"


def load_model(run: Run | PathLike, *, storage: PathLike | None = None) -> Any:
    """The trained model of a run or an exported folder, in the form that its kind documents."""
    if not isinstance(run, Run) and (exported := Store(Path(run).expanduser())).exists(_LABEL_FILE):
        return _load_export(exported)
    opened = open_run(run, storage=storage).with_model()
    kind = load_kind(opened.record.entry)
    if kind.load_model is None:
        raise InputError(f"Runs of kind {kind.name} have no model.")
    return pkgutil.resolve_name(kind.load_model)(opened.folder)


def export(run: Run | PathLike, folder: PathLike, *, storage: PathLike | None = None) -> Path:
    """Write a run's model into a new or empty folder, which needs the run no longer."""
    if "://" in os.fspath(folder):
        raise InputError("An export goes into a folder on this machine. Name one, and upload it afterwards.")
    opened = open_run(run, storage=storage).with_model()
    kind, target = load_kind(opened.record.entry), Path(os.path.realpath(os.path.expanduser(folder)))
    if kind.export is None:
        raise InputError(f"Runs of kind {kind.name} have no export. Their files are in {opened.folder.artifacts}.")
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise InputError(f"{target} exists and is not an empty folder. Name a new one.")
    parent, partial = Store(target.parent), f".{secrets.token_hex(6)}.{target.name}"
    try:
        pkgutil.resolve_name(kind.export)(opened.folder, parent / partial)
        label = {"format": FORMAT, "kind": kind.name, "run": opened.id, "result": opened.result}
        (parent / partial).write_json(_LABEL_FILE, label)
        parent.path(partial).rename(target)
    finally:
        parent.remove(partial)
    return target


def _load_export(folder: Store) -> Any:
    try:
        label = folder.read_json(_LABEL_FILE)
        newer, name = label["format"] > FORMAT, label["kind"]
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{folder.path(_LABEL_FILE)} is damaged. Export the run again.") from None
    if newer:
        raise InputError(f"{folder} has format version {label['format']}. Upgrade Raykiln to open it.")
    kind = find_kind(name)[0]
    if kind.load_export is None:
        raise InputError(f"Raykiln does not read the exports of {kind.name} back. Load the run instead.")
    return pkgutil.resolve_name(kind.load_export)(folder)

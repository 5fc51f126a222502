"""A run's trained model: in this process, or in a folder of its own."""

import contextlib
import os
import pkgutil
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from raykiln.api.runs import Run, open_run
from raykiln.errors import InputError
from raykiln.plugins.interface import load_kind
from raykiln.plugins.models import checked_files, load_export_folder, modules_of, using_modules
from raykiln.runs.folder import CODE_FILE
from raykiln.runs.lookup import PathLike
from raykiln.runs.trained import LABEL_FILE, pinned, steps_of, write_label
from raykiln.storage.store import Store


def load_model(run: Run | PathLike, *, storage: PathLike | None = None) -> Any:
    """The trained model of a run or an exported folder, in the form that its kind documents."""
    if not isinstance(run, Run) and (exported := Store(Path(run).expanduser())).exists(LABEL_FILE):
        return load_export_folder(exported)
    opened = open_run(run, storage=storage).with_model()
    kind = load_kind(opened.record.entry)
    if kind.load_model is None:
        raise InputError(f"Runs of kind {kind.name} have no model.")
    checked_files(kind, source := pinned(opened.folder))
    with using_modules(modules_of(source)):
        return pkgutil.resolve_name(kind.load_model)(source)


def export(run: Run | PathLike, folder: PathLike, *, storage: PathLike | None = None) -> Path:
    """Write a run's model into a new or empty folder, which needs the run no longer."""
    if "://" in os.fspath(folder):
        raise InputError("An export goes into a folder on this machine. Name one, and upload it afterwards.")
    opened = open_run(run, storage=storage).with_model()
    kind, target = load_kind(opened.record.entry), Path(os.path.realpath(os.path.expanduser(folder)))
    if kind.export is None:
        raise InputError(f"Runs of kind {kind.name} have no export. Their files are in {opened.folder.artifacts}.")
    with _filling(target) as partial:
        checked_files(kind, source := pinned(opened.folder))
        pkgutil.resolve_name(kind.export)(source, partial)
        if code := modules_of(source):
            partial.write(CODE_FILE, code)
        steps = {"finished": opened.status == "succeeded", **steps_of(source)}
        write_label(partial, {"kind": kind.name, "run": opened.id, **steps, "result": opened.result})
    return target


@contextlib.contextmanager
def _filling(target: Path) -> Iterator[Store]:
    """A scratch folder, whose files are in `target` when the block ends, or nowhere if it fails."""
    # A folder that is there stays itself: a shell may be in it, and it may be a mount or have its own permissions.
    in_place, name = os.path.lexists(target), f".raykiln-{secrets.token_hex(6)}"
    partial = Store((target if in_place else target.parent) / name)
    missing = [each for each in target.parents if not os.path.lexists(each)]
    moved: list[str] = []
    try:
        _require_empty(target, name)
        partial.root.mkdir(parents=True)
    except OSError as error:
        raise InputError(f"{target} cannot be written to: {error.strerror}. Name another folder.") from None
    try:
        yield partial
        _require_empty(target, name)
        if in_place:
            # The label goes last, as it makes the folder an export.
            for each in sorted(os.listdir(partial.root), key=LABEL_FILE.__eq__):
                partial.path(each).rename(target / each)
                moved.append(each)
        else:
            partial.root.rename(target)
        moved, missing = [], []
    finally:
        partial.parent.remove(name)
        for each in moved:
            Store(target).remove(each)
        with contextlib.suppress(OSError):
            for parent in missing:
                parent.rmdir()


def _require_empty(target: Path, besides: str) -> None:
    if os.path.lexists(target) and not target.is_dir():
        raise InputError(f"{target} exists and is not an empty folder. Name a new one.")
    if target.is_dir() and (held := sorted(set(os.listdir(target)) - {besides})):
        raise InputError(f"{target} exists and is not an empty folder: it holds {held[0]}. Name a new one.")

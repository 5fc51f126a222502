"""Load the trained model of a run or an export, with the user's modules as the run stored them."""

import contextlib
import functools
import io
import pkgutil
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from raykiln.engines.gradient.settings import GradientJob
from raykiln.engines.rl.settings import RlJob
from raykiln.errors import InputError
from raykiln.plugins.interface import Kind, find_kind
from raykiln.runs.folder import CODE_FILE, RunFolder
from raykiln.runs.stored_code import is_intact, unzip, zip_files
from raykiln.runs.trained import model_folder, read_label, require_whole, require_whole_export
from raykiln.spec.imports import naming_copies_in
from raykiln.storage.store import Store


def checked_files(kind: Kind, run: RunFolder) -> Store:
    """Where the model's files are whole. A kind may read them with no check of its own."""
    # These import torch and NumPy.
    if issubclass(kind.job, GradientJob):
        from raykiln.engines.gradient.trained import whole_model

        return whole_model(run)
    if issubclass(kind.job, RlJob):
        from raykiln.engines.tasks.saved import whole_files

        return whole_files(run)
    return require_whole(model_folder(run))


def load_export_folder(folder: Store) -> Any:
    label = read_label(folder)
    kind = find_kind(label["kind"])[0]
    if kind.load_export is None:
        raise InputError(f"Raykiln does not read the exports of {kind.name} back. Load the run instead.")
    require_whole_export(folder)
    with using_modules(modules_in(folder)):
        return pkgutil.resolve_name(kind.load_export)(folder)


def modules_of(run: RunFolder) -> bytes | None:
    """A zip of them. A plug-in kind's package is left out: the installed one loads the model."""
    record = run.record()
    if not run.control.exists(CODE_FILE):
        return None
    if not is_intact(code := run.control.read(CODE_FILE), record):
        raise InputError(f"{run.control / CODE_FILE}, which holds the run's code, is damaged. Restore it from a copy.")
    package = record.entry.partition(":")[0].partition(".")[0]
    files = {name: content for name, content in unzip(code).items() if Path(Path(name).parts[0]).stem != package}
    return zip_files(files) if files else None


def modules_in(export: Store) -> bytes | None:
    return export.read(CODE_FILE) if export.exists(CODE_FILE) else None


@contextlib.contextmanager
def using_modules(code: bytes | None) -> Iterator[None]:
    """Settings that are read inside this block name these modules."""
    with naming_copies_in(unpacked(code)) if code else contextlib.nullcontext():
        yield


def unpacked(code: bytes) -> Path:
    return Path(_unpacked(code).name)


@functools.cache
def _unpacked(code: bytes) -> tempfile.TemporaryDirectory[str]:
    """The cache keeps the folder until the process ends, as a model may import at any time."""
    folder = tempfile.TemporaryDirectory(prefix="raykiln-code-")
    try:
        with zipfile.ZipFile(io.BytesIO(code)) as archive:
            archive.extractall(folder.name)
    except zipfile.BadZipFile:
        raise InputError(f"The model's {CODE_FILE} is damaged. Export the run again.") from None
    return folder

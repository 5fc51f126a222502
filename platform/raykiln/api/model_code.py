"""A trained model plays with the user's modules as its run stored them, whatever has become of the files since."""

import contextlib
import functools
import io
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path

from raykiln.errors import InputError
from raykiln.launch.own_code import is_intact
from raykiln.launch.shipping import unzip, zip_files
from raykiln.runs.folder import CODE_FILE, RunFolder
from raykiln.runs.store import Store
from raykiln.spec.imports import naming_copies_in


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
    with naming_copies_in(Path(_unpacked(code).name)) if code else contextlib.nullcontext():
        yield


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

"""Load the trained model of a run or an export, with the user's modules as the run stored them."""

import contextlib
import functools
import io
import pkgutil
import tempfile
import zipfile
from pathlib import Path
from typing import Any

from raykiln.errors import InputError
from raykiln.plugins.interface import Kind, find_kind, load_kind
from raykiln.runs.folder import CODE_FILE, JOB_FILE, RunFolder
from raykiln.runs.stored_code import is_intact, unzip, zip_if_any
from raykiln.runs.trained import (
    model_folder,
    pinned,
    read_label,
    require_whole,
    require_whole_export,
    run_with_model,
    seal_model,
)
from raykiln.spec.imports import naming_copies_in
from raykiln.storage.store import Store
from raykiln.tracking.contents import Withheld


def checked_files(kind: Kind, run: RunFolder) -> Store:
    """Where the model's files are whole. A kind may read them with no check of its own."""
    locate = kind.job.WHOLE_MODEL
    return pkgutil.resolve_name(locate)(run) if locate else require_whole(model_folder(run))


def load_run_model(run: RunFolder) -> Any:
    """A sweep's is that of its best trial."""
    kind = load_kind((run := run_with_model(run)).record().entry)
    if kind.load_model is None:
        raise InputError(f"Runs of kind {kind.name} have no model.")
    checked_files(kind, source := pinned(run))
    with using_modules(modules_of(source)):
        return pkgutil.resolve_name(kind.load_model)(source)


def load_export_folder(folder: Store) -> Any:
    label = read_label(folder)
    kind = find_kind(label["kind"])[0]
    if kind.load_export is None:
        raise InputError(f"Raykiln does not read the exports of {kind.name} back. Load the run instead.")
    require_whole_export(folder)
    with using_modules(folder.read(CODE_FILE) if folder.exists(CODE_FILE) else None):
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
    return zip_if_any(files)


def using_modules(code: bytes | None) -> contextlib.AbstractContextManager[object]:
    """Settings that are read inside this block name these modules."""
    return naming_copies_in(unpacked(code)) if code else contextlib.nullcontext()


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


def copy_model(run: RunFolder, copy: RunFolder) -> None:
    """As much of a finished run's folder as it takes to load the model, with checksums even if the run has none."""
    files = checked_files(load_kind(run.record().entry), run)
    model_folder(copy).copy_from(files)
    seal_model(copy)
    withheld = Withheld.of(run) if run.store.exists(JOB_FILE) else Withheld({})
    copy.write_record(withheld.from_record(run.record()))
    if modules_of(run):
        copy.control.copy_from(run.control, [CODE_FILE])

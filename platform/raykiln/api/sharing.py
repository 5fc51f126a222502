"""Hand a run to a colleague as one file, and take one in."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from raykiln.api.jobs import log_notice
from raykiln.api.runs import Run, open_run
from raykiln.client.packing import write_archive
from raykiln.client.submission import Notify
from raykiln.client.unpacking import unpack_into
from raykiln.errors import InputError, RaykilnError
from raykiln.outputs import new_file
from raykiln.runs.archive import ArchiveReader
from raykiln.runs.folder import CODE_FILE
from raykiln.runs.lookup import PathLike, open_storage
from raykiln.storage.store import Store, naming_refusals, open_store
from raykiln.terminal import command


def pack(
    run: Run | PathLike,
    output: PathLike | None = None,
    *,
    all_checkpoints: bool = False,
    overwrite: bool = False,
    storage: PathLike | None = None,
    notify: Notify = log_notice,
) -> dict[str, Any]:
    """Write a run, with its trials and other children, into one zip file. The default is ID.raykiln.zip.

    Of each run's checkpoints it takes the newest and the best, unless `all_checkpoints` is set.
    """
    opened, warnings = open_run(run, storage=storage), list[str]()
    target = open_store(output or f"{opened.id}.raykiln.zip")
    with _writing(target, overwrite=overwrite) as path:
        runs = write_archive(path, opened.folder, all_checkpoints=all_checkpoints, warn=warnings.append).runs
        size = path.stat().st_size
    for warning in (warnings := list(dict.fromkeys(warnings))):
        notify(f"warning: {warning}")
    has_code = any(f"control/{CODE_FILE}" in each.files for each in runs.values())
    return {"file": str(target), "bytes": size, "runs": list(runs), "code": has_code, "warnings": warnings}


@contextlib.contextmanager
def _writing(target: Store, *, overwrite: bool) -> Iterator[Path]:
    if not target.remote:
        with new_file(target.root, overwrite=overwrite) as path, naming_refusals(target.root.parent):
            yield path
        return
    if len(target.root.parts) < 3 or (target.parent.exists(target.name) and not overwrite):
        raise InputError(f"{target} exists. Give another name, or add --overwrite to replace a file.")
    with target.parent.writing(target.name) as path:
        yield path


def unpack(file: PathLike, *, sync: bool = True, storage: PathLike | None = None, notify: Notify = log_notice) -> Run:
    """Add the runs that `pack` wrote to the storage, and with `sync` to MLflow. It is safe to repeat.

    It runs none of the archive's code. Using the run's model does, as does a resume.
    """
    source = open_store(file)
    if not source.remote and os.path.isdir(source.root):
        raise InputError(f"{source} is a folder. Give the file that `raykiln pack` wrote, or zip this folder again.")
    if not source.parent.exists(source.name):
        raise InputError(f"There is no file {source}. Give the one that `raykiln pack` wrote.")
    with source.parent.reading(source.name) as path, contextlib.closing(ArchiveReader(path, str(source))) as archive:
        folder, new = unpack_into(open_storage(storage), archive)
    run = Run(folder)
    if not new:
        notify(f"Run {run.id} is there already, and is left as it is.")
    notify("A run can hold code, which using its model or resuming it runs. Do that only if you trust its sender.")
    if sync:
        try:
            run.sync()
        except RaykilnError as error:
            notify(f"warning: The run is unpacked, but not in MLflow until `{command('sync', run.reference)}`. {error}")
    return run.refresh()

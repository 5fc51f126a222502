"""Settings that name a trained model (a run, a folder, a registered model or a hub id), or a run to wait for.

This imports nothing heavy.
"""

import contextlib
import os
import re
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from raykiln.errors import InputError
from raykiln.runs.folder import CODE_FILE, RECORD_FILE, RunFolder
from raykiln.runs.lease import numbered_files
from raykiln.runs.lookup import PathLike, find_run, open_storage
from raykiln.runs.record import Record
from raykiln.runs.trained import (
    LABEL_FILE,
    WEIGHTS_FILE,
    damaged_files,
    has_finished,
    model_folder,
    read_label,
    require_checkpoint,
    require_whole_export,
    run_with_model,
)
from raykiln.spec.files import NamesModel, blaming, models_in
from raykiln.spec.job import Job
from raykiln.spec.values import NamesFiles, absolute_path, as_text
from raykiln.storage.hub import HUB_ID
from raykiln.storage.store import Store, open_store

RUN_IN_REGISTERED = "artifacts/run"
"""Where a registered model, as MLflow keeps it, has its copy of the run."""
MODEL_ENDINGS = (".safetensors", ".json", ".jinja", ".txt", ".model")
"""Of the files that make up a model in Hugging Face's format. None of them is code or a pickle."""

_CONFIG_FILE, _MORE_TEMPLATES = "config.json", "additional_chat_templates"
_PROGRESS = "control/progress"
_USABLE = ("succeeded", "stopped")
_REGISTERED = re.compile(r"models:/(?P<name>\w[\w\-. ]*?)(@(?P<alias>[\w-]+)|/(?P<number>\d{1,9})|[/@]latest)")
_storage: ContextVar[PathLike | None] = ContextVar("storage", default=None)
_find_job: ContextVar[Callable[[str], str | None]] = ContextVar("find_job", default=lambda text: None)


def is_registered(text: str) -> bool:
    return text.startswith("models:")


def is_hub_id(location: str) -> bool:
    return "://" not in location and not os.path.isabs(location) and not is_registered(location)


def parse_registered(text: str) -> tuple[str, str | None, int | None]:
    """The name, and the alias or the version's number. With neither, the newest is meant."""
    if not (found := _REGISTERED.fullmatch(text)):
        raise InputError(f"{text!r} names no version. Write models:/NAME@alias, models:/NAME/3 or models:/NAME/latest.")
    alias = None if found["alias"] == "latest" else found["alias"]
    return found["name"], alias, None if found["number"] is None else int(found["number"])


def run_in(folder: Store) -> RunFolder | None:
    """The run that the folder is, or that a downloaded registered model holds."""
    return next((RunFolder(each) for each in (folder, folder / RUN_IN_REGISTERED) if each.exists(RECORD_FILE)), None)


def run_at(location: str) -> RunFolder | None:
    return None if is_registered(location) or is_hub_id(location) else run_in(open_store(location))


@contextlib.contextmanager
def naming_runs_in(storage: PathLike | None) -> Iterator[None]:
    """In the settings that are read inside this block, a run's id or name is one of this storage."""
    token = _storage.set(storage)
    try:
        yield
    finally:
        _storage.reset(token)


@contextlib.contextmanager
def naming_jobs(find_job: Callable[[str], str | None]) -> Iterator[None]:
    """Inside this block a pipeline's jobs come before all else. `find_job` gives the folder of that job's run."""
    token = _find_job.set(find_job)
    try:
        yield
    finally:
        _find_job.reset(token)


def locate_run(text: str) -> str:
    """The full path or address of a run in `after`. A stored job has those already, and its runs may be gone."""
    if job := _find_job.get()(text):
        return job
    if "://" in text or os.path.isabs(text):
        return str(open_store(text))
    if (folder := Store(absolute_path(text))).exists(RECORD_FILE):
        return str(folder)
    try:
        return str(find_run(text, open_storage(_storage.get())).store)
    except InputError:
        with contextlib.suppress(InputError):
            return str(find_run(text, open_storage()).store)
        raise


def locate_model(text: str, storage: PathLike | None = None) -> str:
    """A folder's full path or address if `text` names one or a run. Else the registered model or hub id that it is."""
    if is_registered(text):
        parse_registered(text)
        return text
    if "://" in text:
        return str(find_run(text, open_storage(storage)).store if text.startswith("http") else open_store(text))
    folder = Store(absolute_path(text))
    if folder.exists(_CONFIG_FILE) or folder.exists(LABEL_FILE):
        return str(folder)
    if run := run_in(folder):
        return str(run.store)
    # A name that is no run of --storage is looked for in the default one too.
    for place in () if os.path.isabs(text) else dict.fromkeys([storage, None]):
        with contextlib.suppress(InputError):
            return str(find_run(text, open_storage(place)).store)
    return text if HUB_ID.fullmatch(text) and not os.path.isdir(folder.root) else str(folder)


def is_ready(location: str) -> bool:
    """Whether the model can be opened now, with no network and no wait. A kind's `check` opens no other."""
    if is_registered(location) or is_hub_id(location):
        return False
    return not (run := run_at(location)) or run.state().status in _USABLE


def runs_after(job: Job) -> dict[str, str]:
    """Where each run in `after` is, by its dotted key."""
    return {f"after.{index}" if len(job.after) > 1 else "after": each for index, each in enumerate(job.after)}


def awaited_folders(job: Job) -> list[RunFolder]:
    """The runs that the job names, as a model or in `after`, and that are queued or running.

    One that is gone or damaged is not among them: the job's driver reports it.
    """
    found = []
    for location in dict.fromkeys([*models_in(job).values(), *job.after]):
        with contextlib.suppress(InputError):
            found += [run] if (run := run_at(location)) and run.state().active else []
    return found


def awaited_runs(job: Job) -> list[Record]:
    """Those that a new run of this job would wait for. It refuses a job that could only fail for one that it names."""
    for key, location in models_in(job).items():
        with blaming(key):
            if run := run_at(location):
                require_not_failed(run.state())
    for key, location in runs_after(job).items():
        with blaming(key):
            require_not_cut_short(require_run(location).state())
    return [run.state() for run in awaited_folders(job)]


def require_run(location: str) -> RunFolder:
    if (run := run_at(location)) is None:
        advice = "Name one in a storage that the cluster reads, or go on without it: after=null."
        raise InputError(f"there is no run at {location}. {advice}")
    return run


def require_not_cut_short(record: Record) -> None:
    """For a run in `after`."""
    if record.status in ("failed", "stopped"):
        how = "failed:" if record.status == "failed" else "stopped before its end, as"
        advice = "Resume it first, or go on without it: after=null."
        raise InputError(f"run {record.id} {how} {(record.reason or '').rstrip('.')}. {advice}")


def require_not_failed(record: Record) -> None:
    if record.status == "failed":
        advice = "Resume it first. To take its model as it is, export it and name the export."
        raise InputError(f"run {record.id} failed: {(record.reason or '').rstrip('.')}. {advice}")


def names_in_folder(folder: Store) -> list[str]:
    """The files of an export, or of a model in Hugging Face's format, without whatever else lies there."""
    names = {name for name in folder.names() if name.endswith(MODEL_ENDINGS)}
    names |= {f"{_MORE_TEMPLATES}/{name}" for name in (folder / _MORE_TEMPLATES).names()}
    if folder.exists(LABEL_FILE):
        names |= read_label(folder).get("checksums", {}).keys() & folder.files().keys()
    if not {_CONFIG_FILE, LABEL_FILE} & names:
        advice = "Give a model's folder, a run, models:/NAME@alias or a hub id."
        raise InputError(f"{folder} has no {_CONFIG_FILE}, and is no run and no export. {advice}")
    return sorted(names)


def names_in_run(run: RunFolder) -> list[str]:
    """What it takes to open its model in another place, where damaged weights could not be rebuilt."""
    model = model_folder(run)
    if damaged := damaged_files(model):
        advice = f"`raykiln export {run.store} DIR` rebuilds what it can from the last checkpoint."
        raise InputError(f"{model / damaged[0]} is damaged or gone. {advice}")
    parts = [model]
    if not (has_finished(run) or model.exists(WEIGHTS_FILE)):
        parts.append(require_checkpoint(run).store)
    names = [RECORD_FILE, *[f"control/{CODE_FILE}"] * run.control.exists(CODE_FILE), *names_of_progress(run)]
    return names + [str((part / name).root.relative_to(run.store.root)) for part in parts for name in part.files()]


def names_of_progress(run: RunFolder) -> list[str]:
    """With these files, a copy of the run still says which step its model is from."""
    return [f"{_PROGRESS}/{name}" for name in numbered_files(run.store / _PROGRESS)[-1:]]


def files_of_model(location: str) -> list[Path]:
    if (named := run_at(location)) is None:
        require_whole_export(folder := Store(Path(location)))
        return [folder.path(name) for name in names_in_folder(folder)]
    if named.state().status not in _USABLE:
        return []  # The driver waits for it, or says why it failed.
    run = run_with_model(named)
    return list(dict.fromkeys([*map(run.store.path, names_in_run(run)), named.store.path(RECORD_FILE)]))


def _located(value: Any) -> Any:
    text = as_text(value)
    try:
        if not (isinstance(text, str) and text):
            return text
        return _find_job.get()(text) or locate_model(text, _storage.get())
    except InputError as error:
        raise ValueError(str(error)) from None


ModelRef = Annotated[str, Field(min_length=1), BeforeValidator(_located), NamesFiles.PATH, NamesModel(files_of_model)]
"""In `preflight` and `run` it is a folder that the nodes can read, or a hub id with its commit."""

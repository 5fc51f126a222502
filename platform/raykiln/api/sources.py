"""What `run`, `submit`, `check` and `tune` take: a job, a pipeline, or a run whose job starts anew."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import replace

from raykiln.api.runs import Run, open_run
from raykiln.checks.job import JobSource, LoadedJob, load_new, read_job
from raykiln.checks.pipeline import LoadedPipeline, load_pipeline
from raykiln.checks.resuming import some_of
from raykiln.client.bundle import data_from_run, own_code_of
from raykiln.client.repeating import stored_files
from raykiln.client.resuming import code_changes
from raykiln.client.submission import Notify
from raykiln.errors import InputError
from raykiln.runs.folder import JOB_FILE
from raykiln.runs.lookup import PathLike
from raykiln.runs.stored_code import FOLDER, top_names, zip_if_any
from raykiln.spec.overrides import Overrides
from raykiln.spec.pipeline import is_pipeline
from raykiln.storage.store import open_store
from raykiln.terminal import command


def load_source(
    source: JobSource | Run, overrides: Overrides, storage: PathLike | None, notify: Notify
) -> LoadedJob | LoadedPipeline:
    if not isinstance(source, Run) and (isinstance(source, Mapping) or _is_file(os.fspath(source))):
        document = read_job(source)
        return (load_pipeline if is_pipeline(document) else load_new)(document, overrides, storage)
    try:
        run = open_run(source, storage=storage)
    except InputError as error:
        raise InputError(f"There is no job file {source}. {error}") from None
    document = read_job(str(run.folder.store / JOB_FILE))
    if any(each.started_at for each in run.record.attempts):
        document.values.pop("after", None)  # That wait is over, and those runs may have been removed.
    loaded = replace(load_new(document, overrides, storage), repeats=run.folder)
    for line in _what_it_takes(run, loaded):
        notify(line)
    return loaded


def _is_file(text: str) -> bool:
    """Also a pipe, and what is plainly meant as a job file, whose reader says that it is missing."""
    if text.lower().endswith((".yaml", ".yml", ".json")):
        return True
    if text.startswith("s3://"):
        return (place := open_store(text)).parent.exists(place.name) and not place.names()
    return os.path.lexists(text) and not os.path.isdir(text)


def _what_it_takes(run: Run, loaded: LoadedJob) -> Iterator[str]:
    yield f"This is the job of run {run.id} ({run.name}), from its start."
    if origin := run.record.forked_from:
        yield f"That run began at a checkpoint. To do the same, add --from {origin.run} --from-step {origin.step}."
    if stored := zip_if_any(files := stored_files(loaded)):
        names = top_names({name.removeprefix(FOLDER): content for name, content in files.items()})
        yield f"It uses the code that the run stored: {some_of(sorted(names))}."
        if changes := code_changes(stored, own_code_of(replace(loaded, repeats=None), stored)):
            today = command("run", str(run.folder.store / JOB_FILE))
            yield f"Your code has changed since: {some_of(changes)}. To take it as it is now, use `{today}`."
    if stand_in := data_from_run(loaded):
        yield (
            f"It uses the run's staged copy of {some_of(stand_in.settings)}, as this machine lacks files of that. "
            "The job is checked against its data when it starts."
        )

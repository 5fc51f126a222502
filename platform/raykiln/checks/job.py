"""From a job file to a checked job."""

import contextlib
import copy
import hashlib
import os
import pkgutil
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from raykiln.errors import InputError, Problem
from raykiln.plugins.interface import Kind, Prepared, find_kind
from raykiln.runs.folder import RunFolder
from raykiln.runs.lookup import PathLike
from raykiln.runs.references import locate_run, naming_runs_in
from raykiln.spec.document import MAX_BYTES, Document, locate, parse_document, read_document
from raykiln.spec.files import blaming, models_in
from raykiln.spec.job import Job
from raykiln.spec.overrides import Overrides, apply_overrides
from raykiln.spec.pipeline import JOBS, is_pipeline
from raykiln.spec.secrets import written_secrets
from raykiln.spec.validation import validate
from raykiln.spec.values import as_list, as_text
from raykiln.storage.store import Store, open_store, remembered_digest

JobSource = str | os.PathLike[str] | Mapping[str, Any]
"""A job file's path, or its content as a mapping."""


@dataclass(frozen=True)
class LoadedJob:
    job: Job
    kind: Kind
    entry: str
    places: dict[str, str]
    repeats: RunFolder | None = None
    """The run whose job this is, if it is started anew with that run's code."""

    def refuse(self, problems: Sequence[Problem]) -> None:
        """Raise them, if there are any, each with its file and line."""
        if problems:
            raise locate(InputError(*problems), self.places)


@contextlib.contextmanager
def located(places: Mapping[str, str]) -> Iterator[None]:
    """Add the file and line to the input errors that the block raises."""
    try:
        yield
    except InputError as error:
        raise locate(error, places) from None


def load_job(source: JobSource, overrides: Overrides = (), storage: PathLike | None = None) -> LoadedJob:
    """`storage` has the runs that the job names as its models."""
    return load_new(read_job(source), overrides, storage)


def read_job(source: JobSource) -> Document:
    if isinstance(source, Mapping):
        return Document(copy.deepcopy(dict(source)))
    document = _read_stored(open_store(source)) if "://" in os.fspath(source) else read_document(Path(source))
    document.values.setdefault("name", Path(source).stem[:200])
    return document


def load_new(document: Document, overrides: Overrides = (), storage: PathLike | None = None) -> LoadedJob:
    """A job that a user hands in, as opposed to one that a run has stored."""
    if is_pipeline(document):
        message = "makes this a pipeline, which only `run`, `submit` and `check` take. Give a file of one job."
        raise locate(InputError.at(JOBS, message), document.places)
    with naming_runs_in(storage):
        loaded = load_document(document, overrides)
    loaded.refuse(written_secrets(loaded.job.values()))
    return loaded


def _read_stored(file: Store) -> Document:
    try:
        return parse_document(file.parent.read(file.name, 0, MAX_BYTES + 1), str(file), Path.cwd())
    except FileNotFoundError:
        raise InputError(f"There is no job file at {file}. Check the address.") from None


def load_document(document: Document, overrides: Overrides = ()) -> LoadedJob:
    apply_overrides(document, overrides)
    with located(document.places):
        kind, entry = find_kind(document.values.get("kind"))
        if isinstance(after := as_list(document.values.get("after")), list | tuple):
            document.values["after"] = [
                _located_run(each, "after" + f".{index}" * (len(after) > 1)) for index, each in enumerate(after)
            ]
    return LoadedJob(validate(document, kind.job), kind, entry, document.places)


def _located_run(value: Any, key: str) -> Any:
    """The type of `after` cannot do this, as a model's does: the settings of all jobs lie in a layer below runs."""
    with blaming(key):
        return locate_run(text) if isinstance(text := as_text(value), str) and text else value


def submitted_job(folder: RunFolder) -> Job:
    """A run's job as it was last submitted, even if its `job.yaml` has been edited since."""
    values = folder.resolved_job()
    return load_document(Document(values) if values else folder.job_document()).job


def preflight(kind: Kind, job: Job, workers: int, cache: Store, begun_on: str | None = None) -> Prepared:
    """The quick check, on this machine's view of the files, and then the kind's own preflight.

    `begun_on` is the fingerprint of the data that the run has worked on so far.
    """
    prepared = Prepared(kind.check(job, workers))
    if begun_on and kind.preflight_as_begun:
        prepared = pkgutil.resolve_name(kind.preflight_as_begun)(job, workers, cache, begun_on)
    elif kind.preflight:
        prepared = pkgutil.resolve_name(kind.preflight)(job, workers, cache)
    models = models_in(job).values()  # The run's `inputs` hold it to those.
    if prepared.fingerprint is None and (files := {k: v for k, v in job.local_files().items() if k not in models}):
        # A kind that says nothing of its data is held to the files that its settings name.
        parts = {str(path): remembered_digest(path) for paths in files.values() for path in paths}
        return replace(prepared, fingerprint=hashlib.sha256(" ".join(parts.values()).encode()).hexdigest(), parts=parts)
    return prepared

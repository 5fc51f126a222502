"""Which of a run's files MLflow gets, each by its path there and a function that reads it."""

import functools
import json
from collections.abc import Callable, Iterator

from raykiln.runs.folder import JOB_FILE, RECORD_FILE, RunFolder
from raykiln.runs.job_file import shareable_text
from raykiln.runs.journal import Entry
from raykiln.runs.logs import read_tail
from raykiln.runs.record import Record
from raykiln.tracking.contents import valid_name
from raykiln.tracking.withheld import Withheld

Artifacts = Iterator[tuple[str, Callable[[], bytes]]]

LOG_FILE = "log.txt"
_LOG_BYTES = 1 << 18
_BEST_JOB_FILE = "best.yaml"


def job_file(folder: RunFolder) -> Artifacts:
    yield JOB_FILE, lambda: shareable_text(folder.store.read(JOB_FILE)).encode()


def logged_files(folder: RunFolder, record: Record, entry: Entry, withheld: Withheld) -> Artifacts:
    for name, text in entry.texts.items():
        yield f"{valid_name(name)}/step-{entry.step:07}.txt", withheld.from_text(text).encode
    for path in filter(folder.artifacts.exists, entry.files):
        if not (record.sweep and path == _BEST_JOB_FILE):  # It holds the variables' values.
            yield path, functools.partial(folder.artifacts.read, path)


def final_files(folder: RunFolder, record: Record) -> Artifacts:
    """The record, and the reports that the kind left beside its model, such as `evaluation.json`."""
    for name in folder.artifacts.names():
        if name.endswith(".json"):
            yield name, functools.partial(folder.artifacts.read, name)
    if record.sweep and (best := (record.result or {}).get("best")) and folder.beside(best).store.exists(JOB_FILE):
        yield _BEST_JOB_FILE, lambda: shareable_text(folder.beside(best).store.read(JOB_FILE)).encode()
    yield RECORD_FILE, json.dumps(record.model_dump(mode="json"), indent=2).encode


def end_of_log(folder: RunFolder, withheld: Withheld) -> Artifacts:
    yield LOG_FILE, lambda: withheld.from_log(read_tail(folder.logs, _LOG_BYTES)).encode()

"""Which of a run's files MLflow gets, and their upload. One that is refused holds up no other."""

import functools
import json
import posixpath
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from raykiln.runs.folder import JOB_FILE, RECORD_FILE, RunFolder
from raykiln.runs.job_file import shareable_text
from raykiln.runs.journal import Entry
from raykiln.runs.logs import read_tail
from raykiln.runs.record import Record
from raykiln.storage.store import Store
from raykiln.tracking.contents import Withheld, valid_name
from raykiln.tracking.server import Fault, NoAnswer, Server, fault_of

Source = Callable[[], bytes] | Store
"""A file that may not fit in memory is given by its place."""
Artifacts = Iterator[tuple[str, Source]]

LOG_FILE = "log.txt"
_LOG_BYTES = 1 << 18
_BEST_JOB_FILE = "best.yaml"
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 3.0, 300.0


def job_file(folder: RunFolder) -> Artifacts:
    yield JOB_FILE, lambda: shareable_text(folder.store.read(JOB_FILE)).encode()


def logged_files(folder: RunFolder, record: Record, entry: Entry, withheld: Withheld) -> Artifacts:
    for name, text in entry.texts.items():
        yield f"{valid_name(name)}/step-{entry.step:07}.txt", withheld.from_text(text).encode
    for path in filter(folder.artifacts.exists, entry.files):
        if not (record.sweep and path == _BEST_JOB_FILE):  # It holds the variables' values.
            yield path, functools.partial(folder.artifacts.read, path)


def final_files(folder: RunFolder, record: Record) -> Artifacts:
    """The record, a script's outputs, and the reports beside the kind's model, such as `evaluation.json`."""
    reports = [name for name in folder.artifacts.names() if name.endswith((".json", ".html"))]
    for name in folder.outputs.files():
        is_taken = name.partition("/")[0] in (JOB_FILE, RECORD_FILE, LOG_FILE, *reports)
        yield f"{folder.outputs.name}/{name}" if is_taken else name, folder.outputs / name
    for name in reports:
        yield name, functools.partial(folder.artifacts.read, name)
    if record.sweep and (best := (record.result or {}).get("best")) and folder.beside(best).store.exists(JOB_FILE):
        yield _BEST_JOB_FILE, lambda: shareable_text(folder.beside(best).store.read(JOB_FILE)).encode()
    yield RECORD_FILE, json.dumps(record.model_dump(mode="json"), indent=2).encode


def end_of_log(folder: RunFolder, withheld: Withheld) -> Artifacts:
    yield LOG_FILE, lambda: withheld.from_log(read_tail(folder.logs, _LOG_BYTES)).encode()


class Uploads:
    """One thread may add while another sends."""

    def __init__(self, server: Server, run_id: str) -> None:
        self._server, self._run_id = server, run_id
        self._pending: dict[str, Source] = {}
        self._refused: set[str] = set()
        self._logged_once: dict[str, bool] = {}
        self._sizes_there: dict[str, dict[str, int]] = {}
        """By folder, as they were before the first upload to it."""
        self._last_refusal: tuple[str, Fault] | None = None
        self._lock = threading.Lock()
        self._pause, self._retry_at = _FIRST_PAUSE_SECONDS, 0.0

    def add(self, path: str, read: Source, *, logged: bool = False) -> None:
        """Each mirror reads the journal from its start, so a file that was `logged` once may be in MLflow already."""
        with self._lock:
            self._logged_once[path] = logged and path not in self._logged_once
            self._forget(path)
            self._pending[path] = read

    @property
    def left(self) -> int:
        return len(self._pending)

    @property
    def untried(self) -> int:
        with self._lock:
            return len(self._pending) - len(self._refused)

    def fault(self) -> Fault | None:
        with self._lock:
            if not self._last_refusal:
                return None
            path, fault = self._last_refusal
            more = len(self._pending) - 1
        names = f"{path} and {more:,} more were" if more > 0 else f"{path} was"
        return Fault(f"it has the metrics and the status, but {names} not uploaded: {fault.cause}", fault.fix)

    def retry_now(self) -> None:
        with self._lock:
            self._refused.clear()

    def send(self) -> None:
        """Try each artifact once, the newest first. Those that were refused wait for a pause, which grows."""
        if self._refused and time.monotonic() >= self._retry_at:
            self.retry_now()
            self._pause = min(2 * self._pause, _LONGEST_PAUSE_SECONDS)
        while found := self._next():
            path, read = found
            try:
                self._upload(path, read)
            except Fault as fault:
                self._note_refusal(path, fault)
            else:
                with self._lock:
                    if self._pending.get(path) is read:
                        self._forget(path)
                    if not self._pending:
                        self._last_refusal, self._pause = None, _FIRST_PAUSE_SECONDS

    def _next(self) -> tuple[str, Source] | None:
        with self._lock:
            return next((each for each in reversed(self._pending.items()) if each[0] not in self._refused), None)

    def _upload(self, path: str, read: Source) -> None:
        with self._server.client() as client, tempfile.TemporaryDirectory(prefix="raykiln-artifact-") as scratch:
            folder, name = posixpath.split(path)
            if isinstance(read, Store):
                with read.parent.reading(read.name) as file:
                    client.log_artifact(self._run_id, str(file), folder or None)
            else:
                size = (file := Path(scratch, name)).write_bytes(read())
                if not (self._logged_once[path] and self._size_there(client, path) == size):
                    client.log_artifact(self._run_id, str(file), folder or None)

    def _size_there(self, client: Any, path: str) -> int | None:
        if (folder := posixpath.dirname(path)) not in self._sizes_there:
            try:
                listed = client.list_artifacts(self._run_id, folder or None)
            except Exception as error:
                if isinstance(fault_of(error), NoAnswer):
                    raise
                listed = []  # A bucket may take files from those who may not list it.
            self._sizes_there[folder] = {each.path: each.file_size for each in listed}
        return self._sizes_there[folder].get(path)

    def _note_refusal(self, path: str, fault: Fault) -> None:
        with self._lock:
            if not self._refused:
                self._retry_at = time.monotonic() + self._pause
            self._last_refusal = path, fault
            # It goes to the back, so that one which always times out does not starve the others.
            self._pending = {path: self._pending[path]} | self._pending
            self._refused |= set(self._pending) if isinstance(fault, NoAnswer) else {path}

    def _forget(self, path: str) -> None:
        self._pending.pop(path, None)
        self._refused.discard(path)

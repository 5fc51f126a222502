"""What the result of a pipeline's job rests on. Its run's id follows from that, so a pipeline keeps no state."""

import contextlib
import hashlib
import json
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from raykiln.checks.job import LoadedJob
from raykiln.checks.resuming import some_of
from raykiln.client.bundle import jobs_in, own_code_of
from raykiln.client.submission import Notify
from raykiln.driver.registered import fetch_registered
from raykiln.errors import InputError
from raykiln.plugins.interface import is_under
from raykiln.runs.folder import RunFolder
from raykiln.runs.pins import with_pins
from raykiln.runs.references import is_hub_id, is_registered, names_in_folder, parse_registered, run_at
from raykiln.runs.staged import AT_ONCE
from raykiln.runs.stored_code import FOLDER, unzip
from raykiln.spec.files import blaming, models_in
from raykiln.spec.job import flatten
from raykiln.storage.home import home
from raykiln.storage.outages import side_by_side
from raykiln.storage.store import Store, open_store, remembered_digest

_NOTE_FILE = "fingerprint.json"
"""In a run's `control`. It serves only to say what has changed."""
_LABELS = ("name", "experiment")
_DIGITS = 10


@dataclass(frozen=True)
class Fingerprint:
    job: str
    """Its name in the pipeline."""
    parts: dict[str, str]
    """A digest of each thing that the result rests on, under the words for it."""

    @classmethod
    def of(cls, job: str, loaded: LoadedJob, runs: Mapping[str, str], notify: Notify) -> "Fingerprint":
        """`runs` has the folders of the pipeline's jobs that it names."""
        code, job_at = dict(_code(loaded)), {location: name for name, location in runs.items()}
        parts = [
            *_settings(loaded, job_at, bool(code)),
            *code.items(),
            *_data(loaded),
            *_inputs(loaded, job_at, notify),
        ]
        return cls(job, {words: _digest(value) for words, value in parts})

    @property
    def run_id(self) -> str:
        return f"{self._prefix}-{_digest([self.job, self.parts])[:_DIGITS]}"

    @property
    def _prefix(self) -> str:
        return re.sub(r"[^a-z0-9]+", "-", self.job.lower())[:24].strip("-") or "job"

    def note_in(self, folder: RunFolder, pipeline: str) -> None:
        folder.control.write_json(_NOTE_FILE, {"pipeline": pipeline, "job": self.job, "parts": self.parts})

    def why_new(self, storage: Store, pipeline: str) -> str:
        """What has changed since this job's newest run."""
        earlier, own_id = [], re.compile(rf"{self._prefix}-[0-9a-f]{{{_DIGITS}}}")
        for folder in (RunFolder(storage / name) for name in filter(own_id.fullmatch, storage.names())):
            with contextlib.suppress(InputError, OSError):
                note = folder.control.read_note(_NOTE_FILE, dict) or {}
                if (note.get("pipeline"), note.get("job")) == (pipeline, self.job):
                    earlier.append((folder.record().created_at, folder.store.name, note.get("parts", {})))
        if not earlier:
            return "it has no run yet"
        _, run_id, before = max(earlier)
        changed = [words for words in self.parts | before if self.parts.get(words) != before.get(words)]
        return f"{some_of(changed)} changed since run {run_id}"


def is_of_pipeline(folder: RunFolder) -> bool:
    return folder.control.exists(_NOTE_FILE)


def _settings(loaded: LoadedJob, job_at: Mapping[str, str], has_code: bool) -> Iterator[tuple[str, Any]]:
    """Those that a resume may change are left out, but for two sorts that a resume has other guards for, or none.

    The keys of `data` say how the files are read, and the user's own code may read any variable and package.
    """
    kept = ("data", "env.vars", "env.pip") if has_code else ("data",)
    for key, value in flatten(loaded.job.values()):
        if value is not None and (is_under(key, *kept) or not is_under(key, *_LABELS, *loaded.job.RESUMABLE)):
            yield key, job_at.get(value, value) if isinstance(value, str) else value


def _code(loaded: LoadedJob) -> Iterator[tuple[str, str]]:
    """A script's folder may hold the pipeline's own file, in which the other jobs change."""
    folder, own_file = loaded.job.travelling_folder(), os.path.realpath(loaded.places.get("", ""))
    for name, content in unzip(own_code_of(loaded, wanted=True)).items():
        in_folder = name.removeprefix(FOLDER)
        if not (folder and os.path.realpath(Path(folder.path, in_folder)) == own_file):
            yield f"the {'module' if name == in_folder else 'file'} {in_folder}", hashlib.sha256(content).hexdigest()


def _data(loaded: LoadedJob) -> Iterator[tuple[str, Any]]:
    files: dict[str, set[Path]] = {}
    for job in jobs_in(loaded):
        # A run counts by its id. It may have no model yet, and so no files.
        without_runs = with_pins(job, {key: "a run" for key, location in models_in(job).items() if run_at(location)})
        # With `stage_files: false` the files may be on the cluster alone.
        with contextlib.suppress(*[InputError] if job.stage_files is False else []):
            for text, paths in without_runs.local_files().items():
                files.setdefault(text, set()).update(paths)
    for text, found in files.items():
        digests = side_by_side(remembered_digest, paths := sorted(found), AT_ONCE)
        yield f"the data in {text}", dict(zip(map(str, paths), digests, strict=True))


def _inputs(loaded: LoadedJob, job_at: Mapping[str, str], notify: Notify) -> Iterator[tuple[str, Any]]:
    named = {each: key for job in jobs_in(loaded) for key, each in models_in(job).items()}
    for location, key in (dict.fromkeys(loaded.job.after, "after") | named).items():
        with blaming(key):
            words = f"the job {job_at[location]}" if location in job_at else location
            yield words, _version(location, location in loaded.job.after, notify)


def _version(location: str, to_its_end: bool, notify: Notify) -> Any:
    """A run has the same one before and after it finishes. A folder on this machine is among the data."""
    if is_registered(location):
        has_number = parse_registered(location)[2] is not None
        return location if has_number else fetch_registered(location, Store(home() / "cache"), notify)[0]
    if run := run_at(location):
        record = run.state()
        taken_as_it_is = record.status == "stopped" and not to_its_end
        return [record.id, record.created_at, run.checkpoints.last_step() if taken_as_it_is else None]
    if not is_hub_id(location) and (folder := open_store(location)).remote:
        return {name: folder.version(name) for name in names_in_folder(folder)}
    return None


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()

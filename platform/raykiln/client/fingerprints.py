"""What the result of a pipeline's job rests on. Its run's id follows from that, so a pipeline keeps no state."""

import contextlib
import glob
import hashlib
import json
import os
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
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
from raykiln.spec.values import EXAMPLE_PREFIX, EXAMPLES
from raykiln.storage.home import home
from raykiln.storage.outages import side_by_side
from raykiln.storage.store import Store, open_store, remembered_digest
from raykiln.tracking.contents import map_texts

_NOTE_FILE = "fingerprint.json"
"""In a run's `control`. It serves only to say what has changed."""
_LABELS = ("name", "experiment")
_WORKERS = "resources.workers"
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
        files, modules = _files(loaded), {path for each in jobs_in(loaded) for path in each.import_paths()}
        # Only a path whose content counts may move. A model may not: a run that is built on it reads it there.
        models = {location for each in jobs_in(loaded) for location in models_in(each).values()}
        names = job_at | {text: _portable(text, loaded) for text in {*files, *(modules if code else ())} - models}
        parts = [
            *_settings(loaded, lambda text: names.get(text, text), bool(code or modules)),
            *code.items(),
            *_data(loaded, files),
            *_inputs(loaded, job_at, notify),
        ]
        return cls(job, {words: _digest(value) for words, value in parts})

    def in_own_folder(self, loaded: LoadedJob) -> "Fingerprint":
        """That of a run which no other copy of the project shares."""
        return replace(self, parts=self.parts | {"the pipeline's folder": _digest(_project_folder(loaded))})

    def with_one_worker(self) -> "Fingerprint":
        """That of a run with --local, whatever its job asks for."""
        return replace(self, parts=self.parts | {_WORKERS: _digest(1)}) if _WORKERS in self.parts else self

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


def _settings(loaded: LoadedJob, named: Callable[[str], str], has_code: bool) -> Iterator[tuple[str, Any]]:
    """Most that a resume may change are left out. The user's own code may read any variable."""
    kept = (*loaded.job.DECISIVE, *["env.vars"] * has_code)
    for key, value in flatten(loaded.job.values()):
        if value is not None and (is_under(key, *kept) or not is_under(key, *_LABELS, *loaded.job.RESUMABLE)):
            yield key, map_texts(value, named)


def _project_folder(loaded: LoadedJob) -> str:
    return os.path.dirname(os.path.abspath(loaded.places[""])) if "" in loaded.places else os.getcwd()


def _portable(text: str, loaded: LoadedJob) -> str:
    """A path or a pattern as it reads in any copy of the project, with any installation of Raykiln."""
    for folder, prefix in ((str(EXAMPLES), EXAMPLE_PREFIX), (_project_folder(loaded), "./")):
        for spelled in (f"{folder}/", f"{glob.escape(folder)}/"):
            if f"{text}/".startswith(spelled):
                return prefix + text[len(spelled) :]
    return text


def _code(loaded: LoadedJob) -> Iterator[tuple[str, str]]:
    """A script's folder may hold the pipeline's own file, in which the other jobs change."""
    folder, own_file = loaded.job.travelling_folder(), os.path.realpath(loaded.places.get("", ""))
    for name, content in unzip(own_code_of(loaded, wanted=True)).items():
        in_folder = name.removeprefix(FOLDER)
        if not (folder and os.path.realpath(Path(folder.path, in_folder)) == own_file):
            yield f"the {'module' if name == in_folder else 'file'} {in_folder}", hashlib.sha256(content).hexdigest()


def _files(loaded: LoadedJob) -> dict[str, set[Path]]:
    files: dict[str, set[Path]] = {}
    for job in jobs_in(loaded):
        # A run counts by its id. It may have no model yet, and so no files.
        without_runs = with_pins(job, {key: "a run" for key, location in models_in(job).items() if run_at(location)})
        # With `stage_files: false` the files may be on the cluster alone.
        with contextlib.suppress(*[InputError] if job.stage_files is False else []):
            for text, paths in without_runs.local_files().items():
                files.setdefault(text, set()).update(paths)
    return files


def _data(loaded: LoadedJob, files: Mapping[str, set[Path]]) -> Iterator[tuple[str, Any]]:
    for text, found in files.items():
        digests = side_by_side(remembered_digest, paths := sorted(found), AT_ONCE)
        names = (_portable(str(path), loaded) for path in paths)
        yield f"the data in {_portable(text, loaded)}", dict(zip(names, digests, strict=True))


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

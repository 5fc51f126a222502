"""What a job that is started anew takes from its run: the stored code, and staged files that this machine lacks."""

import fnmatch
import os
from collections.abc import Iterable
from dataclasses import replace

from raykiln.checks.job import LoadedJob, submitted_job
from raykiln.errors import InputError
from raykiln.runs.folder import CODE_FILE, JOB_FILE
from raykiln.runs.staged import BLOBS, Manifest
from raykiln.runs.stored_code import FOLDER, is_intact, unzip
from raykiln.spec.files import map_paths
from raykiln.spec.imports import root_and_module, top_of
from raykiln.spec.job import Job
from raykiln.spec.values import NamesFiles
from raykiln.storage.store import Store, open_store
from raykiln.terminal import command


def stored_files(loaded: LoadedJob) -> dict[str, bytes]:
    """The run's code, without what an override has replaced with a module or a folder from another place."""
    if (run := loaded.repeats) is None:
        return {}
    code = run.control.read(CODE_FILE) if run.control.exists(CODE_FILE) else None
    if not is_intact(code, run.record()):
        advice = f"Restore it, or take your modules as they are now: `{command('run', str(run.store / JOB_FILE))}`."
        raise InputError(f"{run.control / CODE_FILE}, which holds the run's code, is damaged or gone. {advice}")
    before = submitted_job(run)
    replaced = {top for _, top in _modules_of(loaded.job) - _modules_of(before)}
    if getattr(before.travelling_folder(), "path", None) != getattr(loaded.job.travelling_folder(), "path", None):
        replaced.add(FOLDER.rstrip("/"))
    return {
        name: each for name, each in unzip(code).items() if name.partition("/")[0].removesuffix(".py") not in replaced
    }


def _modules_of(job: Job) -> set[tuple[object, str]]:
    return {(root_and_module(path)[0], top_of(path)) for path in job.import_paths()}


def staged_stand_in(manifest: Manifest | None, jobs: Iterable[Job]) -> Manifest | None:
    """The run's manifest, for those of its settings that the jobs still have, and of which a file is missing here."""
    if manifest is None:
        return None
    texts: set[str] = set()

    def note(text: str, form: NamesFiles) -> str:
        texts.add(text)
        return text

    for job in jobs:
        map_paths(job, note)
    missing = [path for path in (*manifest.digests, *manifest.links) if not os.path.exists(path)]
    lacking = [text for text in manifest.settings if text in texts and any(_names(text, path) for path in missing)]
    return replace(manifest, settings=lacking) if lacking else None


def _names(text: str, path: str) -> bool:
    """Whether a path, a folder or a pattern may stand for this file."""
    pattern = text.replace("**/", "*")
    return f"{path}/".startswith(f"{text}/") or any(fnmatch.fnmatch(path, each) for each in (pattern, f"{pattern}/*"))


def with_stand_in(own: Manifest | None, stand_in: Manifest, cache: Store) -> Manifest:
    """One manifest of the files that were staged now and those of the run. It has one cache."""
    if stand_in.cache != str(cache):
        blobs = cache / BLOBS
        blobs.copy_from(
            open_store(stand_in.cache) / BLOBS, {each for each in stand_in.digests.values() if not blobs.exists(each)}
        )
    own = own or Manifest(str(cache), [], {})
    settings = [*stand_in.settings, *own.settings]
    return Manifest(str(cache), settings, stand_in.digests | own.digests, stand_in.links | own.links)

"""What a job takes from the user's machine: data files and modules.

The run folder keeps track of both, so that a machine without them can resume the run.
"""

import contextlib
import os
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from raykiln.checks.job import LoadedJob
from raykiln.checks.resuming import some_of
from raykiln.checks.sweep import check_sweep, listed_jobs
from raykiln.client.code import Code, find_own_code
from raykiln.client.data import stage, unshared
from raykiln.errors import InputError
from raykiln.plugins.interface import Plan
from raykiln.runs.folder import CODE_FILE, RunFolder
from raykiln.runs.lookup import cache_for
from raykiln.runs.staged import MANIFEST_FILE, Manifest
from raykiln.runs.stored_code import NOT_A_ZIP, unzip, zip_if_any
from raykiln.spec.imports import is_here
from raykiln.spec.job import Job
from raykiln.storage.store import Store


@dataclass(frozen=True)
class Bundle:
    manifest: Manifest | None = None
    code: bytes | None = None

    @classmethod
    def kept_in(cls, folder: RunFolder) -> "Bundle":
        """A damaged list of staged files counts as none, so that they are staged again."""
        code = folder.control.read(CODE_FILE) if folder.control.exists(CODE_FILE) else None
        return cls(folder.control.read_note(MANIFEST_FILE, lambda values: Manifest(**values)), code)

    @classmethod
    def pack(cls, loaded: LoadedJob, storage: Store, elsewhere: bool, notify: Callable[[str], None]) -> "Bundle":
        """`elsewhere` says that the job may run on other machines."""
        wanted, jobs = loaded.job.stage_files, _jobs_in(loaded)
        files: dict[str, list[Path]] = {}
        if wanted is True or (wanted and elsewhere):
            files = {text: paths for job in jobs for text, paths in job.local_files().items()}
        staged = files if wanted is True else files and unshared(files, storage)
        code = _code_of(loaded)
        if code.left_out:
            notify(f"Not sent with the job, as git ignores them: {some_of(code.left_out)}.")
        return cls(stage(staged, cache_for(storage), notify) if staged else None, zip_if_any(code.files))

    def is_needed(self, loaded: LoadedJob, workers: int) -> bool:
        """The quick check, which a machine may fail for lack of what this bundle has."""
        try:
            check_here(loaded, workers)
            if self.manifest is None or loaded.job.stage_files is False:
                return False
            return not set(self.manifest.settings) <= {text for job in _jobs_in(loaded) for text in job.local_files()}
        except InputError:
            lacks_files = self.manifest and not all(map(os.path.exists, self.manifest.digests))
            if lacks_files or (self.code and not all(map(is_here, loaded.job.import_paths()))):
                return True
            raise

    def keep_in(self, folder: RunFolder) -> None:
        if self.manifest:
            folder.control.write_json(MANIFEST_FILE, asdict(self.manifest))
        elif folder.control.exists(MANIFEST_FILE):
            folder.control.remove(MANIFEST_FILE)
        if self.code:
            folder.control.write(CODE_FILE, self.code)


def own_code_of(loaded: LoadedJob, stored: bytes | None = None) -> bytes | None:
    """The user's modules as they are on this machine now. A file that git ignores stays only if the run has it."""
    code, kept = _code_of(loaded), {}
    with contextlib.suppress(*NOT_A_ZIP):
        kept = {name: content for name, content in unzip(stored).items() if name in code.left_out}
    return zip_if_any(code.files | kept)


def what_travels(loaded: LoadedJob) -> dict[str, list[str]]:
    """For `check`. The data is copied only if the nodes may lack it."""
    code, jobs = _code_of(loaded), _jobs_in(loaded)
    data = {str(path) for job in jobs if job.stage_files for paths in job.local_files().values() for path in paths}
    return {
        "code": sorted(code.files),
        "left_out": sorted(code.left_out),
        "data": sorted(data),
        "secrets": list(loaded.job.env.secrets),
    }


def _code_of(loaded: LoadedJob) -> Code:
    return find_own_code(loaded.entry, (path for job in _jobs_in(loaded) for path in job.import_paths()))


def check_here(loaded: LoadedJob, workers: int) -> None:
    """The quick check. With `stage_files: false` the files may be on the cluster alone, where the driver checks."""
    kind, job = loaded.kind, loaded.job
    if job.stage_files is False:
        kind = replace(kind, check=lambda job, workers: Plan())
    if job.tune:
        check_sweep(kind, job)
    kind.check(job, workers)


def _jobs_in(loaded: LoadedJob) -> list[Job]:
    """A sweep's space may name files and modules too."""
    trials = listed_jobs(loaded.job) if loaded.job.tune else []
    return [loaded.job, *(job for _, job in trials)]

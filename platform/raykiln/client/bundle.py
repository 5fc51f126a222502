"""What a job takes from the user's machine: data files and modules.

The run folder keeps track of both, so that a machine without them can resume the run.
"""

import contextlib
import os
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from raykiln.checks.baselines import all_baselines
from raykiln.checks.job import LoadedJob
from raykiln.checks.resuming import some_of
from raykiln.checks.sweep import check_sweep, listed_jobs
from raykiln.client.code import Code, find_own_code
from raykiln.client.data import stage, unshared
from raykiln.client.folder import Contents, read_folder
from raykiln.client.repeating import staged_stand_in, stored_files, with_stand_in
from raykiln.errors import InputError
from raykiln.plugins.interface import Plan
from raykiln.plugins.models import unpacked
from raykiln.runs.folder import CODE_FILE, RunFolder
from raykiln.runs.lookup import cache_for
from raykiln.runs.needs import note_storage
from raykiln.runs.staged import MANIFEST_FILE, Manifest
from raykiln.runs.stored_code import FOLDER, NOT_A_ZIP, folder_in, module_names, top_names, unzip, zip_if_any
from raykiln.spec.imports import as_shipped, importing_afresh, is_here, top_of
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
    def pack(
        cls, loaded: LoadedJob, storage: Store, elsewhere: bool, notify: Callable[[str], None], with_code: bool = True
    ) -> "Bundle":
        """`elsewhere` says that the job may run on other machines."""
        code, folder = (_code_of(loaded), _folder_of(loaded)) if with_code else (Code(), Contents())
        if ignored := [*code.left_out, *folder.ignored]:
            notify(f"Not sent with the job, as git ignores them: {some_of(ignored)}.")
        if withheld := [*code.withheld, *folder.withheld]:
            notify(f"Not sent with the job, as they may hold secrets: {some_of(withheld)}.")
        wanted = loaded.job.stage_files
        files = _files_here(loaded) if wanted is True or (wanted and elsewhere) else {}
        staged = files if wanted is True else files and unshared(files, storage)
        manifest = stage(staged, cache_for(storage), notify) if staged else None
        if stand_in := data_from_run(loaded):
            manifest = with_stand_in(manifest, stand_in, cache_for(storage))
        return cls(manifest, zip_if_any(code.files | _as_stored(folder)))

    def is_needed(self, loaded: LoadedJob, workers: int) -> bool:
        """The quick check, which a machine may fail for lack of what this bundle has."""
        try:
            check_here(loaded, workers)
            if self.code and (folder := loaded.job.travelling_folder()) and not os.path.isdir(folder.path):
                return True
            if self.manifest is None or loaded.job.stage_files is False:
                return False
            return not set(self.manifest.settings) <= {text for job in jobs_in(loaded) for text in job.local_files()}
        except InputError:
            lacks_files = self.manifest and not all(map(os.path.exists, self.manifest.digests))
            if lacks_files or (self.code and not all(map(is_here, loaded.job.import_paths()))):
                return True
            raise

    def keep_in(self, folder: RunFolder) -> None:
        note_storage(folder.store.parent)
        if self.manifest:
            folder.control.write_json(MANIFEST_FILE, asdict(self.manifest))
        elif folder.control.exists(MANIFEST_FILE):
            folder.control.remove(MANIFEST_FILE)
        if self.code:
            folder.control.write(CODE_FILE, self.code)


def own_code_of(loaded: LoadedJob, stored: bytes | None = None, *, wanted: bool = False) -> bytes | None:
    """The user's modules as they are on this machine now. A file that git ignores stays only if the run has it.

    Unless it is `wanted`, a job's folder that cannot travel any more counts as absent, as the run has its own.
    """
    code, kept, folder = _code_of(loaded), {}, Contents()
    with contextlib.suppress(*[] if wanted else [InputError]):
        folder = _folder_of(loaded)
    with contextlib.suppress(*NOT_A_ZIP):
        kept = {name: content for name, content in unzip(stored).items() if name in code.left_out}
    return zip_if_any(code.files | kept | _as_stored(folder))


def what_travels(loaded: LoadedJob) -> dict[str, list[str]]:
    """For `check`. The data is copied only if the nodes may lack it."""
    code, folder = _code_of(loaded), _folder_of(loaded)
    data = {str(path) for paths in _files_here(loaded).values() for path in paths} if loaded.job.stage_files else ()
    return {
        "code": sorted([*code.files, *folder.files]),
        "left_out": sorted([*code.left_out, *folder.ignored]),
        **(
            {"withheld": sorted([*code.withheld, *folder.withheld])}
            if code.withheld or loaded.job.travelling_folder()
            else {}
        ),
        "data": sorted(data),
        "secrets": loaded.job.secret_names(),
    }


def data_from_run(loaded: LoadedJob) -> Manifest | None:
    """For a run's job that is started anew: that run's staged copy of the files that this machine lacks."""
    if loaded.repeats is None or loaded.job.stage_files is False:
        return None
    return staged_stand_in(Bundle.kept_in(loaded.repeats).manifest, jobs_in(loaded))


def _files_here(loaded: LoadedJob) -> dict[str, list[Path]]:
    files: dict[str, list[Path]] = {}
    lacking = stand_in.settings if (stand_in := data_from_run(loaded)) else []
    for job in jobs_in(loaded):
        with contextlib.suppress(*[InputError] if lacking else []):
            for text, paths in job.local_files().items():
                files[text] = list(dict.fromkeys([*files.get(text, ()), *paths]))
    return {text: paths for text, paths in files.items() if text not in lacking}


@contextlib.contextmanager
def finding_stored_code(loaded: LoadedJob) -> Iterator[None]:
    """For the check of a run's job that is started anew, whose modules need not be on this machine."""
    code = zip_if_any(stored_files(loaded))
    with as_shipped(unpacked(code)) if code else contextlib.nullcontext():
        yield


def importing_own_code(loaded: LoadedJob) -> contextlib.AbstractContextManager[None]:
    """For a check that runs the user's modules in their own process. The kind's package stays as it was imported."""
    names = module_names(find_own_code(loaded.entry, _import_paths(loaded)).files)
    return importing_afresh(names - {top_of(loaded.entry)})


def _import_paths(loaded: LoadedJob) -> list[str]:
    return [path for job in jobs_in(loaded) for path in job.import_paths()]


def _code_of(loaded: LoadedJob) -> Code:
    stored = {name: content for name, content in stored_files(loaded).items() if not name.startswith(FOLDER)}
    paths = [path for path in _import_paths(loaded) if not stored or top_of(path) not in module_names(stored)]
    code = find_own_code(loaded.entry, paths, baseline_kinds(loaded).values())
    code = code.screened(_secrets_of(loaded.job)) if loaded.job.SCREENS_CODE else code
    tops = top_names(stored)
    own = {name: content for name, content in code.files.items() if name.partition("/")[0] not in tops}
    return replace(code, files=own | stored)


def _secrets_of(job: Job) -> list[str]:
    return [os.environ.get(name, "") for name in job.secret_names()]


def _folder_of(loaded: LoadedJob) -> Contents:
    if stored := folder_in(stored_files(loaded)):
        return Contents(stored)
    if not (others := list(filter(None, (job.travelling_folder() for job in jobs_in(loaded))))):
        return Contents()
    folder = others[0]
    if any(each.path != folder.path for each in others):
        raise InputError.at(f"tune.space.{folder.key}", "all trials share one. Start a run or a sweep for each.")
    needs = {name: key for each in others for name, key in each.needs.items()}
    without = [name for each in others for name in each.without]
    return read_folder(replace(folder, needs=needs, without=without), _secrets_of(loaded.job))


def _as_stored(folder: Contents) -> dict[str, bytes]:
    return {FOLDER + name: content for name, content in folder.files.items()}


def check_here(loaded: LoadedJob, workers: int) -> None:
    """The quick check. With `stage_files: false` the files may be on the cluster alone, where the driver checks."""
    kind, job = loaded.kind, loaded.job
    if elsewhere := job.stage_files is False or data_from_run(loaded):
        kind = replace(kind, check=lambda job, workers: Plan())
    with finding_stored_code(loaded):
        if job.tune:
            check_sweep(kind, job)
        kind.check(job, workers)
        for baseline in () if elsewhere else all_baselines(kind, job):
            baseline.kind.check(baseline.job, baseline.job.worker_counts()[-1])


def jobs_in(loaded: LoadedJob) -> list[Job]:
    """A sweep's space and a kind's baselines may name files and modules too."""
    own = _with_trials(loaded.job)
    return [*own, *(each.job for job in own for each in all_baselines(loaded.kind, job))]


def baseline_kinds(loaded: LoadedJob) -> dict[str, str]:
    """Their import paths, by name."""
    return {each.job.kind: each.entry for job in _with_trials(loaded.job) for each in all_baselines(loaded.kind, job)}


def _with_trials(job: Job) -> list[Job]:
    return [job, *(trial for _, trial in (listed_jobs(job) if job.tune else ()))]

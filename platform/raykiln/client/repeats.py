"""A run that `--id` finds stands for the job only if its settings, its data and its code are the same."""

import logging

from raykiln.checks.changes import changed_keys
from raykiln.checks.inputs import data_changes, some_of
from raykiln.checks.job import LoadedJob, located, submitted_job
from raykiln.client.bundle import Bundle, own_code_of
from raykiln.client.resumed_code import code_changes
from raykiln.errors import InputError, Problem
from raykiln.runs.folder import RunFolder
from raykiln.runs.lookup import cache_for
from raykiln.runs.stored_code import is_intact

logger = logging.getLogger(__name__)

_ADVICE = "Restore it, or give another --id."


def require_same_job(folder: RunFolder, loaded: LoadedJob) -> None:
    problems = [
        Problem(f"is {new}, and {old} in run {folder.store.name}. {_ADVICE}", key)
        for key, (old, new) in changed_keys(submitted_job(folder), loaded.job, loaded.job.RESUMABLE).items()
    ]
    with located(loaded.places):
        if problems:
            raise InputError(*problems)


def require_same_origin(folder: RunFolder, source: RunFolder | None, step: int | None) -> None:
    """For a job that was given `--from`. `source` is None if that names no one run for good, as a name does."""
    origin = folder.record().forked_from
    if origin is None or step not in (None, origin.step) or (source and source.record().id != origin.run):
        began = f"began from run {origin.run} at step {origin.step}" if origin else "did not begin from another run"
        raise InputError(f"Run {folder.store.name} {began}. Change --from to agree, or give another --id.")


def require_same_data_and_code(folder: RunFolder, loaded: LoadedJob) -> None:
    """Before a run's result is handed over as this job's. A run that is resumed checks its data itself."""
    record, stored = folder.record(), Bundle.kept_in(folder).code
    if is_intact(stored, record) and (changes := code_changes(stored, own_code_of(loaded, stored))):
        raise InputError(f"Your code has changed since run {record.id} began: {some_of(changes)}. {_ADVICE}")
    with located(loaded.places):
        try:
            changes_of_data = data_changes(folder, loaded.kind, cache_for(folder.store.parent))
        except InputError as error:
            if loaded.job.local_files():
                raise
            logger.warning("The data of run %s is not on this machine, and was not compared. %s", record.id, error)
            return
        if changes_of_data is not None:
            raise InputError.at("data", f"has changed since run {record.id} began{changes_of_data}. {_ADVICE}")

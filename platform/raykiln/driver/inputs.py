"""Wait for the runs that a job names, hold each of its models to one version, and bring it where the nodes read it."""

import contextlib
import functools
import hashlib
import json
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from raykiln.driver.record_writer import RecordWriter
from raykiln.driver.registered import fetch_registered
from raykiln.errors import InputError, Stopped
from raykiln.runs.folder import RunFolder
from raykiln.runs.pins import choose_pins, with_pins
from raykiln.runs.record import InputModel, Record
from raykiln.runs.references import (
    is_hub_id,
    is_registered,
    names_in_folder,
    names_in_run,
    require_not_cut_short,
    require_not_failed,
    require_run,
    run_at,
    runs_after,
)
from raykiln.runs.trained import (
    LABEL_FILE,
    Pinned,
    has_finished,
    model_folder,
    pinned,
    read_checksums,
    read_label,
    require_checkpoint,
    run_with_model,
    steps_of,
)
from raykiln.spec.files import blaming, models_in
from raykiln.spec.job import Job
from raykiln.storage.cache import cached
from raykiln.storage.hub import HubRepo
from raykiln.storage.store import Store, open_store

logger = logging.getLogger("raykiln.driver")

AnyJob = TypeVar("AnyJob", bound=Job)

_POLL_SECONDS, _BUCKET_POLL_SECONDS = 0.5, 5.0


def with_inputs(job: AnyJob, writer: RecordWriter, cache: Store, give_way: Callable[[], None]) -> AnyJob:
    """The job with each model where the nodes read it. The run's record says which they are."""
    wait_for_runs(job, writer, give_way)
    if not (named := models_in(job)):
        return job
    folder, settled, finder = writer.folder, writer.folder.settled(), _Finder(cache, writer.folder)
    before = {each.key: each for each in writer.record.inputs}
    writer.set(reason="fetching its models")
    # Only what can move is pinned. A finished run or a folder is held to its digest.
    moving = [key for key, location in named.items() if key in settled or _can_move(location)]
    pins = choose_pins(folder, job, {key: functools.partial(finder.pin, key, named[key]) for key in moving})
    inputs = [finder.find(key, each, pins.get(key, each), before.get(key)) for key, each in named.items()]
    for each in inputs:
        if folder.checkpoints.ever_saved() and before.get(each.key, each).digest != each.digest:
            advice = "Restore it, or start a new run."
            raise InputError.at(each.key, f"{each.model} is no longer the model that the run began with. {advice}")
    for key, value in pins.items():
        folder.settle(key, value)
    as_users = writer.staged.as_users if writer.staged else str
    recorded = [each.model_copy(update={"model": as_users(each.model)}) for each in inputs]
    writer.set(inputs=recorded, reason="checking the data")
    return with_pins(job, {each.key: each.location for each in inputs})


def with_todays_inputs(job: AnyJob, cache: Store) -> AnyJob:
    """For a check, which has no run and waits for none."""
    finder = _Finder(cache, None)
    found = (finder.find(key, each, finder.pin(key, each)) for key, each in models_in(job).items())
    return with_pins(job, {each.key: each.location for each in found})


def wait_for_runs(job: Job, writer: RecordWriter, give_way: Callable[[], None] = lambda: None) -> None:
    """Until those that the job names, as a model or in `after`, have ended. It fails once any has not finished.

    A run that waits holds no workers, and calls `give_way` to leave the queue, so it keeps no other run from starting.
    """
    awaited, waited_for = _named_runs(job, writer), set[str]()
    while awaited:
        records = {key: run.state() for key, run in awaited.items()}
        # The stop is read last, so that a run that is stopped before those it waits for does not fail.
        if writer.folder.stop_request():
            raise Stopped
        for key, record in records.items():
            with blaming(key):
                if key in runs_after(job):
                    require_not_cut_short(record)
                else:
                    _require_model(record, key in waited_for, writer)
        if not (awaited := {key: run for key, run in awaited.items() if records[key].active}):
            return
        if not waited_for:
            give_way()
        waited_for |= awaited.keys()
        going = list({records[key].id: records[key] for key in awaited}.values())
        reason = f"waiting for run {going[0].id} ({going[0].name})" + f" and {len(going) - 1} more" * (len(going) > 1)
        if reason != writer.record.reason:
            logger.info("Waiting for run %s to finish.", ", ".join(each.id for each in going))
            writer.set(reason=reason)
        time.sleep(_BUCKET_POLL_SECONDS if any(run.store.remote for run in awaited.values()) else _POLL_SECONDS)


def _named_runs(job: Job, writer: RecordWriter) -> dict[str, RunFolder]:
    record, settled = writer.record, writer.folder.settled()
    runs = {key: run for key, location in models_in(job).items() if key not in settled and (run := run_at(location))}
    # A run that has begun, or whose parent has, has done its waiting, and those runs may have been removed since.
    has_begun = record.parent or any(each.started_at for each in record.attempts)
    for key, location in runs_after(job).items():
        if not has_begun or run_at(location):
            with blaming(key):
                runs[key] = require_run(location)
    return runs


def _require_model(record: Record, waited: bool, writer: RecordWriter) -> None:
    require_not_failed(record)
    # A run that was already stopped when it was named was chosen as it is. This one was meant to finish.
    if record.status == "stopped" and (waited or record.driver_died or (record.ended_at or 0) > _submitted_at(writer)):
        advice = "Resume it and then this run. Or submit this job again, to take its model as it is."
        raise InputError(f"run {record.id} stopped before its end, as {record.reason}. {advice}")


def _submitted_at(writer: RecordWriter) -> float:
    """A trial or a baseline is made later than the job that the user submitted."""
    with contextlib.suppress(InputError, OSError):
        if parent := writer.record.parent:
            return writer.folder.beside(parent).record().created_at
    return writer.record.created_at


def _can_move(location: str) -> bool:
    return is_registered(location) or is_hub_id(location) or bool((run := run_at(location)) and not has_finished(run))


@dataclass(frozen=True)
class _Finder:
    cache: Store
    asker: RunFolder | None

    def pin(self, key: str, named: str) -> str:
        """What names today's version of it for good."""
        with blaming(key):
            if is_registered(named):
                return fetch_registered(named, self.cache, logger.info, self.asker)[0]
            if is_hub_id(named):
                return str(HubRepo.at(named, "model"))
            if (run := run_at(named)) is None or has_finished(run):
                return named
            # It may be resumed, and would then delete this checkpoint.
            names = names_in_run(run := pinned(run_with_model(run)))
            name = _digest([run.record().id, require_checkpoint(run).files])[:32]
            return str(cached(self.cache / "unfinished", name, lambda to: to.copy_from(run.store, names, link=True)))

    def find(self, key: str, named: str, pin: str, before: InputModel | None = None) -> InputModel:
        if is_hub_id(pin):
            return InputModel(key=key, model=pin, location=pin)
        if not is_registered(pin) and pin != named and run_at(pin) is None:
            pin = self.pin(key, named)  # The cache has lost its copy of an unfinished run.
        with blaming(key):
            if is_registered(pin):
                # A resume needs the registry only once the cache has lost its copy.
                kept = before and run_at(before.location)
                return _of_run(key, pin, kept or fetch_registered(pin, self.cache, logger.info, self.asker)[1])
            return _of_run(key, named, run) if (run := run_at(pin)) else _of_folder(key, open_store(pin))


def _of_run(key: str, model: str, run: RunFolder) -> InputModel:
    record, files = (run := pinned(run_with_model(run))).record(), model_folder(run)
    if isinstance(run, Pinned):
        checksums = dict(run.checkpoint.files)
    else:
        checksums = read_checksums(files) or {name: files.digest(name) for name in files.files()}
    facts = {"kind": record.kind, "run": record.id, "step": steps_of(run)["step"]}
    return InputModel(key=key, model=model, location=str(run.store), digest=_digest(checksums), **facts)


def _of_folder(key: str, folder: Store) -> InputModel:
    digests = {name: folder.digest(name) for name in names_in_folder(folder) if name != LABEL_FILE}
    label = read_label(folder) if folder.exists(LABEL_FILE) else {}
    facts = {name: label.get(name) for name in ("kind", "run", "step")}
    return InputModel(key=key, model=str(folder), location=str(folder), digest=_digest(digests), **facts)


def _digest(values: object) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()

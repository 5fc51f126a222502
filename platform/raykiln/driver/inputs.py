"""The models that a job names: wait for them, hold each to one version, and bring it where the nodes can read it."""

import contextlib
import functools
import hashlib
import json
import logging
import os
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, TypeVar

from raykiln.cluster.jobs_client import require_well_formed
from raykiln.driver.record_writer import RecordWriter
from raykiln.errors import InputError, Stopped
from raykiln.runs.folder import RunFolder
from raykiln.runs.pins import choose_pins, with_pins
from raykiln.runs.record import InputModel
from raykiln.runs.references import (
    RUN_IN_REGISTERED,
    is_hub_id,
    is_registered,
    names_in_folder,
    names_in_run,
    parse_registered,
    run_at,
)
from raykiln.runs.trained import (
    LABEL_FILE,
    has_finished,
    model_folder,
    pinned,
    read_checksums,
    read_label,
    require_checkpoint,
    run_with_model,
    steps_of,
)
from raykiln.services.embedded import Embedded
from raykiln.spec.files import blaming, models_in
from raykiln.spec.job import Job
from raykiln.storage.cache import cached
from raykiln.storage.hub import HubRepo
from raykiln.storage.store import Store, open_store
from raykiln.tracking import variables

if TYPE_CHECKING:
    from raykiln.tracking.server import Server

logger = logging.getLogger("raykiln.driver")

AnyJob = TypeVar("AnyJob", bound=Job)
Notify = Callable[[str], None]

_POLL_SECONDS, _BUCKET_POLL_SECONDS = 0.5, 5.0


def with_inputs(job: AnyJob, writer: RecordWriter, cache: Store, give_way: Callable[[], None]) -> AnyJob:
    """The job with each model where the nodes read it. The run's record says which they are.

    A run that waits holds no workers, and calls `give_way` to leave the queue, so it keeps no other run from starting.
    """
    if not (named := models_in(job)):
        return job
    folder, settled = writer.folder, writer.folder.settled()
    for key, location in named.items():
        if key not in settled and (run := run_at(location)):
            with blaming(key):
                _wait_for(run, writer, give_way)
    writer.set(reason="fetching its models")
    # Only what can move is pinned. A finished run or a folder is held to its digest.
    moving = {key: location for key, location in named.items() if key in settled or _can_move(location)}
    pins = choose_pins(folder, job, {key: functools.partial(_pin, key, each, cache) for key, each in moving.items()})
    before = {each.key: each for each in writer.record.inputs}
    inputs = [_found(key, location, cache, before.get(key)) for key, location in (named | pins).items()]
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
    for key, location in models_in(job).items():
        if (run := run_at(location)) and (record := run.state()).status == "failed":
            raise InputError.at(key, _failure(record.id, record.reason))
        job = with_pins(job, {key: _found(key, _pin(key, location, cache), cache).location})
    return job


def _wait_for(run: RunFolder, writer: RecordWriter, give_way: Callable[[], None]) -> None:
    waited = False
    while (record := run.state()).active:
        if not waited:
            give_way()
            logger.info("Waiting for run %s to finish.", record.id)
            writer.set(reason=f"waiting for run {record.id} ({record.name})")
        waited = True
        if writer.folder.stop_request():
            raise Stopped
        time.sleep(_BUCKET_POLL_SECONDS if run.store.remote else _POLL_SECONDS)
    if record.status == "failed":
        raise InputError(_failure(record.id, record.reason))
    # A run that was already stopped when it was named was chosen as it is. This one was meant to finish.
    if record.status == "stopped" and (waited or (record.ended_at or 0) > writer.record.created_at):
        advice = "Resume it and then this run. Or submit this job again, to take its model as it is."
        raise InputError(f"run {record.id} stopped before its end, as {record.reason}. {advice}")


def _failure(run_id: str, reason: str | None) -> str:
    advice = "Resume it and then this run, or name another."
    return f"run {run_id} failed: {(reason or '').rstrip('.')}. {advice}"


def _can_move(location: str) -> bool:
    return is_registered(location) or is_hub_id(location) or bool((run := run_at(location)) and not has_finished(run))


def _pin(key: str, location: str, cache: Store) -> str:
    """What names today's version of it for good."""
    with blaming(key):
        if is_registered(location):
            return fetch_registered(location, cache, logger.info)[0]
        if is_hub_id(location):
            return str(HubRepo.at(location, "model"))
        if (run := run_at(location)) is None or has_finished(run):
            return location
        # It may be resumed, and would then delete this checkpoint.
        names = names_in_run(run := pinned(run_with_model(run)))
        name = _digest([run.record().id, require_checkpoint(run).files])[:32]
        return str(cached(cache / "unfinished", name, lambda copy: copy.copy_from(run.store, names, link=True)))


def _found(key: str, model: str, cache: Store, before: InputModel | None = None) -> InputModel:
    with blaming(key):
        if is_hub_id(model):
            return InputModel(key=key, model=model, location=model)
        run = run_at(model)
        if is_registered(model):
            # So a resume needs the registry only once the cache has lost its copy.
            run = (before and run_at(before.location)) or fetch_registered(model, cache, logger.info)[1]
        if run is None:
            folder = open_store(model)
            digests = {name: folder.digest(name) for name in names_in_folder(folder) if name != LABEL_FILE}
            label = read_label(folder) if folder.exists(LABEL_FILE) else {}
            facts = {name: label.get(name) for name in ("kind", "run", "step")}
            return InputModel(key=key, model=model, location=model, digest=_digest(digests), **facts)
        record, files = (run := pinned(run_with_model(run))).record(), model_folder(run)
        checksums = read_checksums(files) or {name: files.digest(name) for name in files.files()}
        facts = {"kind": record.kind, "run": record.id, "step": steps_of(run)["step"]}
        return InputModel(key=key, model=model, location=str(run.store), digest=_digest(checksums), **facts)


def _digest(values: object) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()


def fetch_registered(text: str, cache: Store, notify: Notify) -> tuple[str, RunFolder]:
    """The version that `text` means today, as `models:/NAME/3`, and its copy of the run in the cache."""
    wanted = parse_registered(text)
    from raykiln.tracking.versions import download, find_version  # They import MLflow.

    with _registry(notify) as server:
        version = find_version(server, *wanted)
        fill = functools.partial(download, server, version, RUN_IN_REGISTERED)
        return f"models:/{version.name}/{version.number}", RunFolder(cached(cache / "registered", version.key, fill))


@contextlib.contextmanager
def _registry(notify: Notify) -> Iterator["Server"]:
    """The MLflow that the environment names, or else the embedded one, which is up inside the block."""
    from raykiln.tracking.server import Server

    uri, apart = (os.environ.get(name, "").rstrip("/") for name in ("MLFLOW_TRACKING_URI", variables.REGISTRY))
    require_well_formed(uri, "MLFLOW_TRACKING_URI")
    if uri and not Embedded().is_mlflow(uri):
        yield Server(uri, variables.workspace(), apart or None)
        return
    with (embedded := Embedded()).in_use():
        embedded.start(["mlflow"], keep=False, notify=notify)
        yield Server(embedded.tracking_uri, None, apart or None, embedded=True)

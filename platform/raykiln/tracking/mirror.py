"""Bring one MLflow run up to date with one run folder."""

import contextlib
import json
import os
import re
from dataclasses import replace
from typing import Any

from raykiln.errors import DamagedFile, ServiceError
from raykiln.offline import silence_telemetry
from raykiln.runs.folder import JOB_FILE, RECORD_FILE, RunFolder
from raykiln.runs.journal import Entry, JournalReader
from raykiln.runs.record import Record
from raykiln.runs.store import open_store
from raykiln.spec.job import flatten
from raykiln.tracking.description import describe_run
from raykiln.tracking.links import without_passwords

silence_telemetry()
# By default a dead server holds one call for minutes. The mirror retries by itself, from the journal.
os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "20")
os.environ["MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT"] = "true"

from mlflow import MlflowClient  # noqa: E402
from mlflow.entities import Metric, Param, RunTag  # noqa: E402
from mlflow.exceptions import MlflowException  # noqa: E402

_STATUSES = {
    "queued": "SCHEDULED",
    "running": "RUNNING",
    "succeeded": "FINISHED",
    "failed": "FAILED",
    "stopped": "KILLED",
}
_ID_TAG = "raykiln.run_id"
_DIR_TAG = "raykiln.dir"
_DESCRIPTION_TAG = "mlflow.note.content"
_ENTRIES_PER_CALL = 200


class Mirror:
    """`sync` may be called any number of times, from any process: MLflow gets each point once."""

    def __init__(self, folder: RunFolder, tracking_uri: str) -> None:
        self._folder = folder
        self._client = MlflowClient(tracking_uri)
        self._readers = [JournalReader(folder.metrics), JournalReader(folder.system)]
        self._unsent: list[Entry] = []
        self._run_id = ""
        self._described = False
        self._params: dict[str, str] = {}
        self._sent_steps: dict[str, set[int]] = {}
        self._sent_record: Record | None = None
        self._sent_settled: dict[str, Any] = {}
        self._copied = False

    def sync(self, record: Record) -> None:
        """Send what is new. After an exception nothing is lost, and the next call goes on."""
        try:
            if not self._run_id:
                self._open(record)
            for reader in self._readers:
                self._unsent += reader.new_entries()
            while entries := self._unsent[:_ENTRIES_PER_CALL]:
                self._send_entries(entries)
                del self._unsent[: len(entries)]
            if (settled := self._settled()) != self._sent_settled or record != self._sent_record:
                self._send_record(record, settled)
                self._sent_record, self._sent_settled = record, settled
        except Exception:
            self._run_id = ""  # Part of a batch may have arrived, so ask again what the server has.
            raise

    def _open(self, record: Record) -> None:
        state = self._folder.mirror_state()
        run = self._existing_run(state.run_id, record) or self._find_or_create_run(record)
        found = replace(state, run_id=run.info.run_id, experiment_id=run.info.experiment_id)
        if found != state or state.dir != str(self._folder.store):
            self._folder.write_mirror_state(found)
        self._params, self._described = dict(run.data.params), _DESCRIPTION_TAG in run.data.tags
        self._sent_steps = {
            name: {point.step for point in self._client.get_metric_history(run.info.run_id, name)}
            for name in run.data.metrics
        }
        self._run_id = run.info.run_id

    def _settled(self) -> dict[str, Any]:
        with contextlib.suppress(DamagedFile):
            return self._folder.settled()
        return {}

    def _existing_run(self, run_id: str | None, record: Record) -> Any:
        try:
            run = self._client.get_run(run_id) if run_id else None
        except MlflowException as error:
            if error.error_code == "RESOURCE_DOES_NOT_EXIST":
                return None
            raise
        return run if run and self._is_own(run, record) else None

    def _is_own(self, run: Any, record: Record) -> bool:
        """A folder that was moved keeps its MLflow run. A copy gets one of its own."""
        here = self._folder.store
        there = open_store(run.data.tags.get(_DIR_TAG) or str(here))
        # On a team's server, a folder that is not to be seen from here may be on another machine.
        out_of_sight = not (record.submission.embedded_mlflow or here.same_place(there) or there.root.parent.is_dir())
        own = not (here.is_copy_of(there) or out_of_sight)
        self._copied |= not own
        return own

    def _find_or_create_run(self, record: Record) -> Any:
        experiment_id = self._experiment(str(self._folder.job_document().values["experiment"]))
        # The run may exist already, if the server's answer to `create_run` was lost.
        if re.fullmatch(r"[\w-]+", record.id):
            found = self._client.search_runs([experiment_id], f"tags.`{_ID_TAG}` = '{record.id}'")
            for run in sorted(found, key=lambda run: run.data.tags.get(_DIR_TAG) != str(self._folder.store)):
                # An earlier run may have had the same --id.
                if run.info.start_time == _ms(record.created_at) and self._is_own(run, record):
                    return run
        tags = {_ID_TAG: record.id, _DIR_TAG: str(self._folder.store)}
        return self._client.create_run(experiment_id, _ms(record.created_at), tags, record.name)

    def _experiment(self, name: str) -> str:
        # Of two jobs that create one experiment at once, one fails here and finds it at its next sync.
        if experiment := self._client.get_experiment_by_name(name):
            if experiment.lifecycle_stage == "deleted":
                raise ServiceError(
                    f"the experiment {name!r} is deleted, which keeps its name taken. Bring it back with "
                    f"`mlflow experiments restore -x {experiment.experiment_id}`, or set another `experiment`."
                )
            return str(experiment.experiment_id)
        # Without this tag, MLflow's page opens the experiment as one for tracing LLM applications.
        return str(self._client.create_experiment(name, tags={"mlflow.experimentKind": "custom_model_development"}))

    def _send_entries(self, entries: list[Entry]) -> None:
        # MLflow would add a second value for a redone step, so it keeps the first.
        points: dict[tuple[str, int], Metric] = {}
        for entry in entries:
            for name, value in entry.metrics.items():
                if entry.step not in self._sent_steps.get(name, ()):
                    points.setdefault((name, entry.step), Metric(name, value, _ms(entry.time), entry.step))
            for name, text in entry.texts.items():
                self._client.log_text(self._run_id, text, f"{name}/step-{entry.step:07}.txt")
            for path in filter(self._folder.artifacts.exists, entry.files):
                with self._folder.artifacts.reading(path) as file:
                    self._client.log_artifact(self._run_id, str(file), os.path.dirname(path) or None)
        if points:
            self._client.log_batch(self._run_id, metrics=list(points.values()))
        for name, step in points:
            self._sent_steps.setdefault(name, set()).add(step)

    def _send_record(self, record: Record, settled: dict[str, Any]) -> None:
        job = self._folder.job_document().values
        tags = {**job.pop("tags"), **_describe(record, self._folder)}
        tags |= {f"raykiln.settled.{key}": value for key, value in settled.items()}
        settings = {key: _spell(value) for key, value in flatten(job) if value is not None}
        if not self._described:  # Only once, as the user may rewrite it on the page.
            tags[_DESCRIPTION_TAG] = describe_run(record, self._folder, settings, copied=self._copied)
        # A param is written once. What a resume has changed since goes into a tag.
        new_params = {key: value for key, value in settings.items() if key not in self._params}
        tags |= {
            f"raykiln.now.{key}": value for key, value in settings.items() if self._params.get(key, value) != value
        }
        self._client.log_batch(
            self._run_id,
            params=[Param(key, value) for key, value in new_params.items()],
            tags=[RunTag(key, _spell(value)) for key, value in tags.items() if value is not None],
        )
        self._params, self._described = self._params | new_params, True
        if record.status == "succeeded" and (progress := self._folder.progress()):
            results = {f"result/{name}": value for name, value in (record.result or {}).items()}
            numbers = {name: value for name, value in results.items() if type(value) in (int, float)}
            self._send_entries([Entry(progress.step, record.ended_at or 0, numbers)])
        if self._sent_record is None:
            with self._folder.store.reading(JOB_FILE) as file:
                self._client.log_artifact(self._run_id, str(file))
        if record.active:
            self._client.update_run(self._run_id, _STATUSES[record.status])
            return
        self._client.log_dict(self._run_id, record.model_dump(mode="json"), RECORD_FILE)
        if not record.reason and self._client.get_run(self._run_id).data.tags.get("raykiln.reason"):
            self._client.delete_tag(self._run_id, "raykiln.reason")
        self._client.set_terminated(self._run_id, _STATUSES[record.status], _ms(record.ended_at or 0) or None)


def _describe(record: Record, folder: RunFolder) -> dict[str, Any]:
    tags: dict[str, Any] = {
        "mlflow.source.name": record.places.get("") or record.kind,
        "mlflow.source.type": "JOB",
        "mlflow.source.git.commit": record.git_commit,
        "mlflow.parentRunId": folder.beside(record.parent).mirror_state().run_id if record.parent else None,
        "mlflow.user": record.user,
        "raykiln.git_dirty": record.git_dirty,
        "raykiln.status": record.status,
        "raykiln.reason": None if record.active else record.reason,
        "raykiln.forked_from": record.forked_from and f"{record.forked_from.run} at step {record.forked_from.step}",
        _DIR_TAG: str(folder.store),
        "raykiln.code_digest": record.code_digest,
        "raykiln.data_fingerprint": record.data_fingerprint,
    }
    tags |= {f"version.{name}": version for name, version in record.versions.items()}
    tags |= {f"plan.{name}": value for name, value in flatten(record.plan)}
    # Numbers go into metrics. These are the words that say how to read them.
    tags |= {f"result.{name}": value for name, value in (record.result or {}).items() if isinstance(value, str | bool)}
    for attempt in record.attempts:
        if attempt.placement:
            tags[f"raykiln.attempt.{attempt.number}"] = f"from step {attempt.from_step} on {attempt.placement}"
        tags[f"raykiln.outcome.{attempt.number}"] = attempt.outcome
        tags[f"raykiln.new_code.{attempt.number}"] = ", ".join(attempt.new_code) or None
    return tags


def _spell(value: Any) -> str:
    """A param or tag value, cut to the length that MLflow would cut it to."""
    return (str(value) if isinstance(value, str) else json.dumps(value, ensure_ascii=False))[:5000]


def _ms(seconds: float) -> int:
    return int(seconds * 1000)


def sync_once(mirror: Mirror, folder: RunFolder, record: Record) -> str | None:
    """Sync, and keep in the run folder what went wrong, if anything did."""
    error_text = None
    try:
        mirror.sync(record)
    except Exception as error:  # MLflow lets through the errors of requests, SQLAlchemy and the OS.
        error_text = without_passwords(" ".join(str(error).split()))[:300]
        if "Max retries exceeded" in str(error):
            error_text = "the server does not answer"
    state = folder.mirror_state()
    if state.error != error_text:
        folder.write_mirror_state(replace(state, error=error_text))
    return error_text

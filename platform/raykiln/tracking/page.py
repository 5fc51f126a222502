"""One run in MLflow, and how much of its folder it has."""

import contextlib
import functools
import itertools
from collections.abc import Sequence
from typing import Any

from raykiln.errors import DamagedFile
from raykiln.runs.folder import RunFolder
from raykiln.runs.journal import Entry, JournalReader
from raykiln.runs.record import Record
from raykiln.tracking import artifacts
from raykiln.tracking.contents import new_results, params_of, tags_of, unused_keys, valid_name
from raykiln.tracking.description import describe_run
from raykiln.tracking.faults import Fault, fault_of
from raykiln.tracking.server import Metric, MlflowException, Param, RunTag, Server
from raykiln.tracking.uploads import Uploads
from raykiln.tracking.withheld import Withheld

_STATUSES = {
    "queued": "SCHEDULED",
    "running": "RUNNING",
    "succeeded": "FINISHED",
    "failed": "FAILED",
    "stopped": "KILLED",
}
_DESCRIPTION_TAG = "mlflow.note.content"
_ENTRIES_PER_CALL = 200


class Page:
    def __init__(self, folder: RunFolder, server: Server, client: Any, run: Any, copied: bool) -> None:
        self._folder, self._server, self._copied = folder, server, copied
        self.run_id: str = run.info.run_id
        self.uploads = Uploads(server, self.run_id)
        self.refusal: Fault | None = None
        """Why the server does not take some metric, param or tag. It gets all the others."""
        self._readers = [JournalReader(folder.metrics), JournalReader(folder.system)]
        self._unsent: list[Entry] = []
        self._params, self._latest = dict(run.data.params), dict(run.data.metrics)
        self._described = _DESCRIPTION_TAG in run.data.tags
        self._sent_steps = {
            name: {point.step for point in client.get_metric_history(self.run_id, name)} for name in self._latest
        }
        self._sent_state: tuple[Record, dict[str, Any]] | None = None
        self._log_sizes: dict[str, int] = {}
        self._add(artifacts.job_file(folder))

    def update(self, client: Any, record: Record) -> None:
        for reader in self._readers:
            self._unsent += reader.new_entries()
        while entries := self._unsent[:_ENTRIES_PER_CALL]:
            self._send_points(client, entries)
            for entry in entries:
                self._add(artifacts.logged_files(self._folder, record, entry, self._withheld))
            del self._unsent[: len(entries)]
        if (state := (record, self._settled())) != self._sent_state:
            self._send_record(client, self._withheld.from_record(record), state[1])
            self._sent_state = state
        # The driver writes its last lines after its last record.
        if not record.active and (sizes := self._folder.logs.files()) != self._log_sizes:
            self._add(artifacts.end_of_log(self._folder, self._withheld))
            self._log_sizes = sizes

    @functools.cached_property
    def _withheld(self) -> Withheld:
        return Withheld.of(self._folder)

    def _add(self, found: artifacts.Artifacts) -> None:
        for path, read in found:
            self.uploads.add(path, read)

    def _settled(self) -> dict[str, Any]:
        with contextlib.suppress(DamagedFile):
            return self._folder.settled()
        return {}

    def _send_points(self, client: Any, entries: list[Entry]) -> None:
        # MLflow would add a second value for a redone step, so it keeps the first.
        points: dict[tuple[str, int], Metric] = {}
        for entry in entries:
            for name, value in zip(map(valid_name, entry.metrics), entry.metrics.values(), strict=True):
                if entry.step not in self._sent_steps.get(name, ()):
                    points.setdefault((name, entry.step), Metric(name, value, in_ms(entry.time), entry.step))
        self._log(client, "metrics", list(points.values()))
        for (name, step), point in points.items():
            self._sent_steps.setdefault(name, set()).add(step)
            self._latest[name] = point.value

    def _send_record(self, client: Any, record: Record, settled: dict[str, Any]) -> None:
        job = self._folder.job_document().values
        settings, tags = params_of(job, unused_keys(record.entry, job)), tags_of(record, self._folder, job, settled)
        if not self._described:  # Only once, as the user may rewrite it on the page.
            tags[_DESCRIPTION_TAG] = describe_run(record, self._folder, settings, copied=self._copied)
        # A param is written once. What a resume has changed since goes into a tag.
        new_params = {key: value for key, value in settings.items() if key not in self._params}
        changed = {key: value for key, value in settings.items() if self._params.get(key, value) != value}
        tags |= {valid_name(f"raykiln.now.{key}"): value for key, value in changed.items()}
        self._log(client, "params", list(itertools.starmap(Param, new_params.items())))
        self._log(client, "tags", list(itertools.starmap(RunTag, tags.items())))
        self._params, self._described = self._params | new_params, True
        if record.active:
            client.update_run(self.run_id, _STATUSES[record.status])
            return
        if record.status == "succeeded" and (progress := self._folder.progress()):
            results = new_results(record.result or {}, self._latest)
            self._send_points(client, [Entry(progress.step, record.ended_at or 0, results)])
        if not record.reason and client.get_run(self.run_id).data.tags.get("raykiln.reason"):
            client.delete_tag(self.run_id, "raykiln.reason")
        client.set_terminated(self.run_id, _STATUSES[record.status], in_ms(record.ended_at or 0) or None)
        self._add(artifacts.final_files(self._folder, record))

    def _log(self, client: Any, what: str, items: Sequence[Any]) -> None:
        """MLflow refuses a batch as a whole, so a refused one is halved until the name at fault is alone."""
        try:
            if items:
                client.log_batch(self.run_id, **{what: items}, synchronous=True)
        except MlflowException as error:
            if error.error_code != "INVALID_PARAMETER_VALUE":
                raise
            self._server.require_undeleted(client, client.get_run(self.run_id))
            names = list(dict.fromkeys(each.key for each in items))
            if len(names) == 1:
                self.refusal = Fault(f"it refuses {names[0]}, and has the rest: {fault_of(error).cause}")
                return
            for half in (names[: len(names) // 2], names[len(names) // 2 :]):
                self._log(client, what, [each for each in items if each.key in half])


def in_ms(seconds: float) -> int:
    return int(seconds * 1000)

"""Bring one MLflow run up to date with one run folder."""

import bisect
import contextlib
import functools
import itertools
import re
from array import array
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from raykiln.errors import DamagedFile
from raykiln.runs.folder import RunFolder
from raykiln.runs.journal import Entry, JournalReader
from raykiln.runs.record import Record
from raykiln.storage.store import open_store
from raykiln.tracking import artifacts
from raykiln.tracking.contents import (
    DIR_TAG,
    Withheld,
    beside,
    describe_run,
    new_results,
    params_of,
    spell,
    tags_of,
    unused_keys,
    valid_name,
)
from raykiln.tracking.lineage import input_links
from raykiln.tracking.redone import REDONE_TAG, RedoneSteps
from raykiln.tracking.server import Fault, Metric, MlflowException, Param, RunTag, Server, fault_of
from raykiln.tracking.thinning import THINNED_TAG, Chosen, Thinning, thinned_note

_ID_TAG = "raykiln.run_id"
_STATUSES = {
    "queued": "SCHEDULED",
    "running": "RUNNING",
    "succeeded": "FINISHED",
    "failed": "FAILED",
    "stopped": "KILLED",
}
_DESCRIPTION_TAG = "mlflow.note.content"
_POINTS_PER_CALL = 1000


class Page:
    def __init__(self, folder: RunFolder, server: Server, client: Any, run: Any, copied: bool) -> None:
        self._folder, self._server, self._copied = folder, server, copied
        self.run_id: str = run.info.run_id
        self.uploads = artifacts.Uploads(server, self.run_id)
        self.refusal: Fault | None = None
        """Why the server does not take some metric, param or tag. It gets all the others."""
        self._redone, self._unsent = RedoneSteps(), list[Chosen]()
        self._journals = [
            (JournalReader(store), Thinning(self._redone, self._unsent)) for store in (folder.metrics, folder.system)
        ]
        self._params, self._latest = dict(run.data.params), dict(run.data.metrics)
        self._described = _DESCRIPTION_TAG in run.data.tags
        self._sent_steps = {
            name: array("q", sorted(point.step for point in client.get_metric_history(self.run_id, name)))
            for name in self._latest
        }
        self._notes = {tag: run.data.tags.get(tag) for tag in (REDONE_TAG, THINNED_TAG)}
        self._logged_params, self._logged_tags = dict[str, str](), dict[str, str]()
        self._sent_state: tuple[Record, dict[str, Any]] | None = None
        self._log_sizes: dict[str, int] = {}
        self._add(artifacts.job_file(folder))

    def update(self, client: Any, record: Record) -> None:
        self._send_unsent(client)  # While the server refuses these, no more pile up.
        for reader, thinning in self._journals:
            for entry in reader.new_entries():
                thinning.read(entry, reader.attempt)
                self._take_all_but_metrics(entry, record)
                if len(self._unsent) >= _POINTS_PER_CALL:
                    self._send_unsent(client)
            # One driver's attempts all write the nodes' load under the first one's number.
            if not record.active or (reader is self._journals[0][0] and reader.attempt < record.attempts[-1].number):
                thinning.close_windows()
        self._send_unsent(client)
        thinned = [valid_name(name) for _, thinning in self._journals for name in sorted(thinning.thinned)]
        self._send_note(client, THINNED_TAG, thinned_note(thinned, record.id))
        self._send_note(client, REDONE_TAG, self._redone.note(record.id))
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

    def _take_all_but_metrics(self, entry: Entry, record: Record) -> None:
        if entry.texts or entry.files:
            for path, read in artifacts.logged_files(self._folder, record, entry, self._withheld):
                self.uploads.add(path, read, logged=True)
        if entry.params or entry.tags:
            self._logged_params |= self._withheld.from_values(entry.params)
            self._logged_tags |= self._withheld.from_values(entry.tags)
            self._sent_state = None

    def _send_unsent(self, client: Any) -> None:
        self._send_points(client, self._unsent)
        self._unsent.clear()

    def _send_points(self, client: Any, chosen: list[Chosen]) -> None:
        # MLflow would add a second value for a step, so it keeps the first.
        points: dict[tuple[str, int], Metric] = {}
        for each in chosen:
            steps = self._sent_steps.setdefault(name := valid_name(each.name), array("q"))
            if bisect.bisect_left(steps, each.step) == bisect.bisect_right(steps, each.step):
                points.setdefault((name, each.step), Metric(name, each.value, in_ms(each.time), each.step))
        self._log(client, "metrics", list(points.values()))
        for (name, step), point in points.items():
            bisect.insort(self._sent_steps[name], step)
            self._latest[name] = point.value

    def _send_note(self, client: Any, tag: str, note: str | None) -> None:
        if note and note != self._notes[tag]:
            self._log(client, "tags", [RunTag(tag, spell(note))])
        elif self._notes[tag] and not note and tag in client.get_run(self.run_id).data.tags:
            client.delete_tag(self.run_id, tag)
        self._notes[tag] = note

    def _send_record(self, client: Any, record: Record, settled: dict[str, Any]) -> None:
        job = self._folder.job_document().values
        settings, tags = params_of(job, unused_keys(record.entry, job)), tags_of(record, self._folder, job, settled)
        if not self._described:  # Only once, as the user may rewrite it on the page.
            tags[_DESCRIPTION_TAG] = describe_run(record, self._folder, settings, copied=self._copied)
        settings, tags = beside(settings, self._logged_params), self._logged_tags | tags
        # A param is written once. What a resume has changed since goes into a tag.
        new_params = {key: value for key, value in settings.items() if key not in self._params}
        changed = {key: value for key, value in settings.items() if self._params.get(key, value) != value}
        tags |= {valid_name(f"raykiln.now.{key}"): value for key, value in changed.items()}
        self._log(client, "params", list(itertools.starmap(Param, new_params.items())))
        self._log(client, "tags", list(itertools.starmap(RunTag, tags.items())))
        self._params, self._described = self._params | new_params, True
        self._send_links(client, input_links(record, self._folder, job))
        if record.active:
            client.update_run(self.run_id, _STATUSES[record.status])
            return
        if record.status == "succeeded" and (progress := self._folder.progress()):
            results = new_results(record.result or {}, self._latest)
            self._send_points(
                client, [Chosen(name, progress.step, results[name], record.ended_at or 0) for name in results]
            )
        if not record.reason and client.get_run(self.run_id).data.tags.get("raykiln.reason"):
            client.delete_tag(self.run_id, "raykiln.reason")
        client.set_terminated(self.run_id, _STATUSES[record.status], in_ms(record.ended_at or 0) or None)
        self._add(artifacts.final_files(self._folder, record))

    def _send_links(self, client: Any, links: list[str]) -> None:
        """They go before the description, which the user may have rewritten, as MLflow shows only its first lines."""
        description = client.get_run(self.run_id).data.tags.get(_DESCRIPTION_TAG, "") if links else ""
        if new := [line for line in links if line not in description]:
            self._log(client, "tags", [RunTag(_DESCRIPTION_TAG, "\n".join([*new, "", description]))])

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


class Mirror:
    """It may be used any number of times, from any process: MLflow gets each point once."""

    def __init__(self, folder: RunFolder, tracking_uri: str) -> None:
        self._folder, self.server = folder, Server.of(folder, tracking_uri)
        self._page: Page | None = None
        self._in_touch = self._copied = False

    @property
    def uploads(self) -> artifacts.Uploads | None:
        """The artifacts that wait, once the run is in MLflow."""
        return self._page.uploads if self._page else None

    def sync(self, record: Record) -> None:
        """Send all that is new. After a `Fault` nothing is lost, and the next call goes on."""
        try:
            self.send(record)
        finally:
            if self._in_touch and (uploads := self.uploads):
                uploads.retry_now()
                uploads.send()
        if fault := self.uploads and self.uploads.fault():
            raise fault

    def send(self, record: Record) -> None:
        """Send the new metrics, params, tags and status, and leave the artifacts to `uploads`."""
        with self.server.client() as client:
            page = self._page if self._in_touch and self._page else self._open(client, record)
            self._in_touch = False  # After a fault, the run may be gone.
            page.update(client, record)
            self._in_touch = True
        if page.refusal:
            raise page.refusal

    def _open(self, client: Any, record: Record) -> Page:
        state = self._folder.mirror_state()
        run = self.own_run(client, record) or self._create_run(client, record)
        self.server.require_undeleted(client, run)
        found = replace(state, run_id=run.info.run_id, experiment_id=run.info.experiment_id)
        if found != state or state.dir != str(self._folder.store):
            self._folder.write_mirror_state(found)
        # MLflow drops a point that it gets twice, so a batch that failed is sent again with no look at the history.
        if self._page is None or self._page.run_id != run.info.run_id:
            self._page = Page(self._folder, self.server, client, run, self._copied)
        return self._page

    def _is_own(self, run: Any, record: Record) -> bool:
        """A folder that was moved keeps its MLflow run. A copy gets one of its own."""
        here = self._folder.store
        there = open_store(run.data.tags.get(DIR_TAG) or str(here))
        # On a team's server, a folder that is not to be seen from here may be on another machine.
        out_of_sight = not (record.submission.embedded_mlflow or here.same_place(there) or there.root.parent.is_dir())
        own = not (here.is_copy_of(there) or out_of_sight)
        self._copied |= not own
        return own

    def own_run(self, client: Any, record: Record) -> Any:
        """The folder's run in MLflow, or None."""
        if (run := self.server.find_run(client, self._folder.mirror_state().run_id)) and self._is_own(run, record):
            return run
        experiment = client.get_experiment_by_name(str(self._folder.job_document().values["experiment"]))
        # The run may exist already, if the server's answer to `create_run` was lost.
        if experiment and re.fullmatch(r"[\w-]+", record.id):
            found = client.search_runs([experiment.experiment_id], f"tags.`{_ID_TAG}` = '{record.id}'")
            for run in sorted(found, key=lambda run: run.data.tags.get(DIR_TAG) != str(self._folder.store)):
                # An earlier run may have had the same --id.
                if run.info.start_time == in_ms(record.created_at) and self._is_own(run, record):
                    return run
        return None

    def _create_run(self, client: Any, record: Record) -> Any:
        experiment_id = self.server.experiment_id(client, str(self._folder.job_document().values["experiment"]))
        tags = {_ID_TAG: record.id, DIR_TAG: str(self._folder.store)}
        return client.create_run(experiment_id, in_ms(record.created_at), tags, record.name)


def sync_once(mirror: Mirror, folder: RunFolder, record: Record) -> str | None:
    """Sync, and keep in the run folder what went wrong, if anything did."""
    try:
        mirror.sync(record)
    except Fault as fault:
        return note_fault(folder, fault)
    return note_fault(folder, None)


def note_fault(folder: RunFolder, fault: Fault | None) -> str | None:
    state, words = folder.mirror_state(), str(fault) if fault else None
    if state.error != words:
        folder.write_mirror_state(replace(state, error=words))
    return words


def in_ms(seconds: float) -> int:
    return int(seconds * 1000)

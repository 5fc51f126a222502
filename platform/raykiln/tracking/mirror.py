"""Bring one MLflow run up to date with one run folder."""

import re
from dataclasses import replace
from typing import Any

from raykiln.runs.folder import RunFolder
from raykiln.runs.record import Record
from raykiln.storage.store import open_store
from raykiln.tracking.contents import DIR_TAG
from raykiln.tracking.faults import Fault
from raykiln.tracking.page import Page, in_ms
from raykiln.tracking.server import Server
from raykiln.tracking.uploads import Uploads

_ID_TAG = "raykiln.run_id"


class Mirror:
    """It may be used any number of times, from any process: MLflow gets each point once."""

    def __init__(self, folder: RunFolder, tracking_uri: str) -> None:
        self._folder, self.server = folder, Server.of(folder, tracking_uri)
        self._page: Page | None = None
        self._in_touch = self._copied = False

    @property
    def uploads(self) -> Uploads | None:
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
        run = self.server.find_run(client, state.run_id)
        if not (run and self._is_own(run, record)):
            run = self._find_or_create_run(client, record)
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

    def _find_or_create_run(self, client: Any, record: Record) -> Any:
        experiment_id = self.server.experiment_id(client, str(self._folder.job_document().values["experiment"]))
        # The run may exist already, if the server's answer to `create_run` was lost.
        if re.fullmatch(r"[\w-]+", record.id):
            found = client.search_runs([experiment_id], f"tags.`{_ID_TAG}` = '{record.id}'")
            for run in sorted(found, key=lambda run: run.data.tags.get(DIR_TAG) != str(self._folder.store)):
                # An earlier run may have had the same --id.
                if run.info.start_time == in_ms(record.created_at) and self._is_own(run, record):
                    return run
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

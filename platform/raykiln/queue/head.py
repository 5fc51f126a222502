"""Ray as the dispatcher uses it. The dispatcher joins the cluster as a driver only once a job has to wait."""

import json
import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import ray
from ray._private.services import get_webui_url_from_internal_kv
from ray.experimental import internal_kv
from ray.util.metrics import Gauge

from raykiln.cluster.jobs_client import RUN_FOLDER_KEY, JobEnvironment, JobsClient, users_token
from raykiln.cluster.nodes import cluster_nodes
from raykiln.cluster.packages import PACKAGES_VARIABLE
from raykiln.cluster.worker_setup import job_record, variables_key
from raykiln.queue import shared
from raykiln.queue.board import BOARD_FILE, Board
from raykiln.queue.scaling import Demand, may_scale
from raykiln.queue.spool import Entry
from raykiln.queue.tickets import Ticket, held_by_this_process
from raykiln.spec.placement import Node
from raykiln.storage.store import Store
from raykiln.tracking.gauges import GAUGES, LABELS

_START_SECONDS = 900.0
"""Ray's own limit for a job to start."""
_SHUTDOWN_SECONDS = 60.0
_UNNOTICED_SECONDS = 5.0
"""A shorter wait is not worth gauges."""
_MOST_DEMANDS = 64
_GAUGES = ("queued", "priority", "queue_wait_seconds")


@dataclass(frozen=True)
class Launch:
    """How an entry's Ray job stands."""

    state: Literal["going", "succeeded", "ended", "died", "no storage", "never started"]
    holds_place: bool = False
    has_a_driver: bool = False


def launch_of(
    job: dict[str, Any], held_until: float | None, reported: tuple[shared.Outcome, float] | None, now: float
) -> Launch:
    """`job` is Ray's record. The other two are what its driver has left, if that came up."""
    if reported:
        outcome, at = reported
        # The head may be shutting down. If it is, the entry is still there when it comes back.
        if outcome == "interrupted" and job["status"] != "STOPPED" and now - at < _SHUTDOWN_SECONDS:
            return Launch("going")
        return Launch("succeeded" if outcome == "succeeded" else "ended")
    if job["status"] in ("SUCCEEDED", "STOPPED"):
        return Launch("ended")
    if job["status"] == "FAILED":
        if (code := job.get("driver_exit_code") or 0) == shared.NO_STORAGE:
            return Launch("no storage")
        return Launch("died" if code < 0 or held_until is not None else "never started")
    has_a_driver = held_until is not None
    if held_until is None:
        installing = job["status"] == "PENDING" and PACKAGES_VARIABLE in json.loads(job["runtime_env_json"])["env_vars"]
        held_until = float(job["start_time"]) / 1000 + (shared.HELD_SECONDS if installing else _START_SECONDS)
    return Launch("going", now < held_until, has_a_driver)


class Head:
    def __init__(self, gcs_address: str) -> None:
        self._address = gcs_address
        shared.connect(gcs_address)
        self._demands: dict[str, Demand] = {}
        self._gauges: dict[str, Gauge] = {}
        self._shown: dict[str, Entry] = {}

    def is_up(self) -> bool:
        return bool(get_webui_url_from_internal_kv() and self._own_node())

    def uploads(self, prefix: str) -> list[str]:
        return [key.decode() for key in internal_kv._internal_kv_list(f"gcs://{prefix}")]

    def read(self, uri: str) -> bytes | None:
        return internal_kv._internal_kv_get(uri)

    def delete(self, uri: str) -> None:
        internal_kv._internal_kv_del(uri)

    def nodes(self) -> tuple[list[Node], bool]:
        """And whether the cluster scales."""
        return cluster_nodes(), may_scale()

    def tickets(self) -> list[Ticket]:
        return shared.published_tickets("ledger")

    def launch(self, entry: Entry) -> Launch | None:
        """None if Ray has no such job, as after a restart."""
        # Read first: a driver leaves its marks before its job ends.
        if (job := job_record(entry.job_id)) is None:
            return None
        return launch_of(job, shared.place_held_until(entry.job_id), shared.outcome_of(entry.job_id), time.time())

    def start(self, entry: Entry, packages: Sequence[bytes]) -> None:
        jobs = JobsClient(f"http://{get_webui_url_from_internal_kv()}", users_token())
        # A closing process must come up even if the job's packages cannot be installed.
        env_vars = {
            name: value for name, value in entry.env_vars.items() if not (entry.closing and name == PACKAGES_VARIABLE)
        }
        environment = JobEnvironment(jobs.upload(packages[0]), list(packages[1:]), env_vars, entry.private)
        command = entry.closing_command if entry.closing else entry.command
        jobs.submit(entry.job_id, command, environment, {RUN_FOLDER_KEY: entry.folder})

    def forget(self, entry: Entry) -> None:
        """A driver that died, or never ran, has left its secrets on the cluster."""
        shared.forget_job(entry.job_id)
        self.delete(variables_key(entry.job_id))

    def expect(self, tickets: Sequence[Ticket]) -> None:
        shared.publish_tickets("dispatcher", held_by_this_process(tickets))

    def show(self, board: Board) -> None:
        logs = Store(Path(self._own_node()["RayletSocketName"]).parents[1] / "logs")
        logs.write(BOARD_FILE, board.model_dump_json().encode(), durable=False)

    def stand_in(self, waiting: Sequence[Entry], wanting: Sequence[Ticket]) -> None:
        """Do for waiting jobs what their drivers would: export their gauges, and ask an autoscaler for nodes."""
        now = time.time()
        if not ray.is_initialized():
            if not (wanting or any(now - each.queued_at > _UNNOTICED_SECONDS for each in waiting)):
                return
            ray.init(address=self._address, logging_level=logging.WARNING, log_to_driver=False)
            self._gauges = {name: Gauge(f"raykiln_{name}", GAUGES[name], LABELS) for name in _GAUGES}
        before, self._shown = self._shown, {each.name: each for each in waiting}
        for name, entry in (before | self._shown).items():
            values = (name in self._shown, entry.priority, now - entry.queued_at)
            for gauge, value in zip(self._gauges.values(), values, strict=True):
                gauge.set(float(value), entry.labels)
        wanted = {ticket.id: ticket.placement for ticket in wanting[:_MOST_DEMANDS]}
        for ticket_id in self._demands.keys() - wanted.keys():
            self._demands.pop(ticket_id).withdraw()
        for ticket_id, placement in wanted.items():
            self._demands.setdefault(ticket_id, Demand()).show(placement)

    def _own_node(self) -> dict[str, Any]:
        heads = (node for node in ray.nodes() if node["Alive"] and "node:__internal_head__" in node["Resources"])
        return next(heads, {})

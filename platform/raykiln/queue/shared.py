"""What the dispatcher, the ledger and the drivers tell each other, through Ray's key-value store."""

import json
import os
import time
from collections.abc import Iterable
from typing import Any, Literal

import ray._raylet
from ray._private.state import state as global_state
from ray.experimental.internal_kv import _initialize_internal_kv, _internal_kv_del, _internal_kv_get, _internal_kv_put

from raykiln.queue.tickets import Ticket, from_json, to_json

HELD_SECONDS = 180.0
"""A job that installs packages, or prepares data, for longer lets others pass until it is ready."""

NO_STORAGE = os.EX_TEMPFAIL
"""The exit code of a driver whose storage does not answer, or is not mounted. One that refuses it is no outage."""

Outcome = Literal["succeeded", "ended", "interrupted"]
Publisher = Literal["ledger", "dispatcher"]
_TICKETS, _HELD_UNTIL, _OUTCOMES = "raykiln-tickets", "raykiln-arrived", "raykiln-outcomes"


def connect(gcs_address: str) -> None:
    """To that store and to Ray's table of nodes, without the cost of becoming a driver."""
    compiled: Any = ray._raylet
    _initialize_internal_kv(compiled.GcsClient(address=gcs_address))
    options = compiled.GcsClientOptions.create(
        gcs_address, None, allow_cluster_id_nil=True, fetch_cluster_id_if_nil=False
    )
    global_state._initialize_global_state(options)


def publish_tickets(publisher: Publisher, tickets: Iterable[Ticket]) -> None:
    _internal_kv_put(publisher, to_json(tickets), namespace=_TICKETS)


def published_tickets(publisher: Publisher) -> list[Ticket]:
    now = time.time()
    return [each for each in from_json(_internal_kv_get(publisher, namespace=_TICKETS) or "[]") if each.is_held(now)]


def hold_place_until(ray_job_id: str, until: float) -> None:
    _internal_kv_put(ray_job_id, str(until), namespace=_HELD_UNTIL)


def place_held_until(ray_job_id: str) -> float | None:
    """None until the job's driver is up."""
    mark = _internal_kv_get(ray_job_id, namespace=_HELD_UNTIL)
    return None if mark is None else float(mark)


def report_outcome(ray_job_id: str, outcome: Outcome) -> None:
    """A driver that ends without this has died, and is started again."""
    _internal_kv_put(ray_job_id, json.dumps([outcome, time.time()]), namespace=_OUTCOMES)


def outcome_of(ray_job_id: str) -> tuple[Outcome, float] | None:
    """With its time."""
    reported = _internal_kv_get(ray_job_id, namespace=_OUTCOMES)
    return tuple(json.loads(reported)) if reported else None


def forget_job(ray_job_id: str) -> None:
    for namespace in (_HELD_UNTIL, _OUTCOMES):
        _internal_kv_del(ray_job_id, namespace=namespace)

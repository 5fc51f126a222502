"""Hold a submitted job's place in the queue until its driver is there to do so.

Drivers take seconds to start, and in no set order. A job's ticket is therefore also in its Ray job's metadata.
"""

import contextlib
import json
import time

from ray.experimental.internal_kv import _internal_kv_exists, _internal_kv_get, _internal_kv_list, _internal_kv_put

from raykiln.launch.admission import Ticket
from raykiln.launch.jobs import TICKET_KEY

HELD_SECONDS = 180.0
"""A job that installs packages or prepares data for longer lets others pass until it is ready."""

_JOB_PREFIX, _JOBS = b"_ray_internal_job_info_", "job"
_ARRIVED = "raykiln-arrived"
_FRESH_SECONDS = 0.25


def mark_arrived(ray_job_id: str) -> None:
    _internal_kv_put(ray_job_id, b"", namespace=_ARRIVED)


class Arrivals:
    def __init__(self) -> None:
        self._settled: set[bytes] = set()
        self._tickets: list[Ticket] = []
        self._read_at = 0.0

    def expected(self) -> list[Ticket]:
        if time.monotonic() - self._read_at > _FRESH_SECONDS:
            found = {key: _ticket(key) for key in set(_internal_kv_list(_JOB_PREFIX, namespace=_JOBS)) - self._settled}
            self._settled |= {key for key, ticket in found.items() if ticket is None}
            self._tickets, self._read_at = list(filter(None, found.values())), time.monotonic()
        return self._tickets


def _ticket(key: bytes) -> Ticket | None:
    with contextlib.suppress(KeyError, TypeError, ValueError):  # It is not Raykiln's, or holds no workers.
        job = json.loads(_internal_kv_get(key, namespace=_JOBS))
        coming = job["status"] in ("PENDING", "RUNNING") and time.time() - job["start_time"] / 1000 < HELD_SECONDS
        if coming and not _internal_kv_exists(key.removeprefix(_JOB_PREFIX), namespace=_ARRIVED):
            return Ticket.from_json(job["metadata"][TICKET_KEY])
    return None

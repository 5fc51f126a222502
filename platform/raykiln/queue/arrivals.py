"""Hold a submitted job's place in the queue until its driver is there to do so.

Drivers take seconds to start, and in no set order. A job's ticket is therefore also in its Ray job's metadata.
"""

import contextlib
import json
import time
from typing import Any

from ray.experimental.internal_kv import _internal_kv_get, _internal_kv_list, _internal_kv_put

from raykiln.cluster.jobs_client import TICKET_KEY
from raykiln.cluster.packages import PACKAGES_VARIABLE
from raykiln.cluster.worker_setup import JOB_PREFIX, JOBS
from raykiln.queue.ledger import Ticket

HELD_SECONDS = 180.0
"""A job that installs packages, or prepares data, for longer lets others pass until it is ready."""
_START_SECONDS = 900.0
"""Ray's own limit for a job to start. A head without CPUs starts one at a time, so a burst of jobs takes minutes."""

_HELD_UNTIL = "raykiln-arrived"
_FRESH_SECONDS = 0.25


def hold_place_until(ray_job_id: str, until: float) -> None:
    _internal_kv_put(ray_job_id, str(until), namespace=_HELD_UNTIL)


def holds_its_place(job: dict[str, Any], mark: bytes | None, now: float) -> bool:
    """`job` is Ray's record of it, and `mark` what its driver has left, if that is up."""
    if job["status"] not in ("PENDING", "RUNNING"):
        return False
    if mark is not None:
        return now < float(mark)
    installing = job["status"] == "PENDING" and PACKAGES_VARIABLE in json.loads(job["runtime_env_json"])["env_vars"]
    return now - float(job["start_time"]) / 1000 < (HELD_SECONDS if installing else _START_SECONDS)


class Arrivals:
    def __init__(self) -> None:
        self._settled: set[bytes] = set()
        self._tickets: list[Ticket] = []
        self._read_at = 0.0

    def expected(self) -> list[Ticket]:
        if time.monotonic() - self._read_at > _FRESH_SECONDS:
            found = {key: _ticket(key) for key in set(_internal_kv_list(JOB_PREFIX, namespace=JOBS)) - self._settled}
            self._settled |= {key for key, ticket in found.items() if ticket is None}
            self._tickets, self._read_at = list(filter(None, found.values())), time.monotonic()
        return self._tickets


def _ticket(key: bytes) -> Ticket | None:
    with contextlib.suppress(KeyError, TypeError, ValueError):  # It is not Raykiln's, or holds no workers.
        job = json.loads(_internal_kv_get(key, namespace=JOBS))
        if holds_its_place(job, _internal_kv_get(key.removeprefix(JOB_PREFIX), namespace=_HELD_UNTIL), time.time()):
            return Ticket.from_json(job["metadata"][TICKET_KEY])
    return None

"""Tell a frozen process from a busy one, and end the job's frozen workers."""

import contextlib
import logging
import os
import signal
import threading
import time
from dataclasses import dataclass

import ray
import ray.exceptions
from ray._private.state import state as global_state
from ray.core.generated import common_pb2, gcs_pb2
from ray.experimental.internal_kv import _internal_kv_del, _internal_kv_list
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from raykiln.cluster.nodes import Address, ping_all
from raykiln.cluster.worker_setup import ROLL

logger = logging.getLogger("raykiln.driver")


_LONGEST_POLL_SECONDS = 30.0


@dataclass(frozen=True)
class Worker:
    node_id: str
    address: Address
    pid: int


def own_workers() -> list[Worker]:
    """Every live Ray process of this job but the driver: actors, and those that run tasks."""
    enrolled = {key.decode().partition("/")[2] for key in _internal_kv_list(_own_prefix(), namespace=ROLL)}
    rows = map(gcs_pb2.WorkerTableData.FromString, global_state._connect_and_get_accessor().get_worker_table())
    return [
        Worker(row.worker_address.node_id.hex(), (row.worker_address.ip_address, row.worker_address.port), row.pid)
        for row in rows
        if row.is_alive and row.worker_type == common_pb2.WORKER and row.worker_address.worker_id.hex() in enrolled
    ]


def forget_own_workers() -> None:
    _internal_kv_del(_own_prefix(), del_by_prefix=True, namespace=ROLL)


def _own_prefix() -> str:
    return f"{ray.get_runtime_context().get_job_id()}/"


class HangWatch:
    """Kills a worker that has been silent for `seconds`. The kind then sees a lost worker like any other."""

    def __init__(self, seconds: float) -> None:
        self._seconds, self._killed = seconds, False
        threading.Thread(target=self._watch, daemon=True).start()

    def take_cause(self) -> str | None:
        """Why a worker was killed since the last call, if one was."""
        killed, self._killed = self._killed, False
        return f"a worker hung for {self._seconds:g} s" if killed else None

    def _watch(self) -> None:
        silent_since: dict[Worker, float] = {}
        while True:
            time.sleep(min(self._seconds / 5, _LONGEST_POLL_SECONDS))
            with contextlib.suppress(ray.exceptions.RayError, OSError):
                workers, asked_at = own_workers(), time.monotonic()
                answers = zip(workers, ping_all([worker.address for worker in workers]), strict=True)
                silent_since = {each: silent_since.get(each, asked_at) for each, said in answers if said == "silent"}
                for worker in (
                    each for each, since in silent_since.items() if time.monotonic() - since >= self._seconds
                ):
                    self._kill(worker)

    def _kill(self, worker: Worker) -> None:
        logger.warning(
            "Worker %d on %s has not answered for %g s. Ending it.", worker.pid, worker.address[0], self._seconds
        )
        self._killed = True
        # `ray.kill` asks the process to exit, and a frozen one does not listen.
        if worker.node_id == ray.get_runtime_context().get_node_id():
            os.kill(worker.pid, signal.SIGKILL)
        else:
            on_its_node = NodeAffinitySchedulingStrategy(worker.node_id, soft=False)
            ray.remote(num_cpus=0, max_retries=0, scheduling_strategy=on_its_node)(_kill).remote(worker.pid)


def _kill(pid: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, signal.SIGKILL)

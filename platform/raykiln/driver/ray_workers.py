"""A job's workers on a cluster: wait for room, see that the nodes have the packages, and watch over an attempt."""

import contextlib
import importlib.util
import os
import pkgutil
import socket
from collections.abc import Iterator, Sequence
from dataclasses import replace

from raykiln.cluster.machine import usable_part
from raykiln.cluster.nodes import cluster_nodes, live_nodes, on_each_node
from raykiln.cluster.packages import PACKAGES_VARIABLE, pip_failure_in
from raykiln.cluster.worker_setup import take_install_failure
from raykiln.driver.children import in_line_since
from raykiln.driver.hang_watch import HangWatch
from raykiln.driver.node_watch import NodeWatch
from raykiln.driver.record_writer import RecordWriter
from raykiln.errors import InputError, WorkerLost
from raykiln.plugins.interface import Kind
from raykiln.queue.admission import Admission
from raykiln.queue.scaling import Demand, may_scale
from raykiln.queue.tickets import Ticket
from raykiln.runs.attempt import Attempt
from raykiln.spec.job import Job
from raykiln.spec.placement import Node, Placement, place, requested, resized
from raykiln.spec.threads import on_own_machine, on_shared_nodes

_ANSWER_SECONDS = 60.0
_NO_GPU_NODE = (
    "No GPU node is up, so the job may train on CPUs. To have one started, set resources.gpus_per_worker to 1. "
    "If CPUs are meant, set it to 0."
)


class RayWorkers:
    def __init__(self, job: Job, writer: RecordWriter, admission: Admission, runs_at_once: int) -> None:
        self.job, self._writer, self._admission, self._runs_at_once = job, writer, admission, runs_at_once
        self._scales, nodes, embedded = may_scale(), cluster_nodes(), writer.record.submission.embedded_ray
        self.planned = requested(job, nodes)[0] if self._scales else place(job, nodes, embedded=embedded)
        wants_gpus = job.resources.gpus_per_worker == "auto" and job.gpu_workers() != 0
        self.warnings = [_NO_GPU_NODE] if self._scales and wants_gpus and not self.planned.gpus_per_worker else []
        self.restart_cause: str | None = None
        self._hangs = HangWatch(job.hang_seconds()[0])
        self._last: Placement | None = None
        self._resized: Placement | None = None
        self._node_ids: set[str] = set()
        self._in_line_since = in_line_since(writer.folder)

    def wait(self) -> Placement:
        if self._last:
            # It goes on with what is free now, and does not wait for other jobs, or for an autoscaler's nodes.
            self._take_what_is_there(self._last)
        # It imports while a new ledger starts. Behind other jobs it does not, as each in a queue would hold the memory.
        if self._admission.start_ledger() and self.job.IMPORT_ENGINE:
            pkgutil.resolve_name(self.job.IMPORT_ENGINE)()
        demand = Demand()

        def waiting(reason: str) -> None:
            if self._scales:
                demand.show(self._ticket(cluster_nodes()).placement)
            self._writer.set(reason=reason + " (the autoscaler has been asked for nodes)" * self._scales)

        try:
            granted = self._admission.wait(self._ticket, waiting, lambda: cluster_nodes(asking=bool(self._last)))
        finally:
            demand.withdraw()
        placement = (self._scales and self._take_what_is_there(granted.placement)) or granted.placement
        _install_packages()
        self._last = placement
        if self._writer.record.submission.embedded_ray:
            return on_own_machine(self.job, placement, usable_part(cluster_nodes()), self._runs_at_once)
        return on_shared_nodes(self.job, placement, cluster_nodes())

    def give_way(self) -> None:
        self._admission.leave()

    @contextlib.contextmanager
    def watching(self, attempt: Attempt[Job]) -> Iterator[None]:
        self._hangs.take_cause()
        self._node_ids = set(live_nodes())
        with NodeWatch(attempt, self._admission) as watch:
            try:
                yield
            finally:
                self.restart_cause = watch.cause

    def explain(self, loss: WorkerLost) -> WorkerLost:
        gone = not self._node_ids <= live_nodes(asking=True).keys()
        cause = self._hangs.take_cause() or ("a node left" if gone else None)
        return WorkerLost(cause) if cause else loss

    def _take_what_is_there(self, placement: Placement) -> Placement | None:
        if len(self.job.worker_counts()) > 1:
            live = cluster_nodes(asking=True)
            self._resized = self._admission.resize(resized(self.job, placement, live), live)
        return self._resized

    def _ticket(self, nodes: list[Node]) -> Ticket:
        # Where nodes come on demand, or one that the job needs has gone, it waits for its fewest workers.
        placement = self._resized or requested(self.job, nodes)[-1]
        if not (self._resized or self._scales):
            with contextlib.suppress(InputError):
                placement = place(self.job, nodes)
        ticket = Ticket.of(str(self._writer.folder.store), self._writer.record.created_at, placement, self.job.priority)
        return replace(ticket, queued_at=self._in_line_since)


def require_packages(kind: Kind) -> None:
    """Find a node that lacks a package before a worker on it does."""
    _install_packages()
    answers = [_lacking(kind.packages), *on_each_node(_lacking, kind.packages, seconds=_ANSWER_SECONDS).values()]
    # A node that does not answer is left to the checks for lost workers.
    short: dict[str, list[str]] = dict(each for each in answers if isinstance(each, tuple) and each[1])
    if short:
        modules = ", ".join(dict.fromkeys(module for missing in short.values() for module in missing))
        raise InputError.at("kind", f"needs {modules}, missing on {', '.join(sorted(short))}. {kind.install_advice()}")


def _install_packages() -> None:
    """A process installs `env.pip` as it starts, and keeps the modules that Ray has imported by then.

    So this has each node do so in a process of no other use, before any worker's time to start is running.
    """
    if PACKAGES_VARIABLE in os.environ:
        take_install_failure()  # A node that failed in an earlier attempt tries again now.
        on_each_node(_lacking, (), seconds=None)
        if failure := take_install_failure():
            raise InputError.at("env.pip", f"on another node than the head, {pip_failure_in(failure) or failure}")


def _lacking(modules: Sequence[str]) -> tuple[str, list[str]]:
    return socket.gethostname(), [module for module in modules if importlib.util.find_spec(module) is None]

"""A driver's dealings with the actor that holds the cluster's ledger."""

import contextlib
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import ray
import ray.exceptions

from raykiln.cluster.nodes import cluster_nodes
from raykiln.queue.ledger import Ledger
from raykiln.queue.shared import HELD_SECONDS, hold_place_until, publish_tickets, published_tickets
from raykiln.queue.tickets import Ticket, held_by_this_process
from raykiln.spec.placement import Node, Placement

T = TypeVar("T")

_WAITING_POLL_SECONDS = 0.5
_HEARTBEAT_SECONDS = 3.0
_LEDGER_NAME = {"name": "ledger", "namespace": "raykiln"}


class _LedgerActor(Ledger):
    """It publishes its tickets, by which the dispatcher sees whether the next job has room."""

    def expected(self) -> list[Ticket]:
        return published_tickets("dispatcher")

    def show(self, ticket: Ticket, nodes: Sequence[Node], now: float | None = None) -> str | None:
        return self._published(super().show(ticket, nodes, now))

    def resize(self, ticket: Ticket, choices: Sequence[Placement], nodes: Sequence[Node]) -> Placement | None:
        return self._published(super().resize(ticket, choices, nodes))

    def leave(self, ticket_id: str) -> None:
        # Nothing stays on an idle cluster. The next driver makes a new ledger.
        if self._published(self.release(ticket_id)):
            ray.actor.exit_actor()

    def _published(self, answer: T) -> T:
        publish_tickets("ledger", self._tickets.values())
        return answer


def _find_or_start_ledger() -> Any:
    options = {**_LEDGER_NAME, "lifetime": "detached", "get_if_exists": True}
    return ray.remote(_LedgerActor).options(num_cpus=0, resources={"node:__internal_head__": 0.001}, **options).remote()


class Admission:
    """One driver's dealings with the ledger."""

    def __init__(self, ray_job_id: str) -> None:
        """`ray_job_id` is that of the Ray job that has held this driver's place so far. A child's is its parent's."""
        self._placeholder: str | None = ray_job_id
        self._ledger: Any = None
        self._ticket: Ticket | None = None
        self._calling = threading.Lock()
        threading.Thread(target=self._keep_showing, daemon=True).start()

    def prepare(self) -> None:
        """Say that the driver is up. Its place is held for a limited time from here."""
        if self._placeholder:
            hold_place_until(self._placeholder, time.time() + HELD_SECONDS)

    def start_ledger(self) -> bool:
        """False if the cluster has one. A new one takes a process's start to answer, and this does not wait for it."""
        with self._calling, contextlib.suppress(ray.exceptions.RayError, ValueError):  # `wait` tries again.
            try:
                self._ledger = self._ledger or ray.get_actor(**_LEDGER_NAME)
            except ValueError:
                self._ledger = _find_or_start_ledger()
                return True
        return False

    def wait(
        self,
        ticket: Callable[[list[Node]], Ticket],
        waiting: Callable[[str], None],
        find_nodes: Callable[[], list[Node]] = cluster_nodes,
    ) -> Ticket:
        """Block until the ticket, which is made anew as the nodes change, is granted."""
        while True:
            nodes = find_nodes()
            with self._calling:
                [self._ticket] = held_by_this_process([ticket(nodes)])
                if (reason := self._show(self._ticket, nodes)) is None:
                    self._ticket = replace(self._ticket, granted=True)
                    return self._ticket
            waiting(reason)
            time.sleep(_WAITING_POLL_SECONDS)

    def resize(self, choices: list[Placement], nodes: list[Node]) -> Placement | None:
        """Swap the granted ticket for the first of these that the ledger has room for. It keeps that for the job."""
        with self._calling, contextlib.suppress(ray.exceptions.RayError):
            if self._ticket and (
                chosen := ray.get(self._ledger.resize.remote(self._ticket, choices, nodes), timeout=10)
            ):
                self._ticket = replace(self._ticket, placement=chosen)
                return self._ticket.placement
        return None

    def leave(self) -> None:
        """Give back the ticket, if there is one."""
        with self._calling, contextlib.suppress(ray.exceptions.RayError):
            ticket, self._ticket = self._ticket, None
            self._arrive()
            if self._ledger:  # Without a ticket too, as this driver may have started it.
                ray.get(self._ledger.leave.remote(ticket.id if ticket else ""), timeout=5)

    def _arrive(self) -> None:
        if self._placeholder and ray.is_initialized():
            hold_place_until(self._placeholder, 0)
            self._placeholder = None

    def _keep_showing(self) -> None:
        while True:
            time.sleep(_HEARTBEAT_SECONDS)
            with self._calling:
                if self._ticket and self._ticket.granted:
                    self._show(self._ticket, [])

    def _show(self, ticket: Ticket, nodes: list[Node]) -> str | None:
        try:
            if self._ledger is None:
                self._ledger = _find_or_start_ledger()
            reason: str | None = ray.get(self._ledger.show.remote(ticket, nodes), timeout=10)
            self._arrive()
            return reason
        except ray.exceptions.GetTimeoutError:
            return "waiting for the cluster's ledger, which is slow to answer"
        except (ray.exceptions.RayActorError, ValueError):
            self._ledger = None
            return "asking the cluster for room"
        except ray.exceptions.RayError:  # The ledger runs the code of the job that made it.
            return "waiting for the jobs of another release of Raykiln to end"

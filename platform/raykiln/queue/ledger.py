"""The ledger that decides when an attempt may start, so that two jobs never each hold half of their workers."""

import time
from collections.abc import Iterable, Sequence
from dataclasses import replace

from raykiln.queue.tickets import Ticket, waiting_for_room
from raykiln.spec.placement import Node, Placement, fits


class Ledger:
    def __init__(self) -> None:
        self._tickets: dict[str, Ticket] = {}

    def expected(self) -> Iterable[Ticket]:
        """Those of the jobs that have no driver yet, or whose drivers are still on their way."""
        return ()

    def show(self, ticket: Ticket, nodes: Sequence[Node], now: float | None = None) -> str | None:
        """None once the ticket is granted, and until then what it waits for."""
        now = time.time() if now is None else now
        # A retry keeps its room, unless it wants other workers or the nodes that held them are gone.
        held = self._tickets.get(ticket.id)
        keeps = bool(held and held.granted and held.placement == ticket.placement and self._has_room(held, nodes))
        self._tickets[ticket.id] = ticket = replace(ticket, granted=ticket.granted or keeps, shown_at=now)
        self._tickets = {each.id: each for each in self._tickets.values() if each.is_held(now)}
        if ticket.granted:
            return None

        running = [each.placement for each in self._tickets.values() if each.granted]
        ahead = [each for each in self._waiting(nodes) if each.id != ticket.id and each.order < ticket.order]
        if not fits([*running, *(each.placement for each in ahead), ticket.placement], nodes):
            return waiting_for_room(ticket.placement, len(ahead))
        self._tickets[ticket.id] = replace(ticket, granted=True)
        return None

    def resize(self, ticket: Ticket, choices: Sequence[Placement], nodes: Sequence[Node]) -> Placement | None:
        """Give a running job the first of `choices` that fits. It grows only into room for which no job waits."""
        others = [each for each in self._tickets.values() if each.id != ticket.id]
        running = [each.placement for each in others if each.granted]
        waiting = [each.placement for each in self._waiting(nodes) if each.id != ticket.id]
        for choice in choices:
            if fits([*running, *(waiting if choice.workers > ticket.placement.workers else ()), choice], nodes):
                self._tickets[ticket.id] = replace(ticket, placement=choice, granted=True, shown_at=time.time())
                return choice
        return None

    def release(self, ticket_id: str) -> bool:
        """Whether the ledger is now empty."""
        self._tickets.pop(ticket_id, None)
        return not self._tickets

    def _has_room(self, held: Ticket, nodes: Sequence[Node]) -> bool:
        """Beside the other running jobs it goes by totals, as `fits` may pack them worse than Ray has."""
        parts = [part for each in self._tickets.values() if each.granted for part in each.placement.parts()]
        return (
            fits([held.placement], nodes)
            and sum(part.workers * part.cpus_per_worker for part in parts) <= sum(node.cpus for node in nodes)
            and sum(part.workers * part.gpus_per_worker for part in parts) <= sum(node.gpus for node in nodes)
        )

    def _waiting(self, nodes: Sequence[Node]) -> list[Ticket]:
        """A job that this cluster could not hold even when idle must not block those behind it."""
        tickets = {each.id: each for each in self.expected()} | self._tickets
        return [each for each in tickets.values() if not each.granted and fits([each.placement], nodes)]

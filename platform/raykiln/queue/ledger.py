"""The ledger that decides when an attempt may start, so that two jobs never each hold half of their workers."""

import json
import time
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, replace

from raykiln.spec.placement import Node, Placement, fits

SILENCE_SECONDS = 30.0
"""A ticket that is not shown for this long is a dead driver's."""


@dataclass(frozen=True)
class Ticket:
    id: str
    placement: Placement
    priority: int = 0
    queued_at: float = 0.0
    granted: bool = False
    """Drivers keep showing a granted ticket, so a new ledger learns from them what runs."""

    @classmethod
    def of(cls, folder: str, created_at: float, placement: Placement, priority: int) -> "Ticket":
        """By its folder, as runs on two storages may have the same id."""
        return cls(f"{folder}@{created_at:.3f}", placement, priority, created_at)

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> "Ticket":
        values = json.loads(text)
        return cls(**values | {"placement": Placement(**values["placement"])})


class Ledger:
    def __init__(self) -> None:
        self._tickets: dict[str, Ticket] = {}
        self._seen_at: dict[str, float] = {}

    def expected(self) -> Iterable[Ticket]:
        """Those of submitted jobs whose drivers are still on their way."""
        return ()

    def show(self, ticket: Ticket, nodes: Sequence[Node], now: float | None = None) -> str | None:
        """None once the ticket is granted, and until then what it waits for."""
        now = time.monotonic() if now is None else now
        self._seen_at[ticket.id] = now
        # A retry keeps its room, unless it wants other workers or the nodes that held them are gone.
        held = self._tickets.get(ticket.id)
        if not (held and held.granted and held.placement == ticket.placement and fits([held.placement], nodes)):
            self._tickets[ticket.id] = ticket
        for silent in [each for each, seen_at in self._seen_at.items() if now - seen_at > SILENCE_SECONDS]:
            self.release(silent)
        if self._tickets[ticket.id].granted:
            return None

        running = [each.placement for each in self._tickets.values() if each.granted]
        ahead = [each for each in self._waiting(nodes) if each.id != ticket.id and _order(each) < _order(ticket)]
        if not fits([*running, *(each.placement for each in ahead), ticket.placement], nodes):
            behind = f", behind {len(ahead)} in the queue" if ahead else ""
            return f"waiting for room for {ticket.placement}{behind}"
        self._tickets[ticket.id] = replace(ticket, granted=True)
        return None

    def resize(self, ticket: Ticket, choices: Sequence[Placement], nodes: Sequence[Node]) -> Placement | None:
        """Give a running job the first of `choices` that fits. It grows only into room for which no job waits."""
        others = [each for each in self._tickets.values() if each.id != ticket.id]
        running = [each.placement for each in others if each.granted]
        waiting = [each.placement for each in self._waiting(nodes) if each.id != ticket.id]
        for choice in choices:
            if fits([*running, *(waiting if choice.workers > ticket.placement.workers else ()), choice], nodes):
                self._tickets[ticket.id] = replace(ticket, placement=choice, granted=True)
                self._seen_at.setdefault(ticket.id, time.monotonic())
                return choice
        return None

    def release(self, ticket_id: str) -> bool:
        """Whether the ledger is now empty."""
        self._tickets.pop(ticket_id, None)
        self._seen_at.pop(ticket_id, None)
        return not self._tickets

    def _waiting(self, nodes: Sequence[Node]) -> list[Ticket]:
        """A job that this cluster could not hold even when idle must not block those behind it."""
        tickets = {each.id: each for each in self.expected()} | self._tickets
        return [each for each in tickets.values() if not each.granted and fits([each.placement], nodes)]


def _order(ticket: Ticket) -> tuple[int, float, str]:
    return -ticket.priority, ticket.queued_at, ticket.id

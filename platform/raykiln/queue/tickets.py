"""A claim to room on the cluster, and the order of such claims."""

import json
import os
import time
from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace

from raykiln.runs.lease import machine_id, process_start
from raykiln.spec.placement import Placement

SILENCE_SECONDS = 30.0
"""A ticket that is not shown for this long is a dead process's, unless that process is seen to live."""


@dataclass(frozen=True)
class Ticket:
    id: str
    placement: Placement
    priority: int = 0
    queued_at: float = 0.0
    granted: bool = False
    """Drivers keep showing a granted ticket, so a new ledger learns from them what runs."""
    holder: tuple[str | None, int, float | None] | None = None
    """The machine, the id and the start of its process."""
    shown_at: float = 0.0

    @classmethod
    def of(cls, folder: str, created_at: float, placement: Placement, priority: int) -> "Ticket":
        """By its folder, as runs on two storages may have the same id."""
        return cls(f"{folder}@{created_at:.3f}", placement, priority, created_at)

    @property
    def order(self) -> tuple[int, float, str]:
        return -self.priority, self.queued_at, self.id

    def is_held(self, now: float) -> bool:
        """On a busy head a live driver may be silent for long, and must not lose its place for that."""
        if now - self.shown_at <= SILENCE_SECONDS:
            return True
        machine, pid, start = self.holder or (None, 0, None)
        return machine is not None and machine == machine_id() and process_start(pid) == start


def held_by_this_process(tickets: Iterable[Ticket]) -> list[Ticket]:
    holder, now = (machine_id(), os.getpid(), process_start(os.getpid())), time.time()
    return [replace(ticket, holder=holder, shown_at=now) for ticket in tickets]


def waiting_for_room(placement: Placement, ahead: int) -> str:
    return f"waiting for room for {placement}" + f", behind {ahead:,} in the queue" * bool(ahead)


def to_json(tickets: Iterable[Ticket]) -> str:
    return json.dumps([asdict(ticket) for ticket in tickets])


def from_json(text: str | bytes) -> list[Ticket]:
    return [Ticket(**values | {"placement": Placement(**values["placement"])}) for values in json.loads(text)]

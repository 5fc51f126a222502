"""Which waiting jobs get a driver now. It follows the ledger's rule, so that a driver seldom starts only to wait."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from raykiln.queue.spool import Entry
from raykiln.queue.tickets import Ticket, waiting_for_room
from raykiln.spec.placement import Node, fits


@dataclass(frozen=True)
class Turns:
    starting: list[Entry] = field(default_factory=list)
    waiting: list[tuple[Entry, Ticket, str]] = field(default_factory=list)
    """In order, each with its reason."""
    expected: list[Ticket] = field(default_factory=list)
    """Those for which the ledger must keep room."""


def ticket_of(entry: Entry, nodes: Sequence[Node], scales: bool) -> Ticket:
    """Where nodes come on demand, or one that the job needs has gone, it waits for its fewest workers."""
    preferred, fewest = entry.placements[0], entry.placements[-1]
    placement = preferred if not scales and fits([preferred], nodes) else fewest
    return Ticket.of(entry.folder, entry.created_at, placement, entry.priority)


def take_turns(
    entries: Iterable[Entry], others: Sequence[Ticket], nodes: Sequence[Node], scales: bool, rejoining: bool
) -> Turns:
    """`others` are the tickets of the jobs that have drivers. `rejoining` says that the head has just started."""
    queue = sorted(((ticket_of(each, nodes, scales), each) for each in entries), key=lambda pair: pair[0].order)
    own = {ticket.id for ticket, _ in queue}
    running = [each.placement for each in others if each.granted and each.id not in own]
    rivals = [each for each in others if not each.granted and each.id not in own and fits([each.placement], nodes)]
    turns, blocked, behind_a_parent = Turns(), 0, False
    for ticket, entry in queue:
        if not fits([ticket.placement], nodes):
            more = "" if scales else ", which takes more nodes than are up"
            turns.waiting.append((entry, ticket, waiting_for_room(ticket.placement, 0) + more))
            # Else each node that comes back would go to a later job.
            blocked += rejoining and entry.had_a_driver
            continue
        # A sweep's later trials queue behind other sweeps, so by age alone every waiting sweep would get a driver.
        ahead = [
            each
            for each in rivals
            if each.order < ticket.order or (entry.has_children and each.priority >= ticket.priority)
        ]
        # One that was going before its driver died does not give its room to the next.
        if entry.begun or (
            not blocked and fits([*running, *(each.placement for each in ahead), ticket.placement], nodes)
        ):
            turns.starting.append(entry)
            turns.expected.append(ticket)
            rivals.append(ticket)
            continue
        turns.waiting.append((entry, ticket, waiting_for_room(ticket.placement, len(ahead) + blocked)))
        blocked += 1
        # It waits for those trials, so they cannot wait for it, or for a job behind it.
        if not (behind_a_parent := behind_a_parent or entry.has_children):
            turns.expected.append(ticket)
    return turns

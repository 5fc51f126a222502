from dataclasses import replace

from raykiln.queue.ledger import Ledger
from raykiln.queue.tickets import SILENCE_SECONDS, Ticket, from_json, held_by_this_process, to_json
from raykiln.spec.placement import Node, Placement

NODES = [Node(cpus=2)]


def ticket(name, workers, priority=0, at=0):
    return Ticket(name, Placement(workers), priority, at)


def test_jobs_start_whole_by_priority_and_then_by_arrival():
    ledger, order = Ledger(), ["running"]
    assert ledger.show(ticket("running", 2), NODES) is None
    waiting = [ticket("late", 2, at=3), ticket("early", 2, at=1), ticket("urgent", 2, priority=5, at=4)]
    assert all("waiting for room for 2 workers" in ledger.show(each, NODES) for each in waiting)
    while waiting:
        ledger.release(order[-1])
        [granted] = [each for each in waiting if ledger.show(each, NODES) is None]
        waiting.remove(granted)
        order.append(granted.id)
    assert order == ["running", "urgent", "early", "late"]


def test_a_small_job_cannot_starve_a_large_one_ahead_of_it():
    ledger = Ledger()
    ledger.show(ticket("running", 1), NODES)
    ledger.show(ticket("large", 2, at=1), NODES)
    assert "behind 1" in ledger.show(ticket("small", 1, at=2), NODES)


def test_a_job_that_no_longer_fits_the_cluster_blocks_nobody():
    ledger = Ledger()
    assert ledger.show(ticket("too large", 3), NODES)
    assert ledger.show(ticket("small", 1, at=2), NODES) is None


def test_a_new_ledger_learns_what_runs_and_forgets_a_silent_driver():
    ledger = Ledger()
    ledger.show(replace(ticket("running", 2), granted=True), [], now=0)
    assert ledger.show(ticket("next", 1), NODES, now=1)
    assert ledger.show(ticket("next", 1), NODES, now=SILENCE_SECONDS + 1) is None


def test_a_silent_driver_that_lives_keeps_its_room_and_its_place():
    ledger = Ledger()
    running, early = from_json(to_json(held_by_this_process([ticket("running", 2), ticket("early", 2, at=1)])))
    assert ledger.show(running, NODES, now=0) is None and ledger.show(early, NODES, now=0)
    assert "behind 1" in ledger.show(ticket("late", 1, at=2), NODES, now=100 * SILENCE_SECONDS)


def test_a_retry_keeps_its_room_only_while_that_room_exists():
    ledger = Ledger()
    ledger.show(ticket("retried", 2), NODES)
    ledger.show(ticket("urgent", 1, priority=9), NODES)
    assert ledger.show(ticket("retried", 2), NODES) is None
    assert ledger.show(ticket("retried", 1), NODES) is None
    assert ledger.show(ticket("urgent", 1, priority=9), NODES) is None
    assert ledger.show(ticket("retried", 1), [])


def test_a_job_that_has_lost_a_node_does_not_take_the_room_of_another():
    ledger, more = Ledger(), [*NODES, Node(cpus=1)]
    assert ledger.show(ticket("stays", 1), more) is ledger.show(ticket("moves", 2), more) is None
    assert "waiting for room" in ledger.show(ticket("moves", 2), NODES)
    assert ledger.show(ticket("moves", 2), more) is None


def test_a_job_grows_only_into_room_that_no_other_has_or_waits_for():
    ledger, small, large = Ledger(), [Node(2)], [Node(2), Node(2)]
    assert ledger.show(Ticket("elastic", Placement(2)), small) is None
    assert ledger.show(Ticket("waiting", Placement(1)), small)
    counts = [Placement(count) for count in (4, 3, 2, 1)]
    assert ledger.resize(Ticket("elastic", Placement(2)), counts, large) == Placement(3)
    assert ledger.show(Ticket("waiting", Placement(1)), large) is None
    assert ledger.show(Ticket("late", Placement(1)), large)
    # A node goes. It shrinks to what the running job leaves, and does not give way to the waiting one.
    assert ledger.resize(Ticket("elastic", Placement(3)), counts, small) == Placement(1)


def test_a_job_whose_driver_is_on_its_way_keeps_its_place():
    ledger, urgent = Ledger(), ticket("urgent", 2, priority=5, at=9)
    ledger.expected = lambda: from_json(to_json([urgent]))
    assert "behind 1" in ledger.show(ticket("early", 1), NODES)
    assert ledger.show(urgent, NODES) is None
    ledger.expected = list
    ledger.release("urgent")
    assert ledger.show(ticket("early", 1), NODES) is None

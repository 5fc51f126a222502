"""The dispatcher on a real spool, with Ray stood in for. tests/end_to_end/test_queue.py has it on a real head."""

import os
import random
import time
from dataclasses import replace

import pytest

from raykiln.queue.board import ENTRY_PREFIX, WITHDRAWAL_PREFIX
from raykiln.queue.dispatcher import Dispatcher
from raykiln.queue.head import Launch
from raykiln.queue.spool import Entry, Spool, job_before
from raykiln.queue.tickets import Ticket
from raykiln.spec.placement import Node, Placement
from raykiln.storage.store import Store
from support.leaks import files_that_hold

CODE = "gcs://code"


class Head:
    def __init__(self):
        self.store, self.launches, self.granted, self.started = {}, {}, {}, []
        self.cpus, self.scales, self.wanting = 2, False, []

    def uploads(self, prefix):
        return [uri for uri in self.store if uri.startswith(prefix)]

    def read(self, uri):
        return self.store.get(uri)

    def delete(self, uri):
        del self.store[uri]

    def nodes(self):
        return [Node(self.cpus)], self.scales

    def tickets(self):
        return list(self.granted.values())

    def launch(self, entry):
        return self.launches.get(entry.job_id)

    def start(self, entry, packages):
        assert packages == [b"the code"] and entry.job_id not in self.launches
        self.launches[entry.job_id] = Launch("going", holds_place=True)
        self.started.append(entry)

    def forget(self, entry):
        pass

    def expect(self, tickets):
        self.expected = [ticket.id.partition("@")[0] for ticket in tickets]

    def show(self, board):
        self.reasons = board.reasons

    def stand_in(self, waiting, wanting):
        self.wanting = wanting


class Cluster:
    def __init__(self, folder):
        self.spool, self.count = Spool(Store(folder), "the-token"), 0
        self.restart()

    def restart(self):
        self.head = Head()
        self.dispatcher = Dispatcher(self.spool, self.head)

    def send(self, name, workers=(2,), **settings):
        self.count += 1
        values = {"folder": name, "created_at": self.count, "queued_at": 0, "labels": {"run": name, "name": "n"}}
        values |= {"command": "drive", "closing_command": "close", "packages": [CODE], **settings}
        entry = Entry(name=name, placements=list(map(Placement, workers)), **values)
        self.head.store |= {f"{ENTRY_PREFIX}{name}": entry.model_dump_json().encode(), CODE: b"the code"}

    def withdraw(self, name):
        self.head.store[f"{WITHDRAWAL_PREFIX}{name}"] = name.encode()

    def turn(self):
        """The Ray jobs that it starts."""
        self.head.started = []
        self.dispatcher.take_in()
        self.dispatcher.turn()
        return [entry.job_id for entry in self.head.started]

    def arrive(self, name, granted=True):
        entry = self.dispatcher.entries[name]
        ticket = Ticket.of(entry.folder, entry.created_at, entry.placements[0], entry.priority)
        self.head.granted[name], self.head.launches[entry.job_id] = (
            replace(ticket, granted=granted),
            Launch("going", has_a_driver=True),
        )

    def end(self, job_id, state="succeeded"):
        self.head.launches[job_id] = Launch(state)
        self.head.granted.pop(job_id, None)


@pytest.fixture
def queue(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    return Cluster(tmp_path / "queue")


def test_jobs_start_one_at_a_time_in_order_across_restarts_of_the_head(queue):
    priorities = dict(enumerate(random.Random(0).choices(range(3), k=60)))
    for number, priority in priorities.items():
        queue.send(str(number), priority=priority)
    for place, number in enumerate(sorted(priorities, key=lambda number: (-priorities[number], number))):
        assert queue.turn() == [str(number)]
        if place % 20 == 3:
            queue.restart()
            assert queue.turn() == [str(number)]
        assert queue.turn() == []
        queue.arrive(str(number))
        assert queue.turn() == []
        queue.end(str(number))
    assert (queue.turn(), queue.head.reasons, queue.spool.store.files()) == ([], {}, {})


def test_a_waiting_job_says_why_and_no_small_one_passes_it(queue):
    for name, workers in {"runs": 1, "large": 2, "small": 1, "huge": 3}.items():
        queue.send(name, [workers])
    assert queue.turn() == ["runs"]
    assert queue.head.reasons["large"] == "waiting for room for 2 workers with 1 CPU each, behind 1 in the queue"
    assert "behind 2" in queue.head.reasons["small"] and "more nodes than are up" in queue.head.reasons["huge"]
    assert queue.head.expected == ["runs", "large", "small"]


def test_after_a_restart_a_job_waits_for_its_nodes_and_an_elastic_one_takes_what_is_there(queue):
    queue.send("fixed", [4])
    queue.send("elastic", [4, 2])
    queue.head.cpus = 0
    assert queue.turn() == []
    queue.head.cpus = 2
    assert queue.turn() == ["elastic"]


def test_waiting_jobs_ask_an_autoscaler_for_their_fewest_workers(queue):
    queue.head.scales = True
    queue.send("large", [8, 4])
    assert queue.turn() == []
    assert [each.placement.workers for each in queue.head.wanting] == [4]
    assert "the autoscaler has been asked" in queue.head.reasons["large"]


def test_a_dead_drivers_job_starts_again_ahead_of_the_next_and_not_for_ever(queue):
    queue.send("dies", retries=1)
    queue.turn()
    queue.send("next", priority=0)
    job_id = "dies"
    while not queue.dispatcher.entries["dies"].closing:
        queue.end(job_id, "died")
        started = queue.turn()
        assert job_before(started[-1]) == job_id
        job_id = started[-1]
    assert (started, job_id) == (["next", "dies_5"], "dies_5")
    queue.end(job_id, "died")
    assert (queue.turn(), list(queue.head.reasons)) == ([], ["next"])


@pytest.mark.parametrize("state", ["never started", "no storage"])
def test_a_new_job_whose_driver_cannot_start_is_closed_and_not_tried_again(queue, state):
    queue.send("bad", retries=3, queued_at=time.time())
    queue.turn()
    queue.end("bad", state)
    assert queue.turn() == ["bad_1"] and queue.head.started[0].closing


def test_an_outage_of_one_storage_costs_no_job_its_place_and_holds_up_no_other_storage(queue, monkeypatch):
    for name in ("a", "b"):
        queue.send(name, folder=f"/away/{name}")
    assert queue.turn() == ["a"]
    clock = time.time()
    monkeypatch.setattr(time, "time", lambda: clock)
    for tries in range(10):
        queue.end(queue.dispatcher.entries["a"].job_id, "no storage")
        queue.send(other := f"other{tries}", folder=f"/here/{tries}")
        assert queue.turn() == [other] and "waiting for its storage" in queue.head.reasons["b"]
        queue.end(other)
        clock += 60
        assert queue.turn() == [f"a_{tries + 1}"] and not queue.head.started[0].closing


def test_the_nodes_that_rejoin_a_restarted_head_go_to_the_job_that_had_them(queue):
    queue.send("large")
    queue.turn()
    queue.arrive("large")
    queue.send("small", [1])
    queue.turn()
    queue.restart()
    queue.head.cpus = 1
    assert queue.turn() == []
    queue.head.cpus = 2
    assert queue.turn() == ["large"]


def test_a_job_that_awaits_a_run_takes_no_room_and_then_has_its_own_place(queue):
    queue.send("first", [1])
    queue.send("second", [2], awaits=["first"])
    queue.send("beside", [1])
    queue.send("later", [1])
    assert queue.turn() == ["first", "beside"]
    assert queue.head.reasons["second"] == "waiting for run first (n)"
    queue.arrive("beside")
    queue.end("first")
    assert queue.turn() == []
    queue.end("beside")
    assert queue.turn() == ["second"]


def test_jobs_that_await_a_failed_run_need_no_room_to_fail_and_do_so_a_few_at_a_time(queue):
    queue.send("first", [1])
    queue.send("beside", [1])
    for name in "abc":
        queue.send(name, awaits=["beside", "first"])
    queue.turn()
    queue.end("first", "ended")
    assert (queue.turn(), queue.turn()) == (["a", "b"], [])
    queue.end("a", "ended")
    assert queue.turn() == ["c"]


def test_waiting_sweeps_get_no_driver_while_a_trial_waits_and_that_trial_does_not_wait_for_them(queue):
    queue.send("sweep", has_children=True)
    queue.send("plain")
    queue.head.granted["trial"] = Ticket("trial", Placement(2), queued_at=99)
    assert (queue.turn(), queue.head.expected) == ([], [])
    queue.head.granted.clear()
    assert (queue.turn(), queue.head.expected) == (["sweep"], ["sweep", "plain"])


def test_a_withdrawn_job_never_starts_and_a_resumed_one_replaces_its_entry(queue):
    for name in ("runs", "stopped", "old"):
        queue.send(name)
    queue.turn()
    queue.withdraw("stopped")
    queue.send("new", folder="old")
    queue.turn()
    queue.restart()
    assert (queue.turn(), sorted(queue.head.reasons)) == (["runs"], ["new", "runs"])


def test_secrets_outlast_the_head_and_only_its_token_opens_them(queue):
    private = {"variables": {"KEY": "a-very-secret-value"}, "hidden": ["a-very-secret-value"]}
    queue.send("secret", private=private)
    queue.turn()
    assert not files_that_hold("a-very-secret-value", queue.spool.store.root)
    assert not Spool(queue.spool.store, "another-token").entries()
    queue.restart()
    assert queue.turn() == ["secret"] and queue.head.started[0].private == private


def test_without_a_token_secrets_are_not_saved_at_all(queue):
    queue.spool = Spool(queue.spool.store, None)
    queue.restart()
    queue.send("secret", [1], private={"hidden": ["a-very-secret-value"]})
    queue.send("plain", [1])
    assert queue.turn() == ["secret", "plain"]
    assert [entry.name for entry in queue.spool.entries()] == ["plain"]


def test_a_damaged_entry_or_a_bad_upload_costs_no_other_job(queue):
    queue.send("damaged")
    queue.send("whole")
    queue.head.store[f"{ENTRY_PREFIX}junk"] = b"junk"
    queue.turn()
    queue.spool.store.write("damaged.json", b"{")
    queue.restart()
    assert queue.turn() == ["whole"]

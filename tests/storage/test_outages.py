"""A real S3 server behind a proxy that drops, cuts and throttles. The minutes pass on a fake clock."""

import itertools
import os
import random
import sys
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import Mock

import boto3
import pytest

from raykiln.api import runs
from raykiln.driver import record_writer as writer
from raykiln.driver.attempt_loop import AttemptLoop
from raykiln.driver.sweeps import ray_tune
from raykiln.driver.sweeps.trials import Trial, write_trials
from raykiln.errors import StorageError, StorageUnavailable
from raykiln.plugins.interface import Objective
from raykiln.runs import lease
from raykiln.runs.folder import StopRequest
from raykiln.runs.journal import Progress, read_metrics
from raykiln.runs.lease import Leases
from raykiln.storage import s3_client, s3_transfer
from raykiln.storage.store import open_store
from support.runs import make_run
from support.s3_proxy import DROP, LOSE_ANSWER, SLOW_DOWN, Cut, Refuse

MIB = 1 << 20


@pytest.fixture
def store(bucket, proxy, clock, monkeypatch):
    """It has answered once. Its parts are the smallest that S3 takes."""
    monkeypatch.setattr(lease, "time", clock)
    monkeypatch.setattr(s3_transfer, "PART_BYTES", 5 * MIB)
    s3_client._server.cache_clear()
    (store := open_store(bucket)).write("first", b"contact")
    return store


def outage(proxy, clock, minutes, faults=(DROP,), at_its_end=lambda: None):
    end, turns = clock.now + 60 * minutes, itertools.cycle(faults)

    def fault(request):
        if clock.now < end:
            return next(turns)
        proxy.fault = lambda request: None
        at_its_end()
        return None

    proxy.fault = fault


def test_a_write_and_a_read_ride_out_ten_minutes_and_say_so(store, proxy, clock, caplog):
    began = clock.now
    outage(proxy, clock, 10, (DROP, SLOW_DOWN, Refuse(500, "InternalError"), Refuse(429, "TooManyRequests")))
    store.write("a", b"kept")
    outage(proxy, clock, 10)
    assert store.read("a") == b"kept"
    assert 1200 <= clock.now - began <= 1210
    assert len(proxy.requests) < 1200 / 2, "It backs off."
    assert caplog.text.count("Trying again for up to 12 min") == caplog.text.count("answers again") == 2


def test_every_call_survives_a_server_that_fails_every_other_request(store, proxy, tmp_path):
    faults, data = itertools.cycle([DROP, None, SLOW_DOWN, None, LOSE_ANSWER, None, Cut(1), None]), os.urandom(11 * MIB)
    proxy.fault = lambda request: next(faults)
    store.write_chunks("in/large", (data[first : first + MIB + 1] for first in range(0, len(data), MIB + 1)))
    store.write("in/empty", b"", exclusive=True)
    (store / "out").copy_from(store / "in")
    store.remove("in")
    assert (store.names(), store.exists("in")) == (["first", "out"], False)
    assert (store / "out").files() == {"empty": 0, "large": len(data)}
    assert (store.path("out/large").read_bytes(), store.path("out/empty").read_bytes()) == (data, b"")


def test_a_wrong_address_and_a_refusal_fail_in_seconds_and_a_lasting_outage_once(store, proxy, clock, monkeypatch):
    def seconds_to_fail(words):
        began = clock.now
        with pytest.raises(StorageError, match=words):
            store.write("a", b"")
        return clock.now - began

    proxy.fail(Refuse(403, "AccessDenied"))
    assert seconds_to_fail("must be allowed") == 0
    outage(proxy, clock, 1000)
    assert 600 < seconds_to_fail("tried for 12 minutes") < 900
    assert seconds_to_fail("cannot be reached") < 5
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:1")
    assert seconds_to_fail("Check AWS_ENDPOINT_URL") < 5


def test_a_broken_read_goes_on_from_where_it_stopped(store, proxy):
    store.write("a", data := os.urandom(MIB))
    reads = {data: lambda: b"".join(store.chunks("a")), data[7:950_007]: lambda: store.read("a", 7, 950_000)}
    for expected, read in reads.items():
        proxy.requests.clear()
        proxy.fault = lambda request: Cut(300_000)
        assert read() == expected
        starts = [int(each.headers["Range"].removeprefix("bytes=").split("-")[0]) for each in proxy.requests[1:]]
        assert len(starts) == 3 and starts == sorted(set(starts))
        assert len({each.headers["If-Match"] for each in proxy.requests[1:]} - {None}) == 1


def test_a_read_never_joins_two_versions(store, proxy):
    def cut_and_then_replace():
        store.write("a", b"o" * MIB)
        yield Cut(300_000)
        store.write("a", b"n" * MIB)

    def is_read(request):
        return request.method == "GET"

    faults = cut_and_then_replace()
    proxy.fault = lambda request: next(faults, None) if is_read(request) else None
    assert store.read("a") == b"n" * MIB
    faults = cut_and_then_replace()
    with pytest.raises(StorageUnavailable, match="replaced while it was read"):
        store.digest("a")


def test_a_conflict_is_tried_again_and_a_lost_answer_is_told_from_a_rival(store, proxy):
    proxy.fail(Refuse(409, "ConditionalRequestConflict"))
    assert Leases(store).claim(1)
    proxy.fail(LOSE_ANSWER)
    assert Leases(store).claim(2)
    # The clock stands still, so this rival writes the very bytes that are there.
    proxy.fail(DROP)
    assert not Leases(store).claim(2)


def test_parts_follow_the_size_and_an_upload_leaves_none_behind(store, proxy, monkeypatch):
    monkeypatch.setattr(s3_transfer, "MOST_PARTS", 2)
    proxy.fail(LOSE_ANSWER, when=lambda request: request.method == "POST" and "uploadId" in request.path)
    with store.writing("a") as path:
        path.write_bytes(data := os.urandom(12 * MIB))
    assert [int(each.headers["Content-Length"]) for each in proxy.requests if "partN" in each.path] == [6 * MIB] * 2
    assert store.read("a") == data
    proxy.fail(Refuse(403, "AccessDenied"), when=lambda request: "partNumber=2" in request.path)
    with pytest.raises(StorageError):
        store.write("a", data)
    place = {"Bucket": "runs", "Prefix": "/".join([*store.root.parts[2:], "a"])}
    assert "Uploads" not in boto3.client("s3").list_multipart_uploads(**place)


def test_ctrl_c_ends_an_upload_that_waits(store, proxy):
    def chunks():
        yield bytes(10 * MIB)
        raise KeyboardInterrupt

    proxy.fault = lambda request: DROP if "partNumber" in request.path else None
    with pytest.raises(KeyboardInterrupt):
        store.write_chunks("a", chunks())
    assert len(proxy.requests) < 50


@pytest.mark.parametrize("size", [None, 313 << 30, 5 << 40])
def test_ten_thousand_parts_hold_five_tebibytes(size):
    parts = list(itertools.islice(s3_transfer.part_sizes(size), 10_000))
    assert sum(parts) >= (size or 5 << 40) and 5 * MIB <= min(parts) <= max(parts) <= 5 << 30


def test_a_look_for_a_stop_never_waits_and_finds_it_after_the_outage(store, proxy, clock):
    (folder := make_run(store)).request_stop(StopRequest("enough"))
    began, proxy.fault = clock.now, lambda request: DROP
    assert (folder.stop_request(), folder.restart_requested(1), clock.now) == (None, False, began)
    proxy.fail()
    assert folder.stop_request() == StopRequest("enough")


def test_a_driver_is_not_taken_for_dead_because_the_storage_was_down(store, proxy, clock, monkeypatch):
    folder = make_run(store, status="running")
    folder.leases.claim(1)
    with monkeypatch.context() as elsewhere:
        elsewhere.setattr(lease, "machine_id", lambda: "the head")
        assert folder.leases.renew(1)
    outage(proxy, clock, 10)
    assert folder.state().status == "running"
    clock.sleep(61)
    assert folder.state().status == "failed"


@pytest.fixture
def held(store, monkeypatch):
    """A driver's record writer, without its thread."""
    monkeypatch.setattr(writer.RecordWriter, "_keep_renewing", lambda self: None)
    folder = make_run(store, status="running")
    folder.leases.claim(1)
    return writer.RecordWriter(folder, give_up=sys.exit)


def test_a_record_that_has_waited_does_not_overwrite_that_of_a_second_driver(held, proxy, clock, monkeypatch):
    def down_from_the_write_on(request):
        if request.method == "PUT" and request.path.endswith("run.json"):
            outage(proxy, clock, 1, at_its_end=lambda: held.folder.leases.claim(2))
            return DROP
        return None

    proxy.fault = down_from_the_write_on
    with pytest.raises(SystemExit):
        held.set(reason="the first driver's")
    assert held.folder.record().reason != "the first driver's"


@pytest.mark.parametrize(("retries", "succeeds"), [(1, True), (0, False)])
def test_an_outage_that_outlasts_the_wait_takes_a_retry(held, proxy, clock, monkeypatch, retries, succeeds):
    def attempt(self):
        if held.number == 1:
            outage(proxy, clock, 13)
        held.folder.artifacts.write("model", b"")
        return {"attempt": held.number}

    monkeypatch.setattr(AttemptLoop, "_prepare", lambda self: None)
    monkeypatch.setattr(AttemptLoop, "_attempt", lambda self, *_: attempt(self))
    job = SimpleNamespace(retries=retries)
    run = AttemptLoop(SimpleNamespace(children=lambda job: {}, baselines=lambda job: {}), job, held, Mock()).run
    if succeeds:
        assert run() == {"attempt": 2}
        assert held.folder.record().attempts[0].outcome == "the storage did not answer"
    else:
        with pytest.raises(StorageUnavailable, match="0 retries are used up"):
            run()


def test_a_busy_run_writes_once_in_a_few_seconds_and_loses_no_point(held, proxy, clock, monkeypatch):
    journal, steps, began = held.folder.journal(1), itertools.count(1), clock.now

    def work_for(seconds):
        for _ in range(max(1, round(seconds / 5))):
            held.folder.leases.renew(1)
            clock.sleep(seconds / max(1, round(seconds / 5)))
        journal.log(step := next(steps), {"loss": random.random()})
        journal.set_progress(Progress(step, 1000))
        return clock.now - began > 180

    proxy.requests.clear()
    monkeypatch.setattr(journal, "_closed", SimpleNamespace(wait=work_for))
    journal._flush_until_closed()
    assert 180 / sum(each.method == "PUT" for each in proxy.requests) > 3
    journal.flush()
    assert [step for step, _ in read_metrics(held.folder.metrics)["loss"]] == list(range(1, next(steps)))


@pytest.mark.parametrize("who", ["wait", "logs", "a sweep's watcher"])
def test_following_a_run_lists_the_bucket_seldom(held, proxy, clock, monkeypatch, who):
    """A listing costs as much as a write."""
    folder, began = held.folder, clock.now
    write_trials(folder, [trial := Trial(1, folder.store.name, 0, {}, 0)])

    def sleep(seconds):
        clock.sleep(seconds)
        if clock.now - began >= 4:
            write_trials(folder, [replace(trial, outcome="stopped")])
            folder.write_record(held.record.ended("stopped", None, clock.now))

    for module in (runs, ray_tune):
        monkeypatch.setattr(module, "time", SimpleNamespace(sleep=sleep, monotonic=clock.monotonic))
    monkeypatch.setattr(ray_tune.tune, "report", lambda values: None)
    run = runs.Run(folder)
    proxy.requests.clear()
    if who == "a sweep's watcher":
        s3_client._server.cache_clear()  # It is a new process.
        outage(proxy, clock, 0.5, at_its_end=proxy.requests.clear)
        began += 35
        ray_tune._watch({"number": 1}, str(folder.store), Objective("loss"))
    else:
        run.wait() if who == "wait" else list(run.follow_logs())
    assert sum("list-type=" in each.path for each in proxy.requests) in range(1, 21)

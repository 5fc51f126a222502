"""A run that a queue holds: how it reads without a driver, and how the next driver takes it."""

import shutil
import time
from dataclasses import replace

import pytest

import raykiln
from raykiln.client import startup_status, submission
from raykiln.client.target import Target
from raykiln.cluster.jobs_client import JobsClient
from raykiln.driver.children import in_line_since
from raykiln.driver.takeover import take_run
from raykiln.errors import InputError
from raykiln.queue.board import Board
from raykiln.runs.folder import DRIVER_DIED, RunFolder, StopRequest
from raykiln.runs.lease import UNSTARTED_SECONDS
from raykiln.storage.store import Store
from support.runs import make_run


def queued(storage, retries=2, **changes):
    folder = make_run(storage, **changes)
    held = folder.record().submission.model_copy(update={"job_id": "job", "retries": retries})
    folder.write_record(folder.record().but(submission=held))
    folder.leases.claim(1)
    return folder


def kill_driver(folder):
    folder.leases._write(replace(folder.leases.newest(), process_start=-1.0))


def died(storage, retries=2):
    folder = queued(storage, retries, status="running")
    assert take_run(folder, 1, "job")
    kill_driver(folder)
    return folder


def test_a_job_may_wait_longer_than_its_lease_and_is_not_resumed_meanwhile(tmp_path, monkeypatch):
    folder, later = queued(tmp_path), time.time() + 100 * UNSTARTED_SECONDS
    monkeypatch.setattr(time, "time", lambda: later)
    assert (folder.state().status, folder.state().driver_died) == ("queued", False)
    with pytest.raises(InputError, match="already going"):
        raykiln.resume(folder.store.root)
    assert take_run(folder, 1, "job") and len(folder.record().attempts) == 1


def test_a_dead_drivers_run_is_taken_up_until_its_retries_are_used(tmp_path):
    folder = died(tmp_path)
    for number in (1, 2):
        assert (folder.state().status, folder.state().driver_died) == ("queued", True)
        assert take_run(folder, 1, f"job_{number}")
        assert (folder.state().driver_died, folder.record().submission.job_id) == (False, f"job_{number}")
        kill_driver(folder)
    assert not take_run(folder, 1, "job_3")
    assert (folder.state().status, folder.state().reason) == ("failed", DRIVER_DIED)
    assert [each.outcome for each in folder.record().attempts] == [DRIVER_DIED, DRIVER_DIED, None]


def test_a_run_that_was_stopped_or_resumed_meanwhile_is_not_taken_up(tmp_path):
    stopped, resumed = died(tmp_path), died(tmp_path)
    assert raykiln.open_run(stopped.store.root).stop().status == "stopped"
    assert not take_run(stopped, 1, "job_1")
    assert not take_run(resumed, 1, "an-earlier-job_1")


@pytest.mark.parametrize(
    ("status", "request_", "own_fault", "taken"),
    [
        ("stopped", StopRequest("its Ray job was stopped", interruption=True), False, True),
        ("stopped", StopRequest("the user stopped it"), False, False),
        ("failed", None, True, False),
        ("succeeded", None, False, False),
    ],
)
def test_of_the_runs_that_ended_as_the_head_went_only_an_interrupted_one_goes_on(
    tmp_path, status, request_, own_fault, taken
):
    folder = died(tmp_path)
    folder.write_record(folder.record().ended(status, "why", 2000, own_fault=own_fault))
    if request_:
        folder.request_stop(request_)
    assert take_run(folder, 1, "job") == taken
    assert not (taken and folder.stop_request())


def test_an_interrupted_run_that_the_user_then_stops_stays_stopped(tmp_path):
    folder = died(tmp_path)
    folder.write_record(folder.record().ended("failed", "the cluster went", 2000))
    raykiln.open_run(folder.store.root).stop()
    assert not take_run(folder, 1, "job")


def test_a_submission_that_failed_does_not_run_though_the_queue_has_it(monkeypatch):
    def lose_the_answer(jobs, entry, notify):
        raise KeyboardInterrupt

    monkeypatch.setattr(Target, "start_services", lambda *_, **__: None)
    monkeypatch.setattr(Target, "jobs", lambda _: JobsClient("http://127.0.0.1:1", None))
    monkeypatch.setattr(JobsClient, "upload", lambda self, archive: "gcs://code")
    monkeypatch.setattr(submission, "pack_code", lambda *_: b"")
    monkeypatch.setattr(submission, "enqueue", lose_the_answer)
    with pytest.raises(KeyboardInterrupt):
        raykiln.submit({"kind": "psro", "game": {"name": "kuhn_poker"}})
    [run] = raykiln.list_runs()
    assert run.status == "failed" and not take_run(run.folder, 1, run.record.submission.job_id)


def test_a_copy_of_a_waiting_or_a_dead_run_waits_for_nothing(tmp_path):
    for folder in (queued(tmp_path), died(tmp_path)):
        copy = shutil.copytree(folder.store.root, tmp_path / "copies" / folder.store.name)
        assert RunFolder(Store(copy)).state().status == "failed"


def test_a_run_that_its_queue_has_lost_has_failed(tmp_path, monkeypatch):
    waiting, dead = queued(tmp_path), died(tmp_path)
    assert all("once its cluster is there" in startup_status.current_state(each).reason for each in (waiting, dead))
    monkeypatch.setattr(startup_status, "board_of", lambda _: Board(reasons={"job": "waiting for room"}))
    assert startup_status.current_state(waiting).reason == "waiting for room"
    monkeypatch.setattr(startup_status, "board_of", lambda _: Board())
    monkeypatch.setattr(JobsClient, "job", lambda self, job_id: None)
    assert [startup_status.current_state(each).status for each in (waiting, dead)] == ["failed", "failed"]
    assert [each.state().status for each in (waiting, dead)] == ["failed", "failed"]


def test_only_a_sweeps_first_trials_have_its_place_in_the_queue(tmp_path):
    sweep = make_run(tmp_path, sweep=True)
    times = [{"created_at": 2000, "ended_at": 2500}, {"created_at": 2001}, {"created_at": 3000}]
    trials = [make_run(tmp_path, parent=sweep.store.name, **each) for each in times]
    for trial in trials:
        sweep.add_child(trial.store.name)
    assert list(map(in_line_since, trials)) == [1000, 1000, 3000]

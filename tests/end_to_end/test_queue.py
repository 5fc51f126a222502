"""The queue on a real head: waiting jobs have no process, and runs outlast their driver and the head."""

import itertools
import secrets

import psutil
import pytest

import raykiln
from raykiln.queue.board import BOARD_FILE
from raykiln.queue.tickets import SILENCE_SECONDS
from raykiln.services.embedded import Embedded
from raykiln.services.processes import end_services
from support.cli import eventually
from support.faults import at_step
from support.leaks import files_that_hold
from support.nodes import ExtraNode, kill_all, service
from support.receiver import receiving

pytestmark = [pytest.mark.faults, pytest.mark.timeout(400)]

WHOLE = {"kind": "counter", "resources": {"workers": 2}}
ENDLESS = WHOLE | {"steps": 100_000, "pause": 0.05, "checkpoint": {"every": 10}}


@pytest.fixture
def receiver(monkeypatch):
    with receiving(monkeypatch) as state:
        yield state


def start_again(cluster):
    cluster("up", "--cpus", 2, env={"PYTHONPATH": ""})


def kill_driver(run):
    psutil.Process(run.folder.leases.newest().pid).kill()


def test_waiting_jobs_and_a_running_one_outlast_the_head_with_their_order_and_their_secrets(cluster, monkeypatch):
    monkeypatch.setenv("SECRET", secret := secrets.token_hex(12))
    first = at_step(raykiln.submit(ENDLESS), 15)
    with_secret = {"env.secrets": "SECRET", "echo": ["SECRET"]}
    late, urgent, gone, last = (raykiln.submit(WHOLE, {"priority": each, **with_secret}) for each in (0, 0, 0, -1))
    urgent = raykiln.resume(urgent.stop(), {"priority": 5}, detach=True)
    eventually(lambda: "behind 3 in the queue" in last.refresh().reason)
    assert [job.folder for job in Embedded().jobs().active_jobs() if job.busy()] == [first.folder]
    monkeypatch.delenv("SECRET")
    assert not files_that_hold(secret, cluster.home)

    kill_all(service(cluster, "ray"))
    try:
        for run in (first, late):
            eventually(lambda run=run: "`raykiln up` starts" in (run.refresh().reason or ""))
            assert run.status == "queued"
        assert gone.stop().status == "stopped"
    finally:
        start_again(cluster)
    at_step(first, first.step + 20, attempt=2)
    assert first.record.attempts[1].from_step >= 10
    first.stop()
    assert [run.wait().status for run in (urgent, late, last, gone)] == ["succeeded"] * 3 + ["stopped"]
    attempts = [run.record.attempts[-1] for run in (urgent, late, last)]
    assert all(one.ended_at <= following.started_at for one, following in itertools.pairwise(attempts))
    assert "SECRET is ***" in last.logs()


def test_a_killed_driver_comes_back_in_its_mlflow_run_until_the_retries_are_used(cluster, mlflow_client, receiver):
    run = at_step(raykiln.submit(ENDLESS, {"retries": 1, "notify": "HOOK"}), 15)
    following = raykiln.submit(WHOLE)
    tracked = eventually(lambda: run.refresh().mirror.run_id)
    kill_driver(run)
    at_step(run, run.refresh().step + 20, attempt=2)
    assert following.refresh().status == "queued"
    assert [each["cause"] for each in run.history()] == ["submitted", "the driver died, or its cluster did"]

    kill_driver(run)
    assert (run.wait().status, len(run.record.attempts), run.mirror.run_id) == ("failed", 2, tracked)
    eventually(lambda: mlflow_client.get_run(tracked).info.status == "FAILED")
    steps = sorted(point.step for point in mlflow_client.get_metric_history(tracked, "count"))
    assert steps == list(range(1, len(steps) + 1)) and len(steps) > 30
    assert following.wait().status == "succeeded"
    eventually(lambda: not Embedded().queue.runs())
    assert [each["event"] for each in receiver.messages] == ["restarted", "failed"]


def test_a_run_outlasts_a_shutdown_of_the_head_and_a_storage_that_is_mounted_late(cluster, receiver, tmp_path):
    storage = tmp_path / "disk"
    run = at_step(raykiln.submit(ENDLESS, {"notify": "HOOK"}, storage=storage), 15)
    following = raykiln.submit(WHOLE, storage=storage)
    end_services([service(cluster, "ray")])
    unmounted = storage.rename(tmp_path / "unmounted")
    try:
        start_again(cluster)
        eventually(lambda: "waiting for its storage" in (Embedded().jobs().head_log(BOARD_FILE, None) or ""))
        assert not storage.exists()
    finally:
        unmounted.rename(storage)
    try:
        eventually(lambda: len(run.refresh().record.attempts) == 2)
        at_step(run, run.step + 20, attempt=2)
        assert run.record.attempts[1].from_step >= 10 and following.refresh().status == "queued"
    finally:
        run.stop()
    assert following.wait().status == "succeeded"
    eventually(lambda: [each["event"] for each in receiver.messages][-2:] == ["restarted", "stopped"])


def test_where_nodes_come_on_demand_a_preempted_job_waits_for_the_next(cluster, tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_NODE_TYPE_NAME", "spot")  # As an autoscaler sets it.
    job = ENDLESS | {"on_workers": True, "checkpoint": {"every": 100_000}, "retries": 0}
    at_step(raykiln.submit(job, {"resources.workers": 1}), 1)  # It leaves the head one CPU.
    with ExtraNode(cluster, tmp_path) as node:
        run = at_step(raykiln.submit(job), 5)
        node.give_notice()
        eventually(lambda: "waiting for room" in (run.refresh().reason or "") or not run.record.active)
    assert run.refresh().status == "queued"
    with ExtraNode(cluster, tmp_path):
        at_step(run, run.step + 5, attempt=2).stop()
    assert [each["cause"] for each in run.history()] == ["submitted", "a node got a preemption notice"]
    assert run.record.attempts[1].from_step >= 5 and run.history()[1]["seconds"]["redoing"] == 0


def test_a_paused_driver_keeps_its_room(cluster):
    run = at_step(raykiln.submit(ENDLESS), 1)
    following, driver = raykiln.submit(WHOLE), psutil.Process(run.folder.leases.newest().pid)
    driver.suspend()
    try:
        with pytest.raises(TimeoutError):
            following.wait(timeout=SILENCE_SECONDS + 5)
        assert following.record.attempts[0].started_at is None and "waiting for room" in following.reason
    finally:
        driver.resume()
        run.stop()
    assert following.wait().status == "succeeded"

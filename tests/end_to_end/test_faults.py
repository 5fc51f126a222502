"""Real faults on real processes, under a plug-in kind that starts quickly."""

import signal
import subprocess
import time

import psutil
import pytest

import raykiln
from raykiln.storage.store import open_store
from support.cli import eventually
from support.faults import at_step, fill_disk
from support.nodes import ExtraNode, kill_all, service

pytestmark = [pytest.mark.faults, pytest.mark.timeout(400)]

ENDLESS = {"kind": "counter", "steps": 100_000, "pause": 0.05, "checkpoint": {"every": 10}}


def tracked_steps(client, run):
    run_id = run.refresh().mirror.run_id
    return sorted(point.step for point in client.get_metric_history(run_id, "count")) if run_id else []


def test_a_lost_head_is_reported_and_the_run_goes_on_past_a_damaged_checkpoint(cluster, mlflow_client):
    run = at_step(raykiln.submit(ENDLESS, {"retries": 0}), 25)
    tracked = eventually(lambda: run.refresh().mirror.run_id)
    kill_all(service(cluster, "ray"))
    try:
        status = eventually(lambda: (found := cluster.json("status", run.id))["status"] == "failed" and found)
        assert (status["reason"], status["seconds"]["training"] > 1) == ("the driver died, or its cluster did", True)
        assert "Attempt 1 starts" in cluster("logs", run.id).stdout
        assert len(cluster.json("metrics", run.id)["count"]) >= 25
    finally:
        assert cluster.json("up", "--cpus", 2, env={"PYTHONPATH": ""}) == cluster.services

    newest, before = list(run.folder.checkpoints.committed())[:2]
    newest.store.write("ballast", b"rot")
    at_step(raykiln.resume(run, detach=True), status["step"] + 5, attempt=2).stop()
    assert (run.record.attempts[1].from_step, run.mirror.run_id) == (before.step, tracked)
    assert tracked_steps(mlflow_client, run) == list(range(1, run.step + 1))
    assert run.seconds()["redoing"] > 0.4
    shown = cluster("status", run.id).stdout
    assert f"damaged or gone. The run goes on from step {before.step}" in shown
    assert "the driver died" in shown and f"resumed, from step {before.step}" in shown


def test_mlflow_down_at_the_start_midway_and_at_the_end_loses_no_point(cluster, mlflow_client, monkeypatch):
    server = service(cluster, "mlflow")
    members = server.members()

    def send(sent):
        for process in members:
            process.send_signal(sent)

    def steps_on(run):
        """A step that waited for MLflow would wait for its time-out."""
        started = time.monotonic()
        at_step(run, run.refresh().step + 20)
        return time.monotonic() - started < 15

    try:
        send(signal.SIGSTOP)
        monkeypatch.setenv("MLFLOW_TRACKING_URI", cluster.services["tracking_uri"].replace("//", "//me:pass@"))
        run = at_step(raykiln.submit(ENDLESS), 1)
        assert steps_on(run) and run.mirror.run_id is None
        send(signal.SIGCONT)
        eventually(lambda step=run.step: len(tracked_steps(mlflow_client, run)) >= step)
        kill_all(server)
        assert steps_on(run)
        assert "MLflow is behind the run folder" in cluster("stop", run.id).stderr
        assert "was not updated" in cluster("sync", run.id, code=1).stderr
    finally:
        kill_all(server)
        cluster("up")
    assert len(tracked_steps(mlflow_client, run)) < run.refresh().step
    assert cluster.json("sync", run.id)["mlflow"]["error"] is None
    assert tracked_steps(mlflow_client, run) == list(range(1, run.step + 1))
    assert mlflow_client.get_run(run.mirror.run_id).info.status == "KILLED"


def test_a_full_and_then_a_read_only_disk_fail_clearly_and_spoil_no_checkpoint(small_disk, tmp_path):
    run = at_step(raykiln.submit(ENDLESS, {"ballast": 500_000}, storage=tmp_path), 25)
    fill_disk(tmp_path / "other data", run)
    assert (run.wait().status, len(run.record.attempts)) == ("failed", 1)
    assert "No space left on device. Make room there." in run.folder.record().reason
    kept = list(run.folder.checkpoints.committed())
    assert len(kept) >= 2 and not any(each.damaged_files() for each in kept)

    (tmp_path / "other data").unlink()
    at_step(raykiln.resume(run, detach=True), kept[0].step + 1, attempt=2)
    eventually(lambda: subprocess.run(["mount", "-o", "remount,ro", tmp_path], capture_output=True).returncode == 0)
    assert "did not take its last record" in run.wait().reason and "Read-only file system" in run.reason
    assert run.folder.checkpoints.newest_whole().step >= kept[0].step


def test_frozen_workers_are_restarted_and_a_preemption_notice_stops_at_a_checkpoint(cluster, tmp_path):
    with ExtraNode(cluster, tmp_path) as node:
        run = at_step(raykiln.submit(ENDLESS, {"on_workers": True, "resources.workers": 2, "hang_timeout": "3s"}), 15)
        for attempt, remote in ((2, True), (3, False)):
            there = {process.pid for process in node.workers()}
            frozen = psutil.Process(next(pid for pid in run.progress.shown.values() if (pid in there) == remote))
            frozen.suspend()
            at_step(run, 15, attempt)
            assert run.record.attempts[-2].outcome == "a worker hung for 3 s"
            assert not frozen.is_running() or frozen.status() == psutil.STATUS_ZOMBIE
        node.give_notice()
        assert (run.wait(60).status, run.reason) == ("stopped", "a node got a preemption notice")
        assert run.folder.checkpoints.newest_whole().step == run.step


def test_a_notice_to_a_trial_stops_its_sweep_and_leaves_the_trial_open(cluster, tmp_path):
    job = {"kind": "counter", "steps": 100_000, "pause": 0.05, "on_workers": True, "resources": {"workers": 2}}
    with ExtraNode(cluster, tmp_path) as node:
        sweep = raykiln.tune(job, ["stride=grid(2)"], detach=True)
        eventually(lambda: any(run.step for _, run in sweep.trials()))
        node.give_notice()
        assert (sweep.wait(60).status, sweep.reason) == ("stopped", "a node got a preemption notice")
    assert [(trial.outcome, run.status) for trial, run in sweep.trials()] == [(None, "stopped")]


def test_storage_that_a_node_does_not_share_is_found_before_step_1(cluster, tmp_path, prose):
    (storage := tmp_path / "runs").mkdir()
    job = cluster.job("apart", kind="llm.pretrain", data={"files": str(prose), "tokenizer": "bytes"})
    with ExtraNode(cluster, tmp_path, hidden=storage):
        error = cluster("run", job, "resources.workers=[2, 3]", "--storage", storage, code=2).stderr
    assert "does not share" in error and "Set --storage to" in error
    assert raykiln.open_run("apart", storage=storage).metrics() == {}


def test_a_run_in_a_bucket_resumes_once_and_keeps_no_secret(cluster, bucket, s3_server, mlflow_client):
    job = cluster.job("remote", **ENDLESS, dump=True)
    run = at_step(raykiln.open_run(cluster.json("submit", job, "--storage", bucket)["dir"]), 15)
    stopped = cluster.json("stop", run.dir)
    both = [cluster.start("resume", "remote", "--storage", bucket, "--detach") for _ in range(2)]
    assert sorted(each.wait() for each in both) == [0, 2]
    at_step(run, stopped["step"] + 5, attempt=2).stop()
    assert run.record.attempts[1].from_step == stopped["step"]
    assert (
        tracked_steps(mlflow_client, run) == [step for step, _ in run.metrics()["count"]] == [*range(1, run.step + 1)]
    )

    assert run.logs().count("'AWS_SECRET_ACCESS_KEY': '***'") == 2
    token = (cluster.home / "services/ray/token").read_text()
    secrets = [each.encode() for each in (token, s3_server["AWS_ACCESS_KEY_ID"], s3_server["AWS_SECRET_ACCESS_KEY"])]
    for store in (open_store(bucket), open_store(cluster.home / "mlflow")):
        assert not [name for name in store.files() if any(secret in store.read(name) for secret in secrets)]


def test_verify_fails_a_kind_that_does_not_come_back_on_its_curve(cluster):
    found = cluster.json("verify", cluster.job("forgetful", kind="counter", steps=8, fault="amnesia"), code=1)
    assert (found["passed"], found["largest_in"], found["largest_difference"]) == (False, "count", 8)

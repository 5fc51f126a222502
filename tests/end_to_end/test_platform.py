"""The platform's own promises, on a plug-in kind that starts quickly."""

import json
import shutil
import signal
import sys

import psutil
import pytest
import requests

import raykiln
from raykiln.services import quick_setup_worker
from raykiln.services.processes import Service
from support.cli import PLUGIN, eventually
from support.nodes import list_actors

pytestmark = pytest.mark.timeout(300)

ENDLESS = {"kind": "counter", "steps": 100_000, "pause": 0.05}


def tracked_status(client, run):
    return client.get_run(run.refresh().mirror.run_id).info.status


def going(name):
    return eventually(lambda: next((run for run in raykiln.list_runs() if run.name == name and run.step), None))


@pytest.mark.faults
def test_a_bug_is_not_retried_and_a_loss_is_until_the_retries_run_out(mlflow_client):
    lossy = raykiln.submit({"kind": "counter", "fault": "loss", "retries": 2})
    with pytest.raises(raykiln.RunFailed, match="ZeroDivisionError: a bug in the kind") as caught:
        raykiln.run({"kind": "counter", "fault": "bug"})
    assert caught.value.run.to_json()["attempts"] == 1
    assert "Traceback" in caught.value.run.logs()
    assert (lossy.wait().status, lossy.to_json()["attempts"]) == ("failed", 3)
    assert "2 retries are used up" in lossy.reason
    assert tracked_status(mlflow_client, lossy) == "FAILED"


def test_ctrl_c_stops_at_a_checkpoint(cluster):
    client = cluster.start("run", cluster.job("interrupted", **ENDLESS), "--json")
    run = going("interrupted")
    client.send_signal(signal.SIGINT)
    answer = json.loads(client.communicate()[0])
    assert (client.returncode, answer["status"]) == (130, "stopped")
    assert run.folder.checkpoints.newest_whole().step == answer["step"]


@pytest.mark.faults
def test_a_second_ctrl_c_stops_at_once(cluster):
    client = cluster.start("run", cluster.job("deaf", kind="counter", fault="deaf"), "--json")
    run = going("deaf")
    client.send_signal(signal.SIGINT)
    eventually(run.folder.stop_request)
    client.send_signal(signal.SIGINT)
    assert (json.loads(client.communicate(timeout=100)[0])["status"], client.returncode) == ("stopped", 130)


@pytest.mark.faults
def test_a_job_outlives_its_client_and_a_killed_driver_is_reported_and_resumed(cluster, mlflow_client):
    client = cluster.start("run", cluster.job("orphan", **ENDLESS, retries=0))
    run = going("orphan")
    client.kill()
    client.communicate()
    step = run.refresh().step
    eventually(lambda: run.refresh().step > step + 20 and run.mirror.run_id)
    assert "already going" in cluster("resume", run.id, code=2).stderr

    psutil.Process(run.folder.leases.newest().pid).kill()
    assert "the driver died" in cluster.json("wait", run.id, code=1)["reason"]
    eventually(lambda: tracked_status(mlflow_client, run) == "FAILED")

    both = [cluster.start("resume", run.id, "--detach") for _ in range(2)]
    assert sorted(each.wait() for each in both) == [0, 2]
    eventually(lambda: run.refresh().progress.attempt == 2 and tracked_status(mlflow_client, run) == "RUNNING")
    assert cluster.json("stop", run.id, "--now")["status"] == "stopped"
    assert (tracked_status(mlflow_client, run), run.folder.checkpoints.newest_whole()) == ("KILLED", None)


def test_waiting_jobs_say_why_and_start_by_priority():
    whole = {"resources.workers": 2}
    first = raykiln.submit(ENDLESS, whole)
    eventually(lambda: first.refresh().step)
    waiting = [raykiln.submit({"kind": "counter", "priority": priority}, whole) for priority in (0, 9)]
    for run in waiting:
        eventually(lambda run=run: "waiting for room for 2 workers" in run.refresh().reason)
    first.stop()
    low, high = (run.wait().record.attempts[0] for run in waiting)
    assert [run.status for run in waiting] == ["succeeded", "succeeded"]
    assert first.record.attempts[0].ended_at <= high.started_at < high.ended_at <= low.started_at


@pytest.mark.faults
def test_stop_now_ends_the_workers_before_the_run_is_called_stopped():
    run = raykiln.submit({"kind": "counter", "fault": "deaf"})
    worker = psutil.Process(eventually(lambda: run.refresh().progress).shown["pid"])
    run.stop(now=True, wait=False)
    eventually(lambda: not run.folder.record().active)
    actors = list_actors()
    assert [actor["state"] for actor in actors if actor["pid"] == worker.pid] == ["DEAD"]
    assert run.wait().status == "stopped"


def test_a_run_can_be_stopped_before_its_driver_starts():
    run = raykiln.submit(ENDLESS).stop()
    assert (run.status, run.step) == ("stopped", 0)


def test_the_embedded_raylet_starts_workers_with_the_quick_script(cluster):
    head = Service(**json.loads((cluster.home / "services/state.json").read_text())["services"]["ray"])
    [raylet] = [each for each in psutil.Process(head.pid).children() if each.name() == "raylet"]
    assert f"--python_worker_command={sys.executable} {quick_setup_worker.__file__} " in " ".join(raylet.cmdline())


def test_the_embedded_head_needs_its_token(cluster):
    assert requests.get(f"{cluster.services['ray_address']}/api/jobs/", timeout=10).status_code == 401
    head = Service(**json.loads((cluster.home / "services/state.json").read_text())["services"]["ray"])
    assert not [each for each in psutil.Process(head.pid).children() if "ray.util.client.server" in each.cmdline()]
    assert cluster.json("up") == cluster.services
    assert "already up with 2 CPUs" in cluster("up", "--cpus", 5, code=2).stderr


def test_a_cluster_resumes_a_local_run_on_its_stored_code_until_its_time_limit(cluster, mlflow_client, tmp_path):
    module = shutil.copytree(PLUGIN, tmp_path / "plugin") / "counter_kind.py"
    env = {"PYTHONPATH": str(module.parent)}
    run = cluster.json("run", cluster.job("edited", **ENDLESS, time_limit="1s"), "--local", code=130, env=env)
    module.write_text(module.read_text().replace('{"count": step * job', '{"count": -step * job'))

    result = cluster("resume", run["id"], "--json", code=130, env=env)
    assert "counter_kind.py differs" in result.stderr and "--new-code" in result.stderr
    resumed = raykiln.open_run(run["id"])
    assert (resumed.reason, resumed.to_json()["local"]) == ("it reached its time limit", False)
    assert run["step"] == resumed.record.attempts[1].from_step < resumed.step
    assert resumed.folder.checkpoints.newest_whole().step == resumed.step
    tracked = mlflow_client.get_metric_history(resumed.mirror.run_id, "count")
    assert sorted((each.step, each.value) for each in tracked) == [(each, each) for each in range(1, resumed.step + 1)]


def test_sync_sends_a_local_sweep_to_the_first_mlflow_that_answers(here, mlflow_client):
    sweep = here.json("tune", here.job("offline", kind="counter"), "stride=grid(1,2)", "--local")
    assert sweep["mlflow"]["tracking_uri"] is None
    here("sync", sweep["id"], env={"MLFLOW_TRACKING_URI": "http://127.0.0.1:1"}, code=1)
    synced = here.json("sync", sweep["id"])
    for trial in synced["result"]["trials"]:
        tracked = mlflow_client.get_run(trial["mlflow"]["run_id"])
        assert tracked.data.tags["mlflow.parentRunId"] == synced["mlflow"]["run_id"] and trial["mlflow"]["url"]
        assert (tracked.info.status, tracked.data.metrics["count"]) == ("FINISHED", trial["result"]["count"])
    assert len(here.json("compare", sweep["id"])["rows"]) == 2


@pytest.mark.faults
def test_run_with_an_id_starts_resumes_and_then_does_nothing(cluster, here):
    job = cluster.job("again", kind="counter", steps=20, laggard_waits=True)
    run = raykiln.submit(job, run_id="nightly-7")
    eventually(lambda: run.refresh().step)
    assert raykiln.submit(job, run_id="nightly-7").id == "nightly-7"
    step = run.stop().step
    assert "give another --id" in here("run", job, "steps=21", "--id", "nightly-7", code=2).stderr
    for _ in range(2):
        ended = here.json("run", job, "--id", "nightly-7")
        assert [each["from_step"] for each in ended["history"]] == [0, step]


@pytest.mark.faults
def test_a_job_that_waits_for_a_run_holds_neither_workers_nor_its_place_in_the_queue(cluster, tmp_path):
    first = raykiln.submit({"kind": "sum", "steps": 5, "gate": str(tmp_path / "gate"), "resources": {"workers": 1}})
    second = raykiln.submit({"kind": "sum", "base": first.id, "priority": 9, "resources": {"workers": 2}})
    eventually(lambda: "waiting for run" in (second.refresh().reason or ""))
    assert raykiln.submit({"kind": "sum", "resources": {"workers": 1}}).wait(timeout=120).status == "succeeded"
    assert (first.refresh().status, second.refresh().status) == ("running", "queued")
    (tmp_path / "gate").touch()
    assert second.wait().result["total"] == 7

    raykiln.register(second, "seven", aliases=["best"])
    third = raykiln.run({"kind": "sum", "base": "models:/seven@best"})
    assert (third.result["total"], third.record.inputs[0].model) == (9, "models:/seven/1")

    staged = raykiln.run({"kind": "sum", "base": third.id, "stage_files": True})
    [recorded] = staged.record.inputs
    assert (staged.result["total"], recorded.model, recorded.step) == (11, str(third.dir), 2)
    assert recorded.location != recorded.model

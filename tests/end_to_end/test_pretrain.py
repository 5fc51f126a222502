"""`llm.pretrain` through the command line, the Jobs API, Ray Train, DeepSpeed and MLflow."""

import ipaddress
import json
import math
import re
import subprocess
import time

import pandas
import psutil
import pytest

import raykiln
from support.cli import eventually
from support.nodes import list_actors
from support.pretraining import RATIOS, paper_rate, reference, tiny_job

pytestmark = pytest.mark.timeout(600)


def history(client, run, name):
    return sorted([point.step, point.value] for point in client.get_metric_history(run["mlflow"]["run_id"], name))


def service_processes(cluster):
    services = json.loads((cluster.home / "services/state.json").read_text())["services"]
    roots = [psutil.Process(service["pid"]) for service in services.values()]
    return [process for root in roots for process in (root, *root.children(recursive=True))]


def kill_while_saving(worker, run):
    """The step of the checkpoint whose file it was writing."""
    while True:
        worker.suspend()
        while worker.status() != psutil.STATUS_STOPPED:
            pass
        if writing := next(run.dir.glob("checkpoints/*/.*.rank-00001.safetensors"), None):
            worker.kill()
            return int(writing.parent.name[5:14])
        worker.resume()
        time.sleep(0.001)


@pytest.fixture(scope="module")
def finished(cluster, prose):
    job = cluster.job("tiny", **tiny_job(prose), resources={"workers": 2}, experiment="tests", tags={"team": "kiln"})
    for words in (
        ["init"],
        ["add", job.name],
        ["-c", "user.name=t", "-c", "user.email=t@t.invalid", "commit", "-m", "t"],
    ):
        subprocess.run(["git", *words], cwd=cluster.cwd, check=True, capture_output=True)
    return job, cluster("run", job)


def test_a_run_matches_a_plain_loop(here, finished):
    run, expected = here.json("status", "tiny"), reference(finished[0])
    assert (run["status"], run["step"], run["attempts"]) == ("succeeded", 30, 1)
    losses = here.json("metrics", "tiny")["train/loss"]
    assert dict(losses) == pytest.approx(dict(enumerate(expected["losses"], start=1)), abs=1e-4)
    assert run["result"]["val_loss"] == pytest.approx(expected["val_loss"], abs=1e-4)
    # A token is a character, and a few of the characters have two bytes.
    assert 0.98 < run["result"]["val_bits_per_byte"] / (expected["val_loss"] / math.log(2)) < 1
    assert run["result"]["tokens_per_second"] > 0


def test_ray_train_starts_no_actor_but_the_workers(finished):
    actors = list_actors()
    training = {actor["job_id"] for actor in actors if actor["class_name"] == "RayTrainWorker"}
    started = {actor["class_name"] for actor in actors if actor["job_id"] in training}
    assert started - {"_LedgerActor"} == {"RayTrainWorker"}


def test_the_terminal_gets_plain_progress_and_the_log_gets_the_chatter(here, finished):
    result = finished[1]
    assert re.search(r"^step \d+/30  loss \d\.\d{4}  [\d,.]+ tokens/s", result.stderr, re.MULTILINE)
    assert re.search(r"(?s)succeeded.*val loss +\d.*MLflow +http://127.0.0.1.*Sample:", result.stdout)
    assert not re.search(r"\x1b|\r|pid=", result.stdout + result.stderr)
    assert re.search(r"RayTrainWorker pid=.*ZeRO-2, fp32", here("logs", "tiny").stdout)


def test_mlflow_has_the_whole_run(cluster, here, finished, mlflow_client):
    run = here.json("status", "tiny")
    tracked = mlflow_client.get_run(run["mlflow"]["run_id"])
    tags, params = tracked.data.tags, tracked.data.params
    assert (tracked.info.status, tracked.info.run_name, tags["team"]) == ("FINISHED", "tiny", "kiln")
    assert mlflow_client.get_experiment(tracked.info.experiment_id).name == "tests"
    assert (params["optimizer.lr"], params["model.width"], params["resources.workers"]) == ("0.001", "40", "2")
    commit = subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=cluster.cwd, text=True).strip()
    assert tags["mlflow.source.git.commit"] == commit
    assert {"version.torch", "version.deepspeed", "version.raykiln"} <= set(tags)

    metrics = here.json("metrics", "tiny")
    assert {"train/grad_norm", "val/loss", "perf/tokens_per_second", "perf/peak_memory_mib"} <= set(metrics)
    assert {name: history(mlflow_client, run, name) for name in metrics} == metrics
    for block, ratio in RATIOS.items():
        assert dict(metrics[f"lr/{block}"])[15] == pytest.approx(paper_rate(15, ratio, 1e-3, 2, 30))
    artifacts = {
        each.path for path in (None, "sample") for each in mlflow_client.list_artifacts(tracked.info.run_id, path)
    }
    assert {"job.yaml", "run.json", "sample/step-0000030.txt"} <= artifacts


def test_generate_continues_a_prompt(here, finished):
    answer = here.json("llm", "generate", "tiny", "--prompt", "The café", "--max-tokens", 50, "--seed", 3)
    assert (answer["text"][:8], len(answer["completion"])) == ("The café", 50)
    model = raykiln.load_model("tiny")
    assert model.generate("The café", max_tokens=50, seed=3) == answer["completion"]
    with pytest.raises(raykiln.InputError, match="'ж', which the training text did not"):
        model.generate("ж")


def test_the_registered_model_continues_a_prompt_and_links_to_its_run(here, finished, mlflow_client):
    run = here.json("status", "tiny")
    inputs = pandas.DataFrame({"prompt": ["the "]})
    expected = raykiln.load_model(run["id"]).generate("the ", max_tokens=20)
    assert here.register(run["id"], "writer").predict(inputs, params={"max_tokens": 20}) == [expected]
    assert mlflow_client.get_model_version_by_alias("writer", "best").run_id == run["mlflow"]["run_id"]
    assert "cannot be an alias" in here("register", run["id"], "writer", "--alias", "latest", code=2).stderr


@pytest.mark.faults
def test_a_stopped_and_a_killed_run_come_back_on_the_same_curve(cluster, prose, mlflow_client):
    values = tiny_job(prose)
    # The rate is low, so that rounding errors do not grow over this many steps.
    values["train"]["steps"], values["optimizer"]["lr"] = 500, 1e-4
    job = cluster.job("broken", **values, resources={"workers": 2}, checkpoint={"every": 50})
    run = raykiln.submit(job)
    eventually(lambda: run.refresh().step >= 5)
    processes = service_processes(cluster)
    listening = [
        each.laddr.ip
        for process in processes
        if process.is_running()
        for each in process.net_connections()
        if each.status == "LISTEN"
    ]
    stopped = run.stop().to_json()
    assert len(listening) > 10
    assert all(ipaddress.ip_address(ip.removeprefix("::ffff:")).is_loopback for ip in listening), listening
    assert stopped["status"] == "stopped"
    assert run.folder.checkpoints.newest_whole().step == stopped["step"] < 400
    assert mlflow_client.get_run(stopped["mlflow"]["run_id"]).info.status == "KILLED"

    resuming = cluster.start("resume", run.id, "train.zero=1", "checkpoint.every=5", "--json")
    eventually(lambda: run.refresh().step >= stopped["step"] + 30)
    worker = re.findall(r"pid=(\d+)\) world_rank=1", run.logs())[-1]
    half_written = kill_while_saving(next(each for each in service_processes(cluster) if each.pid == int(worker)), run)
    resumed = json.loads(resuming.communicate()[0])
    assert (resuming.returncode, resumed["status"], resumed["attempts"]) == (0, "succeeded", 3)
    assert resumed["history"][2]["from_step"] == half_written - 5

    losses = cluster.json("metrics", run.id)["train/loss"]
    assert dict(losses) == pytest.approx(dict(enumerate(reference(job)["losses"], start=1)), abs=1e-4)
    assert history(mlflow_client, stopped, "train/loss") == losses
    [tracked] = mlflow_client.search_runs([stopped["mlflow"]["experiment_id"]], "run_name = 'broken'")
    assert (tracked.info.status, tracked.data.tags["raykiln.now.train.zero"]) == ("FINISHED", "1")
    assert "raykiln.reason" not in tracked.data.tags


@pytest.mark.faults
def test_a_diverged_run_fails_once_and_changed_data_cannot_resume_it(cluster, prose, tmp_path, mlflow_client):
    text = tmp_path / "text.txt"
    text.write_bytes(prose.read_bytes())
    job = cluster.job("diverged", **tiny_job(text), checkpoint={"every": 1})
    run = cluster.json("run", job, "optimizer.lr=1e30", code=1)
    assert (run["status"], run["attempts"]) == ("failed", 1)
    assert re.search(r"diverged.*at step \d", run["reason"])
    assert mlflow_client.get_run(run["mlflow"]["run_id"]).info.status == "FAILED"

    text.write_bytes(prose.read_bytes().replace(b"fox", b"owl"))
    assert f"data: has changed since the run began: {text} differs" in cluster("resume", run["id"], code=2).stderr

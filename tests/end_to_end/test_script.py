"""Scripts on a real cluster, with MLflow."""

import json
import math
import os

import psutil
import pytest
import torch
from torch.nn.functional import cross_entropy

import raykiln
from raykiln.cluster.machine import this_machine
from support.cli import eventually
from support.scripts import JOBS, NO_NAME_SERVER, is_alive, script_job

pytestmark = pytest.mark.timeout(400)
QUIET = {"env.vars": NO_NAME_SERVER}


def in_mlflow(client, run):
    """Its page, which must be the only one that the run has made."""
    page = eventually(lambda: (found := client.get_run(run.mirror.run_id)).info.status == "FINISHED" and found)
    everywhere = [each.experiment_id for each in client.search_experiments()]
    assert not [each for each in client.search_runs(everywhere) if "raykiln.run_id" not in each.data.tags]
    return page.data


def artifacts(client, run, folder=None):
    return {each.path for each in client.list_artifacts(run.mirror.run_id, folder)}


def test_a_torch_distributed_script_on_two_workers_learns_what_one_plain_process_does(cluster, mlflow_client):
    ended = cluster.json("run", JOBS / "distributed.yaml", "steps=20", f"env.vars={json.dumps(NO_NAME_SERVER)}")
    run = raykiln.open_run(ended["id"])

    def loss(seed, size):
        points = torch.randn(size, 2, generator=torch.Generator().manual_seed(seed))
        return cross_entropy(model(points), (points.norm(dim=1) < 1.2).long())

    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(2, 32), torch.nn.Tanh(), torch.nn.Linear(32, 2))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for step in range(1, 21):
        optimizer.zero_grad()
        loss(step, 64).backward()
        optimizer.step()
    assert run.record.attempts[0].placement.workers == 2
    assert run.result["val_loss"] == pytest.approx(loss(0, 1000).item(), abs=1e-5)
    assert in_mlflow(mlflow_client, run).metrics["val/loss"] == run.result["val_loss"]
    eventually(lambda: artifacts(mlflow_client, run) >= {"model.pt", "report.html"})


@pytest.mark.faults
def test_a_trainer_script_runs_on_two_workers_and_its_logger_lands_in_the_run(mlflow_client):
    run = raykiln.run(JOBS / "trainer.yaml", QUIET)
    curve = run.metrics()["eval_loss"]
    assert [step for step, _ in curve] == [10, 20, 30, 40, 50, 60] and curve[-1][1] < curve[0][1] < math.log(100)
    # Two ranks take 16 of the 80 rows a step. Two that did not join would each take 8.
    assert run.result["epoch"] == 12
    saved = run.folder.checkpoints.newest_whole().files
    assert {name.split("/")[1] for name in saved} == {"checkpoint-60"}
    assert "files/checkpoint-60/rng_state_1.pth" in saved
    page = in_mlflow(mlflow_client, run)
    assert (page.metrics["eval_loss"], page.params["n_embd"]) == (curve[-1][1], "32")


@pytest.mark.faults
def test_a_lightning_script_runs_on_two_workers_and_goes_on_from_its_checkpoint(mlflow_client):
    first = raykiln.run(JOBS / "lightning.yaml", QUIET | {"params.epochs": 2})
    assert "Starting with 2 processes" in first.logs()
    run = raykiln.run(JOBS / "lightning.yaml", QUIET | {"params.epochs": 4}, from_run=first)
    # An epoch is 256 rows, in batches of 16 on each of two ranks.
    assert [step for step, _ in first.metrics()["val/loss"] + run.metrics()["val/loss"]] == [7, 15, 23, 31]
    page = in_mlflow(mlflow_client, run)
    assert page.metrics["val/loss"] == run.result["val_loss"] < first.result["val_loss"]
    assert page.params["lr"] == "0.01"


@pytest.mark.faults
def test_a_script_that_uses_mlflow_itself_gets_the_jobs_run_and_can_register_a_model(mlflow_client, tmp_path):
    script = """
        import mlflow
        mlflow.set_experiment("another")
        with mlflow.start_run(run_name="mine") as run:
            mlflow.log_params({"seed": 5, "depth": 3})
            mlflow.set_tag("run", run.info.run_id)
            mlflow.log_metric("score", 0.5, step=1)
            mlflow.log_text("hello", "notes/a.txt")
            mlflow.pyfunc.log_model(
                "model", python_model=lambda x: x * 2, pip_requirements=[], registered_model_name="doubler"
            )
        assert mlflow.pyfunc.load_model("models:/doubler/1").predict(2) == 4
        assert mlflow.MlflowClient().search_runs([run.info.experiment_id], "attributes.status = 'RUNNING'")
        raykiln.log({"score": 0.75}, step=2)
        """
    run = raykiln.run(script_job(tmp_path, script))
    page = in_mlflow(mlflow_client, run)
    assert (page.tags["run"], page.tags["mlflow.runName"]) == (run.mirror.run_id, "job")
    assert (page.params["seed"], page.params["logged.seed"], page.params["depth"]) == ("0", "5", "3")
    assert sorted(each.value for each in mlflow_client.get_metric_history(run.mirror.run_id, "score")) == [0.5, 0.75]
    assert mlflow_client.get_model_version("doubler", "1").run_id == run.mirror.run_id
    eventually(lambda: artifacts(mlflow_client, run, "notes") == {"notes/a.txt"})


@pytest.mark.faults
def test_a_sweep_on_ray_ranks_by_what_was_logged_and_asha_stops_the_trial_that_is_behind(tmp_path):
    script = """
        assert sys.argv[2:] == ["a b; $(c)"]
        gap = abs(float(sys.argv[1]) - 2)
        for step in range(1, 10):
            raykiln.log({"score": step - gap}, step=step)
            wait_for(lambda: gap < 5 or step < 2)
        """
    tune = {"space": {"params.x": "grid(3, 2, 9)"}, "scheduler": "asha", "concurrency": 1}
    values = {"params": {"text": "a b; $(c)"}, "steps": 9, "objective": {"metric": "score", "mode": "max"}}
    sweep = raykiln.run(script_job(tmp_path, script, command="python train.py {x} {text}", tune=tune, **values))
    ranking = [(each["settings"]["params.x"], each["outcome"], each["mean"]) for each in sweep.result["ranking"]]
    assert ranking == [(2, "succeeded", 9), (3, "succeeded", 8), (9, "stopped", -5)]


@pytest.mark.faults
@pytest.mark.skipif(this_machine().cpus < 2, reason="needs two cores")
def test_jobs_on_all_cores_overlap_and_trials_side_by_side_split_them(tmp_path):
    script = """
        raykiln.log({"threads": int(os.environ["OMP_NUM_THREADS"])}, step=1)
        (meeting := Path(sys.argv[1])).mkdir(exist_ok=True)
        (meeting / str(os.getpid())).touch()
        wait_for(lambda: len(os.listdir(meeting)) >= int(sys.argv[2]))
        """
    values = {"params": {"place": "", "count": 2, "x": 0}, "objective": {"metric": "threads", "mode": "max"}}
    job = script_job(tmp_path / "project", script, command="python train.py {place} {count} {x}", **values)
    runs = [raykiln.submit(job, {"params.place": str(tmp_path / "jobs")}) for _ in range(2)]
    assert [run.wait().result["threads"] for run in runs] == [2, 2]
    assert "on 1 worker with 1 CPU (2 threads)." in runs[0].logs()
    for at_once, threads in ((2, 1), (1, 2)):
        meeting = {"params.place": str(tmp_path / f"trials-{at_once}"), "params.count": at_once}
        sweep = raykiln.run(job, meeting | {"tune": {"space": {"params.x": "grid(1, 2)"}, "concurrency": at_once}})
        assert [each["mean"] for each in sweep.result["ranking"]] == [threads, threads]


@pytest.mark.faults
def test_a_killed_worker_and_a_stop_leave_no_process_and_lose_no_checkpoint_in_s3(cluster, tmp_path, bucket):
    script = f"""
        child = subprocess.Popen(["sh", "-c", "trap '' TERM; sleep 600"], start_new_session=True)
        with open(CHECKPOINTS / f"rank-{{RANK}}", "a") as file:
            file.write("x")
        count = len((CHECKPOINTS / f"rank-{{RANK}}").read_text())
        raykiln.log({{f"count/{{RANK}}": count}})
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        Path({str(tmp_path)!r}, f"{{count}}-{{os.getpid()}}-{{child.pid}}.pids").touch()
        wait_for(lambda: count == 4)
        """

    def started(count):
        eventually(lambda: len(list(tmp_path.glob(f"{count}-*.pids"))) == 2)
        return [pid for each in tmp_path.glob(f"{count}-*.pids") for pid in each.stem.split("-")[1:]]

    def is_saved(count):
        newest = next(run.folder.checkpoints.committed(), None)
        return newest and [len(newest.store.read(name)) for name in newest.files] == [count, count]

    job = script_job(tmp_path / "project", script, resources={"workers": 2}, stop_timeout="1s")
    run = raykiln.submit(job, storage=bucket)
    pids = started(1)
    folder = psutil.Process(int(pids[0])).cwd()
    eventually(lambda: is_saved(1))
    cluster.kill_worker("ray::_Worker")
    eventually(lambda: not any(map(is_alive, pids)) and not os.path.exists(folder), seconds=30)

    pids = started(2)
    assert run.stop().status == "stopped" and is_saved(2) and not any(map(is_alive, pids))

    raykiln.resume(run, detach=True)
    pids = started(3)
    eventually(lambda: is_saved(3))
    run.refresh().stop(now=True)
    eventually(lambda: not any(map(is_alive, pids)), seconds=30)
    assert raykiln.resume(run).result == {"count_0": 4, "count_1": 4}
    assert run.refresh().record.attempts[0].outcome == "a worker died"

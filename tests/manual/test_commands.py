"""A reader types every command of the README and of the tutorial, in order."""

import contextlib
import json
import shutil
import tempfile

import pandas
import pytest
from mlflow import MlflowClient

import raykiln
from raykiln.offline import LOOPBACK
from raykiln.services.processes import Service, end_services, free_ports
from support.cli import Cli, eventually
from support.manual import README, TUTORIAL, Reader
from support.mock_servers import serving

pytestmark = [pytest.mark.faults, pytest.mark.timeout(900)]


def test_the_readme(cli, tmp_path):
    (reader := Reader(README, tmp_path)).follow()
    on_ray, local = raykiln.list_runs(name="digits")
    assert on_ray.result["val_loss"] == pytest.approx(local.result["val_loss"], rel=1e-2)
    assert raykiln.evaluate(local)["accuracy"] == local.result["val_accuracy"] > 0.8
    assert raykiln.open_run("train").result["best"]["settings"] == {"params.lr": 1e-2}
    assert (reader.folder / "model/config.json").exists()


@pytest.fixture
def teams_mlflow(tmp_path):
    """The embedded server of another home."""
    other = Cli(tmp_path / "mlflow-host", cwd=tmp_path)
    yield other.json("ui")["tracking_uri"]
    other("down")


@contextlib.contextmanager
def head_on_loopback(reader, folder):
    """A function that starts the head's command, and the port that takes jobs. The head has the reader's token."""
    ports, services = free_ports({"gcs": 0, "dashboard": 0}), []
    temp = tempfile.mkdtemp(dir="/tmp")  # Short enough for Ray's sockets.
    env = reader.env | LOOPBACK | {"RAYKILN_HOME": str(folder / "head"), "RAY_TMPDIR": temp}

    def start(command):
        words = [*command.split(), "--ip", "127.0.0.1", "--cpus", "2", "--port", str(ports["gcs"])]
        words += ["--dashboard-port", str(ports["dashboard"])]
        services.append(Service.spawn(words, env, folder, log := folder / "head.log", mark=temp))
        eventually(lambda: "Ray runtime started" in log.read_text() or not services[0].alive())
        assert services[0].alive(), log.read_text()
        reader.type(f"raykiln node wait 1 --address http://127.0.0.1:{ports['dashboard']} --timeout 120")

    try:
        yield start, ports["dashboard"]
    finally:
        end_services(services)
        shutil.rmtree(temp, ignore_errors=True)


def test_the_tutorial(cli, teams_mlflow, tmp_path):
    reader = Reader(TUTORIAL, tmp_path)
    with head_on_loopback(reader, tmp_path) as (start, port), serving(lambda _: (200, "ok")) as slack:
        substitutes = {
            "--listen 0.0.0.0": "--listen 127.0.0.1",
            "http://head:8265": f"http://127.0.0.1:{port}",
            "/mnt/team/runs": str(tmp_path / "team/runs"),
            "http://mlflow:5000": teams_mlflow,
            "https://hooks.slack.com": slack.url,
        }
        reader.follow(substitutes, start)
        assert eventually(lambda: slack.seen) == [("POST", "/services/YOUR/OWN/PATH")]
        on_cluster = json.loads(reader.type("raykiln status team-digits --cluster lab --json 2>/dev/null"))
        assert MlflowClient(teams_mlflow).get_run(on_cluster["mlflow"]["run_id"]).info.run_name == "team-digits"

    # What the page says of the outcome. Each name is there once, unless the page runs it twice or removes it.
    names = sorted(run.name for run in raykiln.list_runs(children=False, status="succeeded"))
    assert names == ["digits", "digits", "fit", "score", "team-digits", "widths"]
    on_two, local = raykiln.list_runs(name="digits")
    for run in (on_two, raykiln.open_run(on_cluster["id"])):
        assert run.result["val_loss"] == pytest.approx(local.result["val_loss"], rel=1e-2)
    assert "stopped" in reader.heard("raykiln stop") and "succeeded" in reader.heard("raykiln resume")
    assert reader.heard("raykiln run study.yaml").count("keeping run") == 2
    assert raykiln.open_run("score").result["accuracy"] > 0.8
    assert len(pandas.read_csv(reader.folder / "predictions.csv")) == 300

"""A registered model holds the code that it needs, and is registered once."""

import contextlib
import importlib.metadata
import io
import json
import os
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import mlflow
import numpy as np
import pandas
import pytest
from mlflow import MlflowClient
from mlflow.utils.workspace_context import WorkspaceContext
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name, parse_wheel_filename

import raykiln
from raykiln.checks.job import load_job
from raykiln.cluster.jobs_client import answers
from raykiln.errors import ServiceError
from raykiln.runs.trained import model_folder
from raykiln.services.processes import Service, end_services, free_ports
from support.cli import PLUGIN, eventually
from support.mlflow_proxy import artifacts_of
from support.runs import make_run
from support.torch_runs import job_of, run_here
from support.tracked_runs import MARKS, released_run, tracked_at

pytestmark = pytest.mark.timeout(400)

PLUG_IN = """
import numpy, of_the_job
from private_helper import FACTOR
from raykiln.kinds import Kind, Objective, Served
from raykiln.spec.job import Job

def load(run):
    return run.artifacts.read_json("model/weight.json")

def serve(weight):
    return Served(numpy.zeros(1), lambda inputs: inputs * weight * FACTOR)

KIND = Kind("scale", "", Job, "", Objective("loss"), "", load_model="scale_kind:load", serve="scale_kind:serve")
"""


@pytest.fixture
def scaling_run(uri, tmp_path, monkeypatch):
    """Of a plug-in kind that runs from its checkout, and needs a package that pip took from git."""
    files = {
        "checkout/scale_kind.py": PLUG_IN,
        "site/scale_kind-2.0.dist-info/METADATA": "Name: scale-kind\nVersion: 2.0\nRequires-Dist: raykiln\n"
        "Requires-Dist: private-helper\nRequires-Dist: pytest; extra == 'dev'",
        "site/scale_kind-2.0.dist-info/entry_points.txt": "[raykiln.kinds]\nscale = scale_kind:KIND",
        "site/private_helper.py": "FACTOR = 7",
        "site/private_helper-1.0.dist-info/METADATA": "Name: private-helper\nVersion: 1.0\nRequires-Dist: six",
        "site/private_helper-1.0.dist-info/RECORD": "private_helper.py,,\nprivate_helper-1.0.dist-info/RECORD,,",
        "site/private_helper-1.0.dist-info/direct_url.json": '{"url": "https://git.invalid", "vcs_info": {}}',
        "site/of_the_job.py": "",
        "site/of_the_job-1.0.dist-info/METADATA": "Name: of-the-job\nVersion: 1.0",
        "site/of_the_job-1.0.dist-info/RECORD": "of_the_job.py,,",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True, parents=True)
        (tmp_path / name).write_text(text)
    for folder in ("site", "checkout"):
        monkeypatch.syspath_prepend(tmp_path / folder)
    job = load_job({"kind": "scale", "env": {"pip": ["of-the-job>=1", "ruff"]}}).job
    run = make_run(tmp_path, job, status="succeeded", entry="scale_kind:KIND")
    model_folder(run).write_json("weight.json", 3)
    yield tracked_at(run, uri)
    for module in ("scale_kind", "private_helper", "of_the_job"):
        sys.modules.pop(module, None)


def download(uri, registered, folder):
    source = MlflowClient(uri).get_model_version(registered["name"], registered["version"]).source
    return Path(mlflow.artifacts.download_artifacts(source, dst_path=str(folder), tracking_uri=uri))


def requirements_of(model):
    """The names of its wheels, and its pins by name."""
    lines = (model / "requirements.txt").read_text().splitlines()
    wheels = {parse_wheel_filename(Path(line).name)[0]: model / line for line in lines if line.endswith(".whl")}
    pins = [Requirement(line) for line in lines if not line.endswith(".whl")]
    return wheels, {canonicalize_name(pin.name): pin for pin in pins}


def test_a_model_holds_the_running_code_and_no_secret_and_is_registered_once(uri, proxy, tmp_path, recwarn):
    run = released_run(tmp_path, proxy.uri)
    proxy.refuse = lambda request: 403 * request.path.endswith("log.txt")
    first = raykiln.register(run.store.root, "game")
    loaded = mlflow.pyfunc.load_model(model := download(uri, first, tmp_path / "model"))
    expected = raykiln.load_model(run.store.root).strategies()[0]
    np.testing.assert_allclose(loaded.predict(pandas.DataFrame({"seat": [0]})), [expected])
    assert not [each for each in recwarn if each.category is UserWarning]
    assert not [mark for mark in MARKS for request in proxy.seen if mark.encode() in request.body]

    wheels, pins = requirements_of(model)
    assert wheels.keys() == {"raykiln"} and "raykiln" not in pins
    assert str(pins["torch"].specifier) == f"=={importlib.metadata.version('torch').partition('+')[0]}"
    source = Path(raykiln.__file__).parent
    with zipfile.ZipFile(wheels["raykiln"]) as wheel:
        for path in (source / "api/models.py", *source.rglob("*.yaml")):
            assert wheel.read(f"raykiln/{path.relative_to(source)}") == path.read_bytes()

    again = raykiln.register(run.store.root, "game", aliases="best")
    assert [(each["version"], each["new"]) for each in (first, again)] == [(1, True), (1, False)]
    assert MlflowClient(uri).get_model_version_by_alias("game", "best").version == "1"

    MlflowClient(uri).delete_run(run.mirror_state().run_id)
    with pytest.raises(ServiceError, match=f"mlflow runs restore --run-id {run.mirror_state().run_id}"):
        raykiln.register(run.store.root, "game")


def test_a_plug_in_and_its_private_packages_are_stored_and_new_code_leaves_a_version_alone(uri, scaling_run, tmp_path):
    first = raykiln.register(scaling_run.store.root, "scale")
    before = artifacts_of(uri, scaling_run.mirror_state().run_id)
    (tmp_path / "checkout/scale_kind.py").write_text(f"{PLUG_IN}# Changed.")
    second = raykiln.register(scaling_run.store.root, "scale")
    assert second["version"] == 2 and before.items() < artifacts_of(uri, scaling_run.mirror_state().run_id).items()

    (old, pins), (new, _) = (requirements_of(download(uri, each, tmp_path / "model")) for each in (first, second))
    assert old.keys() == {"raykiln", "scale-kind", "private-helper", "of-the-job"}
    assert "six" in pins and not {"pytest", "ruff"} & pins.keys()
    assert not old.keys() & pins.keys()
    # MLflow reuses an environment whose requirements read the same.
    assert old["scale-kind"].name != new["scale-kind"].name
    assert next(importlib.metadata.distributions(path=[str(old["scale-kind"])])).requires is None


def environment_with(pins, folder):
    """A new environment with only these packages and what they need. They are links to this one's, and not fetched."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    site = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    queue, linked = [*pins, Requirement("pip")], set()
    for requirement in queue:
        if (key := (canonicalize_name(requirement.name), frozenset(requirement.extras))) not in linked:
            linked.add(key)
            package = importlib.metadata.distribution(requirement.name)
            for top in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
                with contextlib.suppress(FileExistsError):
                    (site / top).symlink_to(package.locate_file(top))
            extras = [{"extra": extra} for extra in ("", *requirement.extras)]
            needs = map(Requirement, package.requires or ())
            queue += [each for each in needs if not each.marker or any(map(each.marker.evaluate, extras))]
    return folder / "bin/python"


@pytest.mark.faults
@pytest.mark.parametrize("kind", ["psro", "plug-in"])
def test_a_model_serves_in_an_environment_that_has_no_raykiln(uri, tmp_path, request, kind):
    if kind == "psro":
        run, inputs = released_run(tmp_path, uri), {"dataframe_records": [{"seat": 0}]}
        expected = [raykiln.load_model(run.store.root).strategies()[0]]
    else:
        run, inputs, expected = request.getfixturevalue("scaling_run"), {"inputs": [2.0]}, [42]
    model = download(uri, raykiln.register(run.store.root, f"served {kind}"), tmp_path / "model")
    python = environment_with(requirements_of(model)[1].values(), tmp_path / "venv")
    env = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
    env["PATH"] = f"{python.parent}{os.pathsep}{env['PATH']}"
    assert subprocess.run([python, "-c", "import raykiln"], env=env, cwd=model, capture_output=True).returncode
    # As MLflow does it, but with no index in which pip could look for one of the wheels.
    install = [python, "-m", "pip", "install", "--quiet", "--no-index", "--no-compile", "-r", "requirements.txt"]
    subprocess.run(install, env=env, cwd=model, check=True)

    (tmp_path / "inputs.json").write_text(json.dumps(inputs))
    predict = ["models", "predict", "-m", model, "-i", "inputs.json", "-o", "outputs.json", "--env-manager", "local"]
    subprocess.run([python, "-m", "mlflow", *predict], env=env, cwd=tmp_path, check=True)
    np.testing.assert_allclose(json.loads((tmp_path / "outputs.json").read_text())["predictions"], expected)


@pytest.fixture
def team_server(tmp_path):
    """A second real server, with workspaces."""
    port = free_ports({"mlflow": 0})["mlflow"]
    words = [sys.executable, "-m", "mlflow", "server", f"--port={port}", "--workers=1", "--enable-workspaces"]
    words.append("--backend-store-uri=sqlite:///mlflow.db")
    env = os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    server = Service.spawn(words, env, tmp_path, tmp_path / "mlflow.log", str(tmp_path))
    try:
        eventually(lambda: answers(f"http://127.0.0.1:{port}/health"))
        yield f"http://127.0.0.1:{port}"
    finally:
        end_services([server])


def follow_the_advice(stderr, inputs):
    """What the model gives in a new process that runs the lines which `register` has printed."""
    lines = [line.strip() for line in stderr.partition("Next, in Python:")[2].partition("Or in")[0].splitlines()]
    script = "\n".join(["import mlflow, pandas", *lines[:-1], f"print(*{lines[-1]}.predict({inputs}).flat)"])
    return [float(each) for each in subprocess.check_output([sys.executable, "-c", script]).split()]


@pytest.mark.faults
def test_a_job_its_resume_and_its_model_keep_to_their_workspace_and_registry(cluster, uri, team_server, tmp_path):
    MlflowClient(team_server).create_workspace("vision")
    first_shell = {"MLFLOW_TRACKING_URI": team_server, "MLFLOW_WORKSPACE": "vision"}
    assert cluster.json("doctor", env=first_shell)["ok"]
    run = cluster.json(
        "run", cluster.job("spaced", kind="counter", steps=10**6, pause=0.1, time_limit="1s"), env=first_shell, code=130
    )
    resumed = cluster.json("resume", run["id"], env={"MLFLOW_WORKSPACE": "speech"}, code=130)
    assert resumed["mlflow"] == run["mlflow"] and run["mlflow"]["error"] is None
    with WorkspaceContext("vision"):
        assert "raykiln.attempt.2" in MlflowClient(team_server).get_run(run["mlflow"]["run_id"]).data.tags

    for name, (server, submission) in {
        "spaced": (team_server, {"workspace": "vision"}),
        "apart": (uri, {"registry_uri": team_server}),
    }.items():
        game = tracked_at(released_run(tmp_path / name, server), server, **submission)
        said = cluster("register", game.store.root, name)
        assert said.stderr.lstrip().startswith("Next, in Python:")
        with WorkspaceContext(submission.get("workspace")):
            assert MlflowClient(team_server).get_model_version(name, "1").run_id == game.mirror_state().run_id
        expected = raykiln.load_model(game.store.root).strategies()[0]
        np.testing.assert_allclose(follow_the_advice(said.stderr, "pandas.DataFrame({'seat': [0]})"), expected)
        (tmp_path / name / "in.csv").write_text("seat\n0\n")
        line = said.stderr.splitlines()[-1].replace("INPUT -o OUT", "in.csv")
        shell = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "RAYKILN_HOME": str(cluster.home)}
        table = subprocess.check_output(line, shell=True, cwd=tmp_path / name, env=os.environ | shell)
        np.testing.assert_allclose(pandas.read_csv(io.BytesIO(table)).filter(like="probability").iloc[0], expected)


def test_a_local_run_keeps_the_mlflow_that_it_was_registered_in(uri, tmp_path, monkeypatch):
    (job := tmp_path / "job.yaml").write_text(raykiln.init("robust-rl"))
    run = raykiln.run(job, raykiln.check(job).job.shortened(), local=True)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    assert raykiln.register(run, f"local-{run.id}")["version"] == 1
    assert (run.refresh().record.submission.tracking_uri, run.record.submission.embedded_mlflow) == (uri, False)


def test_the_registry_gets_the_best_step_and_not_the_last(uri, monkeypatch):
    run = run_here(job_of("table", binary=True), {"train.epochs": 3, "objective.mode": "max"})  # The worst, on purpose.
    (step, loss), *_, (_, last_loss) = run.metrics()["val/loss"]
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    raykiln.register(run, "early")
    assert MlflowClient(uri).get_model_version("early", "1").tags["raykiln.step"] == str(step)
    assert raykiln.evaluate("models:/early/1")["loss"] == loss > last_loss


def test_a_registered_model_predicts_scores_exports_and_is_a_jobs_input(uri, cli, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(PLUGIN)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    (data := tmp_path / "in.csv").write_text("x\n1\n")
    here, runs = cli.in_process(), [raykiln.run({"kind": "sum", "steps": steps}, local=True) for steps in (10, 20)]
    said = here("register", runs[0].id, "adder", "--alias", "best")
    assert "at step 10 of 10 is version 1" in said.stdout
    assert said.stderr.endswith("\n  raykiln predict models:/adder@best INPUT -o OUT\n")
    raykiln.register(runs[1], "adder")
    for run in runs:
        shutil.rmtree(run.dir)
    for name, total in (("adder@best", 10), ("adder/2", 20), ("adder/latest", 20)):
        assert here("predict", f"models:/{name}", data).stdout == f"prediction\n{total + 1}\n"
        assert here.json("eval", f"models:/{name}", data) == {"largest": total + 1}
        assert raykiln.load_model(f"models:/{name}").origin["step"] == total
    assert raykiln.load_model(raykiln.export("models:/adder@best", tmp_path / "export")).total == 10
    served = mlflow.pyfunc.load_model("models:/adder@best").predict(pandas.DataFrame({"x": [1]}), params={"times": 3})
    assert served["prediction"].tolist() == [31]
    for name, words in (("addr@best", "Did you mean adder?"), ("adder@bst", "Did you mean best?"), ("adder/3", "is 2")):
        assert words in here("predict", f"models:/{name}", data, code=2).stderr

    (gate := tmp_path / "gate").write_text("shut")
    with pytest.raises(raykiln.RunFailed) as caught:
        raykiln.run({"kind": "sum", "base": "models:/adder@best", "gate": str(gate)}, local=True)
    [recorded] = caught.value.run.record.inputs
    assert (recorded.model, recorded.run) == ("models:/adder/1", runs[0].id)
    gate.write_text("")
    MlflowClient(uri).set_registered_model_alias("adder", "best", "2")
    shutil.rmtree(recorded.location)
    assert raykiln.resume(caught.value.run, local=True).result["total"] == 12
    assert raykiln.run({"kind": "sum", "base": "models:/adder@best"}, local=True).result["total"] == 22

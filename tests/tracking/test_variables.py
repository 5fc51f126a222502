"""MLflow's variables reach the process that mirrors a run, and `doctor` finds what they leave broken."""

import json
import os
import secrets
import subprocess

import pytest
from mlflow import MlflowClient

from raykiln.checks.job import load_job
from raykiln.storage.store import open_store
from raykiln.tracking import variables
from raykiln.tracking.mirror import Mirror, sync_once
from support.mlflow_proxy import artifacts_of, mlflow_proxy, write_certificate
from support.runs import make_run
from support.tracked_runs import page_of, tracked_at

pytestmark = pytest.mark.timeout(300)


def move_to_a_node(monkeypatch, **shell):
    """Leave only what a job gets from a shell that has these variables."""
    with monkeypatch.context() as users:
        for name, value in shell.items():
            users.setenv(name, str(value))
        passed = variables.for_nodes(embedded=False)
    for name, value in passed.items():
        monkeypatch.setenv(name, value)


def sync(folder, uri):
    return sync_once(Mirror(tracked_at(folder, uri), uri), folder, folder.record())


def test_certificates_reach_a_node_that_lacks_their_files(uri, tmp_path, monkeypatch):
    own, bundle = write_certificate(tmp_path / "own.pem"), tmp_path / "bundle.pem"
    bundle.write_text("# As large as a system's bundle.\n" * 8000 + own.read_text())
    with mlflow_proxy(uri, own) as proxy:
        assert "MLFLOW_TRACKING_SERVER_CERT_PATH" in sync(folder := make_run(tmp_path), proxy.uri)
        move_to_a_node(monkeypatch, MLFLOW_TRACKING_SERVER_CERT_PATH=bundle, MLFLOW_TRACKING_CLIENT_CERT_PATH=own)
        key = own.read_text().splitlines()[1]
        own.unlink()
        bundle.unlink()
        assert sync(folder, proxy.uri) is None
    assert "job.yaml" in artifacts_of(uri, folder.mirror_state().run_id)
    assert any(key in os.environ.get(name, "") for name in variables.SECRETS)
    subprocess.run(["true"], check=True)  # Linux refuses a variable that is too long.


def test_a_saved_login_reaches_a_node(proxy, tmp_path, monkeypatch):
    (tmp_path / ".mlflow").mkdir()
    login = "[mlflow]\nmlflow_tracking_username = me\nmlflow_tracking_password = pw"
    (tmp_path / ".mlflow/credentials").write_text(login)
    proxy.refuse = lambda request: 401 * (request.headers.get("authorization") != "Basic bWU6cHc=")
    assert "MLFLOW_TRACKING_PASSWORD" in sync(folder := make_run(tmp_path), proxy.uri)
    move_to_a_node(monkeypatch, HOME=tmp_path)
    assert sync(folder, proxy.uri) is None


def test_calls_are_signed_with_sigv4(uri, proxy, tmp_path, monkeypatch):
    move_to_a_node(monkeypatch, MLFLOW_TRACKING_AWS_SIGV4="true")
    assert variables.needs_aws()
    for name, value in {"AWS_ACCESS_KEY_ID": "me", "AWS_SECRET_ACCESS_KEY": "pw", "AWS_DEFAULT_REGION": "x"}.items():
        monkeypatch.setenv(name, value)
    proxy.refuse = lambda request: 403 * ("AWS4-HMAC-SHA256 Credential=me/" not in request.headers["authorization"])
    sync(folder := make_run(tmp_path, status="stopped"), proxy.uri)
    monkeypatch.delenv("MLFLOW_TRACKING_AWS_SIGV4")
    assert page_of(uri, folder).info.status == "KILLED"


@pytest.mark.parametrize("workspace", ["vision", None])
def test_a_run_keeps_its_workspace_in_another_shell(proxy, tmp_path, monkeypatch, workspace):
    proxy.has_workspaces = True
    folder = tracked_at(make_run(tmp_path), proxy.uri, workspace=workspace)
    monkeypatch.setenv("MLFLOW_WORKSPACE", "speech")
    assert sync(folder, proxy.uri) is None
    assert {request.headers.get("x-mlflow-workspace") for request in proxy.seen if "/2.0/" in request.path} == {
        workspace
    }
    assert os.environ["MLFLOW_WORKSPACE"] == "speech"


def test_artifacts_that_go_straight_to_s3_get_the_keys_and_the_endpoint(uri, s3_server, tmp_path, monkeypatch):
    prefix, client = secrets.token_hex(4), MlflowClient(uri)
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.setenv(name, s3_server[name])
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    assert not variables.needs_aws()
    experiment = client.create_experiment(prefix, f"s3://runs/{prefix}")
    try:
        assert variables.needs_aws()
        move_to_a_node(monkeypatch, MLFLOW_S3_ENDPOINT_URL=s3_server["AWS_ENDPOINT_URL"])
        job = load_job({"kind": "llm.pretrain", "experiment": prefix, "data": {"files": "a"}}).job
        assert sync(folder := make_run(tmp_path, job), uri) is None
    finally:
        client.delete_experiment(experiment)
    monkeypatch.setenv("AWS_ENDPOINT_URL", s3_server["AWS_ENDPOINT_URL"])
    assert open_store(f"s3://runs/{prefix}").exists(f"{folder.mirror_state().run_id}/artifacts/job.yaml")


@pytest.mark.parametrize(("refused", "step"), [("", None), ("log-metric", "a metric"), (".txt", "an artifact")])
def test_doctor_writes_a_metric_and_an_artifact_and_leaves_neither(uri, proxy, refused, step):
    from raykiln.tracking.server import Server, try_reading, try_writing

    proxy.refuse = lambda request: 403 * bool(refused and request.path.endswith(refused))
    fault = try_writing(Server(proxy.uri))
    assert (fault and fault.cause.partition(" was not written")[0]) == step
    assert try_reading(Server(proxy.uri)) is None
    [deletion] = [request.body for request in proxy.seen if request.path.endswith("runs/delete")]
    run = MlflowClient(uri).get_run(json.loads(deletion)["run_id"])
    assert (run.info.lifecycle_stage, artifacts_of(uri, run.info.run_id)) == ("deleted", {})
    assert any(request.is_upload for request in proxy.seen) == (step != "a metric")

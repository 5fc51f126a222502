import subprocess

import pytest
from mlflow import MlflowClient

import raykiln
from support.cli import PLUGIN
from support.nodes import can_mount


@pytest.fixture
def mlflow_client(cluster):
    return MlflowClient(cluster.services["tracking_uri"])


@pytest.fixture(scope="session")
def here(cluster):
    """The command line inside the test's process, for `--local` and for commands that only read."""
    return cluster.in_process()


@pytest.fixture(autouse=True)
def private_home(cluster, monkeypatch):
    """Calls from Python use the shared cluster too, and a failed test leaves no run on it."""
    monkeypatch.setenv("RAYKILN_HOME", str(cluster.home))
    monkeypatch.syspath_prepend(PLUGIN)
    yield
    for run in raykiln.list_runs():
        run.stop(now=True)


@pytest.fixture
def small_disk(tmp_path):
    if not can_mount():
        pytest.skip("needs the right to mount")
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4m", "none", tmp_path], check=True)
    yield tmp_path
    for run in raykiln.list_runs(storage=tmp_path):
        run.stop(now=True)
    subprocess.run(["umount", "--lazy", tmp_path], check=True)

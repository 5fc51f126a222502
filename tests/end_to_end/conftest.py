import pytest
from mlflow import MlflowClient

import raykiln
from support.cli import PLUGIN


@pytest.fixture
def mlflow_client(cluster):
    return MlflowClient(cluster.services["tracking_uri"])


@pytest.fixture(autouse=True)
def private_home(cluster, monkeypatch):
    """Calls from Python use the shared cluster too, and a failed test leaves no run on it."""
    monkeypatch.setenv("RAYKILN_HOME", str(cluster.home))
    monkeypatch.syspath_prepend(PLUGIN)
    yield
    for run in raykiln.list_runs():
        run.stop(now=True)

import pytest
from mlflow import MlflowClient

import raykiln


@pytest.fixture
def mlflow_client(cluster):
    return MlflowClient(cluster.services["tracking_uri"])


@pytest.fixture(autouse=True)
def private_home(cluster, monkeypatch):
    """Calls from Python use the shared cluster too, and a failed test leaves no run on it."""
    monkeypatch.setenv("RAYKILN_HOME", str(cluster.home))
    yield
    for run in raykiln.list_runs():
        run.stop(now=True)

import pytest

from support.mlflow_proxy import mlflow_proxy


@pytest.fixture(scope="session")
def uri(shared_cli):
    """The shared MLflow. These tests do not wait for Ray."""
    return shared_cli.json("ui", env={"PYTHONPATH": ""})["tracking_uri"]


@pytest.fixture
def proxy(uri):
    with mlflow_proxy(uri) as proxy:
        yield proxy

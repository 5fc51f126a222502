import pytest

from support.mlflow_proxy import mlflow_proxy


@pytest.fixture
def uri(cluster):
    return cluster.services["tracking_uri"]


@pytest.fixture
def proxy(uri):
    with mlflow_proxy(uri) as proxy:
        yield proxy

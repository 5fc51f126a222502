import os

import pytest

import raykiln
from support.cli import PLUGIN, Cli
from support.hosts import Network
from support.stack import Stack
from support.text import write_prose


def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent.name == "many_nodes":
            item.add_marker(pytest.mark.timeout(900))


@pytest.fixture(scope="session")
def network():
    if not os.environ.get("RAYKILN_TEST_NETWORK"):
        pytest.skip("needs a network namespace of its own: run `make test-cluster`")
    yield (network := Network())
    network.close()


@pytest.fixture(scope="session")
def stack(network):
    return Stack(network)


@pytest.fixture(scope="session")
def client(stack):
    """The command line of a user outside the cluster, who knows its services by other addresses than the nodes do."""
    cli = Cli(stack.network.root / "client/home", cwd=stack.network.root / "client")
    cli(
        *("cluster", "add", "team", "--address", stack.url(8265), "--token-file", stack.folder / "token"),
        *("--storage", "s3://raykiln/runs", "--tracking-uri", stack.url(5000), "--s3-endpoint", stack.url(9000)),
        *("--nodes-tracking-uri", "http://mlflow:5000", "--nodes-s3-endpoint", "http://s3:9000"),
    )
    return cli


@pytest.fixture
def team(stack, client, monkeypatch):
    """That command line. Calls from Python use the cluster too, and a failed test leaves no run on it."""
    monkeypatch.setenv("RAYKILN_HOME", str(client.home))
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", stack.secrets["S3_KEY"])
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", stack.secrets["S3_SECRET"])
    monkeypatch.setenv("MLFLOW_TRACKING_USERNAME", "jobs")
    monkeypatch.setenv("MLFLOW_TRACKING_PASSWORD", stack.secrets["MLFLOW_JOBS_PASSWORD"])
    monkeypatch.syspath_prepend(PLUGIN)
    raykiln.use_cluster("team")
    yield client
    for run in raykiln.list_runs():
        run.stop(now=True)
    raykiln.use_cluster(None)


@pytest.fixture(scope="session")
def llm_job(client):
    (client.cwd / "books [é]").mkdir()
    write_prose(client.cwd / "books [é]/prose.txt")
    return client.job(
        "books",
        kind="llm.pretrain",
        resources={"workers": [1, 2]},
        checkpoint={"every": 10},
        data={"files": ["books [é]/*.txt"], "tokenizer": "bpe:300"},
        model={"layers": 1, "heads": 2, "width": 32, "context": 32},
        train={"steps": 150, "batch": 4, "precision": "fp32", "compile": False, "log_every": 1, "eval_every": 20},
    )

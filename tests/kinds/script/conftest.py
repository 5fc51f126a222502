import functools

import pytest

import raykiln
from raykiln.spec.placement import Placement
from support.scripts import script_job


@pytest.fixture
def job(tmp_path):
    return functools.partial(script_job, tmp_path / "project")


@pytest.fixture
def run(job):
    return lambda text, **values: raykiln.run(job(text, **values), local=True)


@pytest.fixture
def two_ranks(monkeypatch):
    """A local run then starts them as a cluster's node would."""
    monkeypatch.setattr("raykiln.driver.local.Placement", lambda _, *rest: Placement(2, *rest))

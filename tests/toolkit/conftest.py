from pathlib import Path

import pytest

import raykiln

PLUGIN = Path(__file__).parent / "plugin"


@pytest.fixture
def work(monkeypatch):
    """Runs a function of `works.py` as a job, and gives the run however it ended."""
    monkeypatch.syspath_prepend(PLUGIN)

    def run(do, changes=None, *, local=True, **given):
        try:
            return raykiln.run({"kind": "work", "do": f"works:{do}", "given": given}, changes or {}, local=local)
        except raykiln.RunFailed as failure:
            return failure.run

    return run


@pytest.fixture
def calls(tmp_path):
    return tmp_path / "calls"

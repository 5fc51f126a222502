import shutil

import pytest

from support.cli import PLUGIN


@pytest.fixture(autouse=True)
def plugin(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(PLUGIN)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def become_colleague(tmp_path, monkeypatch):
    """From this call on the sender's home is gone. It must still be when the test ends."""

    def become():
        shutil.rmtree(tmp_path / "home", ignore_errors=True)
        monkeypatch.setenv("RAYKILN_HOME", str(tmp_path / "colleague"))
        return tmp_path / "colleague/runs"

    yield become
    assert not (tmp_path / "home").exists()

import pytest

from raykiln.runs.lookup import default_storage
from raykiln.storage.store import open_store


@pytest.fixture
def storage():
    return default_storage()


@pytest.fixture(params=["disk", pytest.param("bucket", marks=pytest.mark.faults)])
def anywhere(request, tmp_path):
    """A team's storage."""
    return open_store(request.getfixturevalue("bucket") if request.param == "bucket" else tmp_path / "team")

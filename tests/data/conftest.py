import pytest

from raykiln.data.reading import read_table
from raykiln.data.settings import TableFormat


@pytest.fixture
def save(tmp_path):
    def save(content, name="a.csv"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return save


@pytest.fixture
def read(save):
    """The columns of a file with this content, as lists with None for an empty cell."""

    def read(content, name="a.csv", *, columns=None, types=None, **keys):
        frame = read_table(save(content, name), TableFormat(**keys), columns=columns, types=types)
        return frame.astype(object).where(frame.notna(), None).to_dict("list")

    return read

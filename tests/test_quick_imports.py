import importlib
import subprocess
import sys
from unittest import mock

import pytest

from raykiln.quick_imports import hiding, standing_in_for


def test_a_package_is_hidden_only_in_the_block_and_only_if_it_is_not_yet_imported(tmp_path, monkeypatch):
    (tmp_path / "optional_part.py").write_text("SIZE = 3")
    monkeypatch.syspath_prepend(tmp_path)
    with hiding("optional_part", "subprocess"):
        assert importlib.import_module("subprocess") is subprocess
        with pytest.raises(ImportError):
            importlib.import_module("optional_part")
    assert importlib.import_module("optional_part").SIZE == 3
    del sys.modules["optional_part"]


def test_a_stand_in_serves_the_block_and_a_later_import_gets_the_real_package(tmp_path, monkeypatch):
    (tmp_path / "whole/slow").mkdir(parents=True)
    (tmp_path / "whole/__init__.py").write_text("from whole.slow.tables import Table")
    (tmp_path / "whole/slow/tables.py").write_text("Table = 'real'")
    monkeypatch.syspath_prepend(tmp_path)
    with mock.patch.dict(sys.modules):
        with standing_in_for("whole.slow"):
            whole = importlib.import_module("whole")
        assert isinstance(whole.Table, type)
        assert not hasattr(whole, "slow")
        assert importlib.import_module("whole.slow.tables").Table == "real"


def test_the_driver_imports_ray_train_without_ray_data_and_pandas():
    """The first assertion fails once Ray Train no longer needs the stand-ins."""

    def heavy_after(code):
        shown = "import sys; print(*sorted({'pandas', 'ray.data'} & sys.modules.keys()))"
        return subprocess.check_output([sys.executable, "-c", f"{code}; {shown}"], text=True).split()

    assert heavy_after("import ray.train") == ["pandas", "ray.data"]
    assert heavy_after("from raykiln.engines.gradient.trainer import import_engine; import_engine()") == []

"""Packing and finding a bundle, with made-up libraries. The real ones need a package index."""

import random
import sys

import pytest

import raykiln
from gpu_check import bundle, jobs

PYTHON = "{}.{}".format(*sys.version_info)


def packed(tmp_path, content, python=PYTHON, **options):
    (libraries := tmp_path / f"made/libraries/python{python}").mkdir(parents=True, exist_ok=True)
    (libraries / "library").write_bytes(content)
    (checkout := tmp_path / "checkout").mkdir(exist_ok=True)
    return bundle.pack(tmp_path / "made", checkout, python, **options)


def test_a_checkout_takes_its_newest_bundle_if_that_is_for_this_python(tmp_path):
    for content in (b"first", b"second"):
        packed(tmp_path, content)
        libraries = bundle.libraries(tmp_path / "checkout")
        assert (libraries / "library").read_bytes() == content
    (libraries / "library").write_bytes(b"not unpacked again")
    assert (bundle.libraries(tmp_path / "checkout") / "library").read_bytes() == b"not unpacked again"
    assert bundle.libraries(libraries.parents[1]) == libraries

    other = packed(tmp_path, b"other", python="3.99")
    assert list(other.parent.iterdir()) == [other] and bundle.libraries(tmp_path / "checkout") is None


def test_a_bundle_over_the_limit_is_not_written(tmp_path):
    with pytest.raises(SystemExit, match=r"take 0\.2 MiB, and the limit is 0\.1"):
        packed(tmp_path, random.randbytes(200_000), most_mib=0.1)
    assert not list((tmp_path / "checkout").iterdir())


def test_the_checks_meshes_need_no_vtk_which_a_bundle_has_no_room_for(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyvista", None)
    job = jobs.tiny("mesh", "cpu")
    assert raykiln.check(job).plan["files"] == 5
    (tmp_path / "wing.vtu").touch()
    with pytest.raises(raykiln.InputError, match="needs VTK"):
        raykiln.check(job, {"data.val": str(tmp_path / "wing.vtu")})

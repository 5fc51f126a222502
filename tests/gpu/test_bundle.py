"""Packing and finding a bundle, with made-up libraries. The real ones need a package index."""

import os
import random
import subprocess
import sys
from importlib import metadata

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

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


def test_the_checks_runs_import_only_what_torch_and_a_bundle_bring():
    brought, waiting = {"raykiln", "deepspeed"}, ["torch", *bundle.PACKAGES]
    waiting.remove("nvidia-ml-py")  # DeepSpeed asks for it only where it finds a GPU.
    while waiting:
        if (name := canonicalize_name(waiting.pop())) not in brought:
            brought.add(name)
            needs = map(Requirement, metadata.requires(name) or [])
            waiting += [each.name for each in needs if not each.marker or each.marker.evaluate({"extra": ""})]
    owners = metadata.packages_distributions().items()
    absent = [module for module, names in owners if brought.isdisjoint(map(canonicalize_name, names))]
    assert {"ray", "pandas"} <= set(absent)
    code = f"""import sys; sys.modules.update(dict.fromkeys({absent!r}))
from gpu_check import checks, plan
checks.reference(plan.Setup("cpu"), "llm"), checks.reference(plan.Setup("cpu"), "mesh")"""
    paths = os.pathsep.join(str(bundle.ROOT / name) for name in ("benchmarks", "tests"))
    subprocess.run([sys.executable, "-c", code], env=os.environ | {"PYTHONPATH": paths}, check=True)


def test_the_checks_meshes_need_no_vtk_which_a_bundle_has_no_room_for(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyvista", None)
    job = jobs.tiny("mesh", "cpu")
    assert raykiln.check(job).plan["files"] == 5
    (tmp_path / "wing.vtu").touch()
    with pytest.raises(raykiln.InputError, match="needs VTK"):
        raykiln.check(job, {"data.val": str(tmp_path / "wing.vtu")})

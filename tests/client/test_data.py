import io
import json
import shutil
import subprocess
import sys
import zipfile

import pytest

from raykiln import InputError
from raykiln.checks.job import load_job
from raykiln.client import data as staging
from raykiln.client.bundle import Bundle
from raykiln.client.code import find_own_code, pack_code
from raykiln.errors import StorageError
from raykiln.kinds.llm.data.sources import list_sources
from raykiln.kinds.mesh.data.cases import list_cases
from raykiln.runs.folder import RunFolder
from raykiln.runs.staged import Staged
from raykiln.runs.stored_code import zip_files
from raykiln.storage.store import Store, open_store
from support.text import make_prose


@pytest.fixture
def user(tmp_path):
    (folder := tmp_path / "user [1]").mkdir()
    return folder


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def on_a_node(tmp_path, user, job, notices=None):
    """Stage a job, take the user's files away, and return the job as a node has it."""
    loaded, folder = load_job(job | {"stage_files": True}), RunFolder(Store(tmp_path / "runs/a"))
    Bundle.pack(loaded, folder.store.parent, False, ([] if notices is None else notices).append).keep_in(folder)
    shutil.rmtree(user)
    (staged := Staged.of(folder)).require()
    return staged.relocate(loaded.job), staged


def test_a_node_finds_the_same_sources_and_each_content_is_sent_once(tmp_path, user):
    texts = {"a/1.txt": "one", "a/2.txt": "two", "a/deep/3.txt": "one", "unused.txt": "four"}
    write(user, texts)
    (user / "held.txt").symlink_to(user / "a/2.txt")
    job, notices = (
        {"kind": "llm.pretrain", "data": {"files": [str(user / "a")], "val_files": str(user / "held.txt")}},
        [],
    )
    moved, staged = on_a_node(tmp_path, user, job, notices)
    train, val = list_sources(moved.data)
    assert [staged.as_users(str(each.path)) for each in train] == [str(user / "a/1.txt"), str(user / "a/deep/3.txt")]
    assert [each.path.read_text() for each in train + val] == ["one", "one", "two"]
    assert len(notices) == 1 and "Staging 2 of 3" in notices[0]

    write(user, {"b/renamed.txt": "two"})
    on_a_node(tmp_path, user, {"kind": "llm.pretrain", "data": {"files": str(user / "b")}}, notices)
    assert len(notices) == 1


def test_a_sweep_stages_the_files_that_its_space_names(tmp_path, user):
    write(user, {name: make_prose(seed=seed) for seed, name in enumerate(["a.txt", "b.txt", "c.txt"])})
    mix = {"only": {"files": str(user / "a.txt")}}
    space = {"data.mix.only.files": f"grid('{user}/b.txt', '{user}/c.txt')"}
    _, staged = on_a_node(tmp_path, user, {"kind": "llm.pretrain", "data": {"mix": mix}, "tune": {"space": space}})
    assert sorted(path.name for path in staged.root.rglob("*.txt")) == ["a.txt", "b.txt", "c.txt"]


def test_a_mesh_brings_its_arrays_and_a_layout_only_what_it_reads(tmp_path, user):
    write(user, {"a.xdmf": "<DataItem>arrays/a.h5:/x</DataItem>", "arrays/a.h5": "x"})
    job = {"kind": "mesh.transolver", "data": {"train": str(user / "a.xdmf"), "targets": "p"}}
    moved, staged = on_a_node(tmp_path, user, job)
    [case] = list_cases(moved.data)
    part = Staged.holding(case.paths).only(case.files())
    shutil.rmtree(staged.root)
    part.require()
    assert [path.name for path in case.files()] == ["a.xdmf", "a.h5"]

    index = json.dumps({"train_set": ["a"], "test_set": ["b"]})
    write(user, {"set/airplane_dataset.json": index, "set/a.h5": "a", "set/b.h5": "b", "set/archive.tar": "large"})
    moved, staged = on_a_node(
        tmp_path, user, {"kind": "mesh.transolver", "data": {"layout": "aircraft", "root": str(user)}}
    )
    assert len(list_cases(moved.data)) == 2 and len(staged.manifest.digests) == 3


def test_auto_leaves_files_beside_the_storage_and_stages_the_others(tmp_path, prose, bucket):
    loaded = load_job({"kind": "llm.pretrain", "data": {"files": str(prose)}})
    assert Bundle.pack(loaded, Store(tmp_path / "runs"), True, print).manifest is None
    assert Bundle.pack(loaded, open_store(bucket), False, print).manifest is None
    assert Bundle.pack(loaded, open_store(bucket), True, print).manifest.settings == [str(prose)]


def test_a_machine_without_the_files_resumes_with_what_was_staged(tmp_path, user):
    write(user, {"a.txt": make_prose()})
    loaded = load_job({"kind": "llm.pretrain", "stage_files": True, "data": {"files": str(user / "a.txt")}})
    bundle = Bundle.pack(loaded, Store(tmp_path / "runs"), True, print)
    assert not bundle.is_needed(loaded, 1)
    faulty = {"data": {"files": str(user / "a.txt")}, "model": {"init_from": str(tmp_path / "no-model")}}
    with pytest.raises(InputError, match="init_from"):
        bundle.is_needed(load_job({"kind": "llm.pretrain", **faulty}), 1)
    shutil.rmtree(user)
    assert bundle.is_needed(loaded, 1)
    with pytest.raises(InputError, match="matches no file"):
        Bundle().is_needed(loaded, 1)


def test_a_damaged_or_changing_file_is_never_used(tmp_path, user, monkeypatch):
    write(user, {"a.txt": "one"})
    files, cache = {"a": [user / "a.txt"]}, Store(tmp_path / "cache")
    staged = Staged(staging.stage(files, cache, print), tmp_path / "node")
    [blob] = (cache.root / "files").iterdir()
    blob.write_text("two")
    with pytest.raises(StorageError, match="was damaged"):
        staged.require()
    with pytest.raises(InputError, match="is gone"):
        staged.require()
    with pytest.raises(InputError, match="changed while"):
        staging.stage(files, cache, lambda notice: (user / "a.txt").write_text("three"))
    assert (cache / "files").names() == []


def test_a_damaged_download_is_fetched_anew(tmp_path, user, bucket, monkeypatch):
    monkeypatch.setenv("RAYKILN_HOME", str(tmp_path / "home"))
    write(user, {"a.txt": "one"})
    manifest = staging.stage({"a": [user / "a.txt"]}, cache := open_store(bucket), print)
    (cache / "files").path(*manifest.digests.values()).write_text("two")
    Staged(manifest, tmp_path / "node").require()
    assert next((tmp_path / "node").rglob("a.txt")).read_text() == "one"


def test_a_users_package_imports_on_a_node_with_the_modules_beside_it(tmp_path, user):
    modules = {"plant/__init__.py": "", "plant/envs.py": "from . import size\nimport physics, json\nmake = physics.G"}
    write(user, modules | {"plant/size.py": "", "physics.py": "from units import G", "units.py": "G = 9.8"})
    write(user, {"unrelated.py": "", "json.py": "raise SystemExit"})
    path = f"{user}/plant/envs.py:make"
    own = zip_files(find_own_code("raykiln", [path]).files)
    with zipfile.ZipFile(io.BytesIO(pack_code("raykiln", own))) as archive:
        archive.extractall(node := tmp_path / "node")
    shutil.rmtree(user)
    assert sorted(each.name for each in node.iterdir()) == ["physics.py", "plant", "raykiln", "units.py"]
    script = f"from raykiln.spec.imports import *; require_findable({path!r}, ''); print(import_named({path!r}, ''))"
    assert subprocess.check_output([sys.executable, "-c", script], cwd=node) == b"9.8\n"

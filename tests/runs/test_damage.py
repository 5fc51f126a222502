"""A run folder that is damaged, or copied, gives the right answer or names its fault."""

import errno
import os
import re
import shutil

import pytest

import raykiln
from raykiln import InputError
from raykiln.checks.job import load_job
from raykiln.errors import StorageError
from raykiln.runs.folder import MirrorState, StopRequest
from raykiln.runs.journal import Progress
from raykiln.storage.cache import cached
from raykiln.storage.store import Store, open_store
from support.pretraining import tiny_job
from support.runs import make_run

DAMAGES = {"emptied": lambda raw: b"", "cut": lambda raw: raw[: len(raw) // 2], "zeroed": lambda raw: bytes(len(raw))}


def spoil(path, damage="cut"):
    path.write_bytes(DAMAGES[damage](path.read_bytes()))


def full_run(storage, prose, run_id, **changes):
    """A stopped run named tiny, with three segments of ten points, two checkpoints, and each small file."""
    job = load_job(tiny_job(prose), ["name=tiny"]).job
    folder = make_run(storage, job, run_id, **{"status": "stopped"} | changes)
    folder.leases.release(1)
    journal = folder.journal(1)
    journal.set_progress(Progress(0, 30))
    for step in range(1, 31):
        journal.log(step, {"loss": step})
        journal.set_progress(Progress(step, 30))
        if step % 10 == 0:
            journal.flush()
    for step in (10, 20):
        (files := folder.checkpoints.folder(step, 1)).write("weights", b"step %d" % step)
        folder.checkpoints.commit(step, 1, {"weights": files.digest("weights")}, {"loss": 2.5}, keep=2)
    folder.write_mirror_state(MirrorState("f00", "1"))
    folder.request_stop(StopRequest("the user stopped it"))
    folder.settle("train.precision", "fp32")
    return folder


@pytest.fixture
def run(tmp_path, prose):
    return full_run(tmp_path / "runs", prose, "abc")


def everything_in(folder):
    return {path: path.read_bytes() for path in folder.store.root.rglob("*") if path.is_file()}


@pytest.mark.parametrize("damage", [*DAMAGES, "deleted", "newer"])
def test_no_other_run_is_taken_for_one_whose_record_does_not_open(tmp_path, prose, damage):
    full_run(tmp_path, prose, "abc111", created_at=1.0)
    newer = full_run(tmp_path, prose, "abc222", created_at=2.0, format=99 if damage == "newer" else 1)
    newer.append_log(1, b"")
    make_run(tmp_path, run_id="other", status="stopped")
    if damage == "deleted":
        newer.store.remove("run.json")
    elif damage != "newer":
        spoil(newer.store.path("run.json"), damage)
    with pytest.raises(InputError, match=r"may mean run abc222.*give its id, abc111"):
        raykiln.export("tiny", tmp_path / "out", storage=tmp_path)
    with pytest.raises(InputError, match="starts several runs"):
        raykiln.open_run("abc", storage=tmp_path)
    assert [raykiln.open_run(each, storage=tmp_path).id for each in ("abc111", "job")] == ["abc111", "other"]
    listed = {each.id: each.to_json() for each in raykiln.list_runs(storage=tmp_path)}
    if damage != "newer":
        assert [listed["abc222"][key] for key in ("name", "status", "damaged")] == ["tiny", "damaged", ["run.json"]]


@pytest.mark.parametrize("content", [b"", b'{\n  "ste', b"\xff\xfe\x00", b"[]", b'{"stap": 3}'])
def test_a_damaged_small_file_marks_its_run_and_hides_no_other(tmp_path, prose, run, content):
    full_run(tmp_path / "runs", prose, "whole")
    names = ["mlflow.json", "control/leases/000001.json", "control/progress/000001.json", "control/stop.json"]
    if not content.endswith((b"]", b"}")):
        names += [f"control/{name}" for name in run.control.files() if f"control/{name}" not in names]
        assert len(names) > 7
    for name in names:
        before = run.store.read(name)
        run.store.write(name, content)
        listed = {each.id: each.to_json() for each in raykiln.list_runs(storage=tmp_path / "runs")}
        assert {key: (each["status"], each["damaged"]) for key, each in listed.items()} == {
            "abc": ("stopped", [name]),
            "whole": ("stopped", []),
        }
        run.store.write(name, before)


def test_ls_marks_a_damaged_run_and_a_sweep_outlives_a_damaged_trial(tmp_path, prose, run, cli):
    result = {"best": "abc", "ranking": []}
    sweep = make_run(tmp_path / "runs", run_id="sweep", status="succeeded", sweep=True, result=result)
    sweep.store.write_json("trials.json", [{"number": 1, "id": "abc", "point": 0, "settings": {}, "seed": 0}])
    spoil(run.store.path("run.json"))
    spoil(full_run(tmp_path / "runs", prose, "cut").store.path("mlflow.json"))
    lines = cli("ls", "--storage", "runs").stdout.splitlines()
    assert re.fullmatch(r"abc +tiny +llm.pretrain +damaged .* damaged: run.json", lines[1])
    assert any(re.fullmatch(r"cut .* stopped .* damaged: mlflow.json", line) for line in lines) and len(lines) == 4
    trials = raykiln.open_run(sweep.store.root).to_json()["result"]["trials"]
    assert [(each["id"], each["status"]) for each in trials] == [("abc", "damaged")]


@pytest.mark.parametrize(
    "line", [b'{"step": 14, "ti', b"\xff\x00", b"", b"14", b'{"step": 14, "time": 1, "metrics": {"loss": "x"}}']
)
def test_a_spoilt_line_of_the_journal_is_named_and_the_rest_is_read(run, line, caplog):
    lines = run.metrics.read(name := run.metrics.names()[1]).splitlines()
    run.metrics.write(name, b"\n".join([*lines[:3], line, *lines[4:]]))
    assert raykiln.open_run(run.store.root).metrics()["loss"] == [(each, each) for each in range(1, 31) if each != 14]
    assert f"{run.metrics / name}:4 is damaged" in caplog.text


@pytest.mark.parametrize("stray", ["notes.jsonl", "000001.0000000000-0000000010 copy.jsonl", "Thumbs.db"])
def test_a_stray_file_beside_the_journal_is_named_and_not_read(run, stray, caplog):
    for store in (run.metrics, run.leases.store, run.control / "progress"):
        store.write(stray, b'{"step": 99, "time": 1, "metrics": {"loss": 0}}\n')
    opened = raykiln.open_run(run.store.root)
    assert (opened.step, len(opened.metrics()["loss"])) == (30, 30)
    assert f"{run.metrics / stray} is no part of the journal" in caplog.text
    run.journal(2)


@pytest.mark.parametrize("lost", [0, 1, 2])
def test_a_missing_segment_is_reported(run, lost, caplog):
    run.metrics.remove(name := run.metrics.names()[lost])
    opened = raykiln.open_run(run.store.root)
    assert [step for step, _ in opened.metrics()["loss"]] == [each for each in range(1, 31) if (each - 1) // 10 != lost]
    [warning] = opened.to_json()["warnings"]
    assert "10 entries of attempt 1 are missing" in warning and name in warning and warning in caplog.text


def test_a_segment_that_was_cut_at_a_lines_end_is_reported(run, cli):
    name = run.metrics.names()[0]
    run.metrics.write(name, b"".join(run.metrics.read(name).splitlines(keepends=True)[:7]))
    assert re.search(rf"warning: The journal has a gap: \S+{name} has 7 of its 10", cli("metrics", run.store).stderr)


@pytest.mark.parametrize("damage", ["weights", "manifest.json", "a digit", "no manifest", "no folder"])
def test_a_resume_with_no_whole_checkpoint_is_refused_and_removes_nothing(run, damage):
    for folder in list((run.store.root / "checkpoints").iterdir()):
        manifest = folder / "manifest.json"
        if damage == "a digit":
            manifest.write_text(manifest.read_text().replace("2.5", "2.4"))
        elif damage == "no manifest":
            manifest.unlink()
        elif damage == "no folder":
            shutil.rmtree(folder)
        else:
            spoil(folder / damage)
    before = everything_in(run)
    with pytest.raises(InputError, match=r"Every checkpoint in \S+ is damaged or gone"):
        raykiln.resume(run.store.root)
    assert everything_in(run) == before
    with pytest.raises(InputError, match="Every checkpoint"):
        run.checkpoints.choose()
    run.checkpoints.remove_unfinished()
    assert everything_in(run).items() >= before.items()


@pytest.mark.parametrize("code", [errno.EACCES, errno.ENOTCONN, errno.EMFILE, errno.ELOOP, errno.EIO])
def test_a_failed_read_is_not_taken_for_a_missing_file(run, code, monkeypatch):
    def failing(real):
        def call(path, **options):
            if "step-" in os.fspath(path):
                raise OSError(code, os.strerror(code), os.fspath(path))
            return real(path, **options)

        return call

    before = everything_in(run)
    with monkeypatch.context() as outage:
        outage.setattr(os, "stat", failing(os.stat))
        outage.setattr(os, "scandir", failing(os.scandir))
        for read in (run.checkpoints.choose, run.checkpoints.remove_unfinished, run.store.files):
            with pytest.raises(StorageError, match="cannot be read"):
                read()
    assert everything_in(run) == before


@pytest.mark.parametrize("where", ["disk", "bucket"])
@pytest.mark.parametrize("damage", ["zeroed", "deleted", "unchecked"])
def test_a_damaged_cache_is_built_again(tmp_path, where, damage, request):
    cache, builds = open_store(request.getfixturevalue("bucket") if where == "bucket" else tmp_path / "cache"), []

    def build(store):
        builds.append(store.write("train.bin", b"ids!"))

    entry = cached(cache, "key", build)
    assert cached(cache, "key", build) == entry and len(builds) == 1
    entry.remove("train.bin") if damage == "deleted" else entry.write("train.bin", b"id\0\0")
    if damage == "unchecked":
        entry.remove(".versions.json")
    assert cached(cache, "key", build).read("train.bin") == cached(cache, "key", build).read("train.bin") == b"ids!"
    assert len(builds) == 2


def test_zeroed_tokens_are_tokenised_again(tmp_path, prose):
    from raykiln.kinds.llm.pretrain.driver import preflight

    job, cache = load_job(tiny_job(prose)).job, Store(tmp_path / "cache")
    preflight(job, 1, cache)
    [path] = cache.root.rglob("train.bin")
    whole = path.read_bytes()
    path.write_bytes(whole[: len(whole) // 2].ljust(len(whole), b"\0"))
    preflight(job, 1, cache)
    assert path.read_bytes() == whole


def test_a_nodes_damaged_copy_of_a_buckets_file_is_fetched_again(bucket):
    (store := open_store(bucket)).write("train.bin", b"ids!")
    store.path("train.bin").write_bytes(b"id")
    assert store.path("train.bin").read_bytes() == b"ids!"


@pytest.mark.parametrize(("place", "own_id"), [("runs/abc-copy", "abc-copy"), ("backup/abc", "abc")])
def test_a_copys_links_and_advice_name_the_copy(tmp_path, run, cli, place, own_id):
    copy, env = shutil.copytree(run.store.root, tmp_path / place), {"RAYKILN_STORAGE": str(tmp_path / "runs")}
    opened = raykiln.open_run(copy)
    assert (opened.id, opened.mlflow_url) == (own_id, None) and "f00" in raykiln.open_run(run.store.root).mlflow_url
    [named] = re.findall(r"resume (\S+)", cli("status", copy, env=env).stderr)
    assert raykiln.open_run(named, storage=tmp_path / "runs").dir == copy


def test_a_copy_of_a_run_that_is_going_has_no_driver(tmp_path):
    folder = make_run(tmp_path / "runs", status="running")
    assert folder.leases.claim(1) and folder.leases.renew(1)
    copy = shutil.copytree(folder.store.root, tmp_path / "copy")
    (tmp_path / "link").symlink_to(folder.store.root)
    statuses = [raykiln.open_run(each).status for each in (folder.store.root, tmp_path / "link", copy)]
    assert statuses == ["running", "running", "failed"]


def test_a_driver_outlives_damage_to_its_lease(tmp_path):
    leases = make_run(tmp_path).leases
    leases.claim(1)
    leases.store.write("000001.json", b"")
    assert leases.renew(1) and leases.newest().alive()

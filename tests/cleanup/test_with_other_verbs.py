"""`rm` and `gc` beside `ls`, `unpack`, pipelines and the queue."""

import threading
import time
from dataclasses import asdict
from unittest import mock

import pytest

import raykiln
from raykiln import InputError
from raykiln.api import space_survey
from raykiln.client import unpacking
from raykiln.client.data import stage
from raykiln.queue.board import BOARD_FILE
from raykiln.runs import index
from raykiln.runs.folder import NEW_RUNS, UNPACKING_FILE
from raykiln.runs.lease import Lease
from raykiln.runs.lookup import cache_for
from raykiln.runs.record import NOWHERE
from raykiln.runs.removal import Removing
from raykiln.runs.staged import MANIFEST_FILE
from raykiln.services.ray_logs import note_rays_folder
from raykiln.storage.cache import cached
from raykiln.storage.store import Store
from support.cleanup import DAY, age, contents, ended_run, listed, sweep
from support.cli import PLUGIN

in_a_bucket = pytest.mark.parametrize("anywhere", [pytest.param("bucket", marks=pytest.mark.faults)], indirect=True)


def free_all(storage):
    return raykiln.gc(storage=str(storage), older_than="0", delete=True)


def archive_of(tmp_path, **changes):
    run = ended_run(Store(tmp_path / "sender"), "run", steps=[1], **changes)
    return raykiln.pack(run.store.root, tmp_path / "run.zip")["file"]


def unpack(file, storage, meanwhile=lambda: None):
    """`meanwhile` happens when the run has all but its record."""
    write = unpacking._write_files
    with mock.patch.object(unpacking, "_write_files", lambda *arguments: (write(*arguments), meanwhile())):
        return raykiln.unpack(file, sync=False, storage=str(storage))


def half_unpacked(storage):
    folder = storage / ("run" if storage.remote else f"{UNPACKING_FILE}-run/run")
    for name in ("logs/attempt-001.log", "control/resolved.json", *[UNPACKING_FILE] * storage.remote):
        folder.write(name, b"{}")


def test_gc_clears_what_a_killed_unpack_left(anywhere, monkeypatch):
    half_unpacked(anywhere)
    if anywhere.remote:
        assert free_all(anywhere).free_bytes == 0
        monkeypatch.setattr(space_survey, "_UNPACK_SECONDS", -60)
    assert free_all(anywhere).categories()["remains"]["free_bytes"] and not anywhere.names_from("")


def test_gc_leaves_an_unpack_that_is_under_way(anywhere, tmp_path):
    run = unpack(archive_of(tmp_path), anywhere, lambda: free_all(anywhere))
    assert run.logs() == "a line\n" and run.folder.checkpoints.newest_whole().step == 1


@in_a_bucket
def test_an_unpack_that_gc_took_for_a_killed_one_fails_and_leaves_no_run(anywhere, tmp_path, monkeypatch):
    monkeypatch.setattr(space_survey, "_UNPACK_SECONDS", -60)
    with pytest.raises(InputError, match="Unpack again"):
        unpack(archive_of(tmp_path), anywhere, lambda: free_all(anywhere))
    assert not listed(anywhere)


@in_a_bucket
def test_finishing_an_earlier_rm_takes_nothing_from_a_run_that_is_being_unpacked(anywhere):
    ended_run(anywhere, "run")
    with mock.patch.object(Removing, "end"):
        raykiln.remove_runs("run", storage=str(anywhere))
    (anywhere / "run").write(UNPACKING_FILE, b""), (anywhere / "run").write("job.yaml", b"kind: torch")
    before = contents(anywhere / "run")
    free_all(anywhere)
    assert contents(anywhere / "run") == before


@in_a_bucket
def test_ls_sees_an_unpacked_run_in_the_place_of_a_removed_one(anywhere, tmp_path, monkeypatch):
    monkeypatch.setattr(index, "FEW_RUNS", 0)
    ended_run(anywhere, "run", name="mine")
    assert listed(anywhere)
    raykiln.remove_runs("run", storage=str(anywhere))
    unpack(archive_of(tmp_path, name="theirs", created_at=5.0), anywhere)
    assert [run.id for run in raykiln.list_runs(name="theirs", storage=str(anywhere))] == ["run"]


@in_a_bucket
def test_gc_clears_the_indexs_notes_of_removed_runs_only(anywhere):
    for name in ("gone-1", "stays-1"):
        run = ended_run(anywhere, name, "queued")
        run.write_record(run.record().but(status="succeeded"))
    raykiln.remove_runs("gone-1", storage=str(anywhere))
    free_all(anywhere)
    assert [note.partition("-")[2] for note in (anywhere / NEW_RUNS).names()] == ["stays-1"]


def test_the_trials_that_a_killed_rm_left_go_also_if_a_new_sweep_has_the_id(storage):
    sweep(storage)
    take_away, calls = Removing.take_away, iter([True])

    def killed_after_the_first(removing, hold):
        if not next(calls, False):
            raise KeyboardInterrupt
        take_away(removing, hold)

    with mock.patch.object(Removing, "take_away", killed_after_the_first), pytest.raises(KeyboardInterrupt):
        raykiln.remove_runs("sweep")
    ended_run(storage, "sweep", created_at=2000.0)
    free_all(storage)
    assert storage.names_from("") == ["sweep"]


def test_gc_leaves_the_file_in_which_an_idle_queue_answers(storage, tmp_path):
    logs = Store(tmp_path / "node/ray/session_1/logs")
    logs.write(BOARD_FILE, b"{}"), logs.write("raylet.out", b"old")
    note_rays_folder(tmp_path / "node"), age(logs.root, 9)
    free_all(storage)
    assert logs.names() == [BOARD_FILE]


@pytest.mark.parametrize("what", ["checkpoint", "remains"])
def test_gc_fails_if_the_storage_does_not_delete(cli, storage, what):
    ended_run(storage, "run", steps=[1, 2])
    with mock.patch("shutil.rmtree"):
        if what == "remains":
            with pytest.raises(OSError, match="cannot be deleted"):
                raykiln.remove_runs("run")
        result = cli.in_process()("gc", "--older-than", "0", "--delete", code=1)
    assert "1 could not be deleted" in result.stderr


@pytest.mark.parametrize("status", ["queued", "running"], ids=["waiting", "driver died"])
def test_a_run_that_only_the_queue_holds_stays_with_its_files(storage, tmp_path, status):
    began, cache = time.time() - 9 * DAY, cache_for(storage)
    submission = NOWHERE.model_copy(update={"address": "http://127.0.0.1:1", "retries": 3})
    run = ended_run(storage, "run", status, steps=[1, 2], created_at=began, submission=submission)
    lease = Lease(1, began, pid=None if status == "queued" else 1, place=str(run.leases.store))
    run.leases.store.write_json("000001.json", asdict(lease))
    (path := tmp_path / "rows.csv").write_text("x")
    run.control.write_json(MANIFEST_FILE, asdict(stage({str(path): [path]}, cache, lambda message: None)))
    age(cache.root, 20)
    age(cached(cache / "tokens", "key", lambda store: store.write("data", b"x")).parent.root, 8)
    assert free_all(storage).free_bytes == 0
    with pytest.raises(InputError, match=r"is queued\. Stop it first"):
        raykiln.remove_runs("run")
    raykiln.open_run("run").stop()
    assert raykiln.remove_runs("run").removed


def test_a_real_after_holds_its_run_and_a_pipeline_makes_a_removed_one_again(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(PLUGIN)
    (gate := tmp_path / "gate").write_text("fail")
    (file := tmp_path / "two.yaml").write_text(f"kind: sum\njobs: {{a: {{}}, b: {{after: a, gate: {gate}}}}}")
    with pytest.raises(raykiln.PipelineFailed) as failure:
        raykiln.run(file, local=True)
    with pytest.raises(InputError, match="is named in after by run b-"):
        raykiln.remove_runs("a")
    gate.write_text("")
    raykiln.run(file, local=True), raykiln.remove_runs("a")
    again = raykiln.run(file, local=True)
    assert [job.action for job in again.jobs.values()] == ["start"] * 2
    assert again["a"].id == failure.value.pipeline["a"].id


@in_a_bucket
def test_ls_reads_a_sweeps_trials_side_by_side_in_a_bucket(anywhere, monkeypatch):
    monkeypatch.syspath_prepend(PLUGIN)
    run = raykiln.tune({"kind": "counter"}, ["stride=grid(1, 2)"], local=True, storage=str(anywhere))
    both, history = threading.Barrier(2, timeout=20), raykiln.Run.history
    with mock.patch.object(raykiln.Run, "history", lambda trial: (both.wait(), history(trial))[1]):
        assert len(run.result["trials"]) == 2

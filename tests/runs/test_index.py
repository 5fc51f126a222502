"""Whatever happens to the run folders after an index was made, a list and a search give what the folders say."""

import functools
import json
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

import raykiln
from raykiln import InputError
from raykiln.checks.job import load_job
from raykiln.errors import StorageError, StorageUnavailable
from raykiln.runs import index
from raykiln.runs.folder import MirrorState, RunFolder
from raykiln.storage.store import Store, open_store
from support.runs import make_run

RUNS = 6


@functools.cache
def job(team, name="job"):
    values = {"kind": "llm.pretrain", "name": name, "data": {"files": "stdlib:os.py"}, "tags": {"team": team}}
    return load_job(values).job


@pytest.fixture(params=["disk", "bucket"])
def storage(request, tmp_path, monkeypatch):
    """r0 to r5, oldest first, all indexed. r4 has stopped, and the others have succeeded."""
    monkeypatch.setattr(index, "FEW_RUNS", 1)
    monkeypatch.setattr(index, "_TICK_SECONDS", -1)
    store = open_store(request.getfixturevalue("bucket") if request.param == "bucket" else tmp_path / "runs")
    monkeypatch.setenv("RAYKILN_STORAGE", str(store))
    for number in range(RUNS):
        status = "stopped" if number == 4 else "succeeded"
        make_run(store, job("red", f"n{number % 2}"), f"r{number}", created_at=1.0 + number, status=status)
    assert ids(tag="team", limit=1) == ["r5"]
    return store


@pytest.fixture
def reads(monkeypatch):
    """The runs whose record has been read."""
    read, record = set(), RunFolder.record
    monkeypatch.setattr(RunFolder, "record", lambda folder: read.add(folder.store.name) or record(folder))
    return read


only_in_a_bucket = pytest.mark.parametrize("storage", ["bucket"], indirect=True)
only_on_a_disk = pytest.mark.parametrize("storage", ["disk"], indirect=True)


def ids(**options):
    return [run.id for run in raykiln.list_runs(**options)]


def rewrite(store, run_id, **changes):
    """As a person or an earlier release does, who know of no index."""
    store.write_json(f"{run_id}/run.json", store.read_json(f"{run_id}/run.json") | changes)


def own_index(tmp_path):
    [path] = (tmp_path / "home/cache/run-index").iterdir()
    return path


def test_a_list_and_a_search_read_only_the_runs_that_they_give(storage, reads):
    assert (ids(limit=1), raykiln.open_run("n0").id) == (["r5"], "r4")
    # In a bucket, each of the two also checks the entry that was read longest ago.
    assert reads == {"r5", "r4", *["r0", "r1"] * storage.remote}


def test_a_resume_by_an_earlier_release_shows_at_once(storage):
    (folder := RunFolder(storage / "r4")).write_job(job("blue"))
    assert folder.leases.claim(2) and folder.leases.renew(2)
    rewrite(storage, "r4", status="running", attempts=[{"number": number, "queued_at": 9} for number in (1, 2)])
    assert (ids(status="running"), ids(status="stopped"), ids(tag="team=blue")) == (["r4"], [], ["r4"])
    folder.leases.release(2)
    assert ids(status="failed") == ["r4"]
    rewrite(storage, "r4", status="succeeded")
    assert ids(status="succeeded", limit=2) == ["r5", "r4"]


def test_runs_that_are_removed_or_copied_in_by_hand_show_at_once(storage, tmp_path):
    storage.remove("r5")
    storage.remove("r3/run.json")
    elsewhere = make_run(tmp_path / "other", job("red"), "gift", name="n0", created_at=5.5, status="failed")
    (storage / "gift").copy_from(elsewhere.store)
    assert ids(limit=3) == ["gift", "r4", "r2"]
    assert [raykiln.open_run(each).id for each in ("n0", "n1", "gi")] == ["gift", "r1", "gift"]


def test_a_new_run_that_takes_a_removed_ones_id_is_not_taken_for_it(storage):
    storage.remove("r3")
    make_run(storage, job("blue"), "r3", name="n0", created_at=time.time())
    rewrite(storage, "r3", status="stopped")
    assert (raykiln.open_run("n0").id, ids(tag="team=blue"), ids(status="stopped")) == ("r3", ["r3"], ["r3", "r4"])


def test_a_record_that_is_damaged_later_is_marked_and_its_name_refused(storage):
    storage.write("r5/run.json", b"{")
    with pytest.raises(InputError, match="may mean run r5"):
        raykiln.open_run("n1")
    assert [(run.id, run.status) for run in raykiln.list_runs(limit=2)] == [("r5", "damaged"), ("r4", "stopped")]


@only_in_a_bucket
def test_an_edit_by_hand_is_never_shown_stale_and_is_found_by_a_rescan_or_in_time(storage):
    rewrite(storage, "r5", status="failed")
    assert (ids(status="succeeded", limit=1), ids(status="failed")) == (["r3"], ["r5"])
    rewrite(storage, "r3", name="late")
    assert ids(name="late", rescan=True) == ["r3"]
    rewrite(storage, "r2", name="later")
    assert ["r2"] in [ids(name="later") for _ in range(RUNS)]


@only_in_a_bucket
def test_another_account_starts_from_the_shared_index(storage, reads, tmp_path, monkeypatch):
    make_run(storage, job("red"), "new", created_at=9.0, status="failed")
    monkeypatch.setenv("RAYKILN_HOME", str(tmp_path / "colleague"))
    assert ids(limit=1) == ["new"] and reads == {"new", "r0"}


@pytest.mark.parametrize("content", [b"\xff", b'[1, [["r5", 3]]]'])
def test_a_damaged_index_that_cannot_be_replaced_costs_only_time(storage, tmp_path, monkeypatch, content):
    def refuse(*_, **__):
        raise StorageError("read-only")

    own_index(tmp_path).write_bytes(content)
    storage.write(index.SHARED_FILE, content)
    monkeypatch.setattr(Store, "write", refuse)
    monkeypatch.setattr(type(storage), "write", refuse)
    assert ids(name="n1", limit=2) == ["r5", "r3"]


@only_on_a_disk
def test_lists_that_race_with_new_runs_each_hold_what_was_there_before(storage, tmp_path):
    def add_and_list(number):
        make_run(storage, job("red"), f"new{number}", status="failed")
        return f"new{number}" in ids(status="failed") and not ids(status="damaged")

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(add_and_list, range(8)))
    assert Counter(run.status for run in raykiln.list_runs()) == {"failed": 8, "succeeded": 5, "stopped": 1}
    assert len(json.loads(own_index(tmp_path).read_bytes())[1]) == RUNS + 8


@only_on_a_disk
def test_a_record_that_was_just_written_is_read_again(storage, reads, monkeypatch):
    monkeypatch.setattr(index, "_TICK_SECONDS", 1e6)
    ids(name="none", rescan=True)
    reads.clear()
    assert ids(name="none") == [] and len(reads) == RUNS


@only_in_a_bucket
def test_an_outage_is_an_error_and_not_a_list_of_damaged_runs(storage, monkeypatch):
    def away(_):
        raise StorageUnavailable("The storage is away.")

    monkeypatch.setattr(RunFolder, "record", away)
    with pytest.raises(StorageUnavailable):
        ids()


def test_an_mlflow_id_that_has_moved_to_another_run_is_followed(storage):
    first, second = RunFolder(storage / "r1"), RunFolder(storage / "r2")
    first.write_mirror_state(MirrorState("a" * 32, "1"))
    assert raykiln.open_run("a" * 32).id == "r1"
    first.write_mirror_state(MirrorState("b" * 32, "1"))
    second.write_mirror_state(MirrorState("a" * 32, "1"))
    assert [raykiln.open_run(each * 32).id for each in "ab"] == ["r2", "r1"]

import threading
import time

import pytest

from raykiln.errors import StorageError
from raykiln.runs.checkpoints import Checkpoints, file_digest
from raykiln.storage.cache import cached
from raykiln.storage.store import Store


def save(checkpoints, step, attempt=1, keep=2):
    folder = checkpoints.folder(step, attempt)
    folder.write("weights", f"step {step}".encode())
    checkpoints.commit(step, attempt, {"weights": file_digest(folder.path("weights"))}, {}, keep)
    return folder


@pytest.fixture
def checkpoints(tmp_path):
    return Checkpoints(Store(tmp_path / "checkpoints"), Store(tmp_path))


def test_a_checkpoint_without_a_manifest_does_not_count_and_is_cleared(checkpoints):
    save(checkpoints, 10)
    checkpoints.folder(20, 1).write("weights", b"half")
    assert checkpoints.newest_whole().step == 10
    checkpoints.remove_unfinished()
    assert [name[:14] for name in checkpoints.store.names()] == ["step-000000010"]
    checkpoints.folder(20, 1).write("weights", b"half")
    save(checkpoints, 30, attempt=2)
    assert [name[:14] for name in checkpoints.store.names()] == ["step-000000010", "step-000000030"]


@pytest.mark.parametrize("keep", [1, 3])
def test_only_the_newest_are_kept(checkpoints, keep):
    for step in (8, 9, 10, 11):
        save(checkpoints, step, keep=keep)
    assert [each.step for each in checkpoints.committed()] == [11, 10, 9][:keep]


@pytest.mark.parametrize("damage", [("weights", b"step 21"), ("manifest.json", b"{"), ("weights", None)])
def test_a_damaged_checkpoint_gives_way_to_the_one_before(checkpoints, damage, caplog):
    save(checkpoints, 10)
    folder = save(checkpoints, 20)
    folder.write(*damage) if damage[1] else folder.remove(damage[0])
    assert checkpoints.newest_whole().step == 10
    assert "damaged" in caplog.text


def test_the_workers_files_are_read_side_by_side_and_each_damaged_one_is_named(checkpoints, monkeypatch):
    folder, names = checkpoints.folder(10, 1), [f"rank-{rank}" for rank in range(40)]
    for name in names:
        folder.write(name, name.encode())
    checkpoints.commit(10, 1, {name: folder.digest(name) for name in names}, {}, 2)
    for name in (names[3], names[-1]):
        folder.write(name, b"other bytes")
    eight_readers, chunks = threading.Barrier(8, timeout=20), Store.chunks

    def chunks_once_eight_read(store, name):
        eight_readers.wait()
        return chunks(store, name)

    monkeypatch.setattr(Store, "chunks", chunks_once_eight_read)
    assert next(checkpoints.committed()).damaged_files() == [names[3], names[-1]]


def test_a_checkpoint_whose_whole_folder_is_gone_is_missed(checkpoints):
    save(checkpoints, 10)
    folder = save(checkpoints, 20)
    assert checkpoints.choose()[1] == []
    checkpoints.store.remove(folder.name)
    assert checkpoints.choose()[1] == ["The checkpoint of step 20 is gone. The run goes on from step 10."]


def test_a_damaged_checkpoint_does_not_push_a_whole_one_out(checkpoints):
    save(checkpoints, 10)
    save(checkpoints, 20).write("weights", b"step 21")
    assert checkpoints.choose()[0].step == 10
    save(checkpoints, 30, attempt=2)
    assert [each.step for each in checkpoints.committed()] == [30, 10]


def test_a_checkpoint_that_lacks_a_file_does_not_replace_the_only_whole_one(checkpoints):
    save(checkpoints, 10, keep=1)
    with pytest.raises(StorageError, match="was written, and is not there"):
        checkpoints.commit(20, 1, {"weights": "0"}, {}, keep=1)
    assert checkpoints.newest_whole().step == 10


def test_a_worker_that_outlived_its_attempt_removes_nothing_of_the_next(checkpoints):
    save(checkpoints, 10, attempt=2)
    save(checkpoints, 20, attempt=1, keep=1)
    assert [each.step for each in checkpoints.committed()] == [20, 10]


def test_a_cache_is_built_once_and_never_seen_half_made(tmp_path):
    builds, seen = [], []

    def build(store):
        builds.append(store)
        store.write("first", b"")
        time.sleep(0.2)
        store.write("second", b"")

    (Store(tmp_path) / ".key.partial").write("left by a kill", b"")
    threads = [
        threading.Thread(target=lambda: seen.append(cached(Store(tmp_path), "key", build).names())) for _ in "abc"
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert (len(builds), seen) == (1, [["first", "second"]] * 3)

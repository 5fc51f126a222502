"""A folder and a bucket on a real S3 server must behave alike."""

import errno
import fcntl
import itertools
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from botocore.client import BaseClient
from botocore.exceptions import ClientError
from safetensors.torch import load, save

import raykiln
from raykiln.engines.gradient.tensor_file import TensorFile, write_tensors
from raykiln.errors import InputError, StorageError
from raykiln.runs.checkpoints import Checkpoints
from raykiln.runs.lease import Leases
from raykiln.runs.logs import LogReader, LogWriter
from raykiln.runs.lookup import require_writable
from raykiln.storage.cache import cached
from raykiln.storage.s3_transfer import _regrouped
from raykiln.storage.shared_check import SharedCheck
from raykiln.storage.store import Store, open_store
from support.runs import make_run


@pytest.fixture(params=["folder", "bucket"])
def store(request, tmp_path):
    return open_store(tmp_path / "store" if request.param == "folder" else request.getfixturevalue("bucket"))


def test_files_are_written_listed_read_in_part_and_removed(store):
    for name in ("a", "a b+c%/x", "ab/y/z", ".hidden"):
        store.write(name, name.encode())
    store.append("a", b"fter")
    assert (store.names(), (store / "none").names()) == (["a", "a b+c%", "ab"], [])
    assert (store / "ab").files() == {"y/z": 6}
    assert [store.exists(name) for name in ("a", "ab", "ab/y", "abc", "ab/z")] == [True, True, True, False, False]
    assert [store.read("a", *span) for span in ((), (1,), (1, 2), (5,), (0, 0))] == [b"after", b"fter", b"ft", b"", b""]
    assert store.read_json("none") is None
    assert store.path("a").read_bytes() == b"after"
    store.write("a", b"new")
    assert store.path("a").read_bytes() == b"new"
    store.remove("a")
    store.remove("ab")
    assert store.names() == ["a b+c%"]
    assert open_store(str(store)) == store == (store / "x").parent


def test_a_write_that_fails_midway_leaves_the_old_file(store):
    def chunks():
        yield from [bytes(8 << 20)] * 5
        raise KeyError

    store.write("a", b"old")
    with pytest.raises(KeyError):
        store.write_chunks("a", chunks())
    assert store.files() == {"a": 3}


def test_of_many_claims_at_once_one_wins(store):
    start = threading.Barrier(8)

    def claim(attempt):
        start.wait()
        return Leases(store).claim(attempt)

    with ThreadPoolExecutor(8) as pool:
        assert [sum(pool.map(claim, [attempt] * 8)) for attempt in range(1, 6)] == [1] * 5


def test_tensor_files_agree_with_the_safetensors_library_both_ways(store):
    tensors = {"large": torch.randn(3_000_001), "empty": torch.zeros(0), "grid": torch.randn(3, 5)}
    assert write_tensors(store, "ours", tensors) == store.digest("ours")
    torch.testing.assert_close(load(store.read("ours")), tensors, atol=0, rtol=0)
    store.write("theirs", save(tensors))
    TensorFile(store, "theirs").read_into(part := torch.empty(2_500_000), "large", 77)
    assert torch.equal(part, tensors["large"][77:2_500_077])


def test_a_log_reads_back_in_order_while_it_grows(store):
    lines = [(1 + number // 300, f"{number} {'é' * 900}\n") for number in range(500)]
    reader, text = LogReader(store), ""
    writer = LogWriter(store)
    for number, (attempt, line) in enumerate(lines):
        writer.write(attempt, line.encode())
        if number % 90 == 0:
            writer.close()
            text += "".join(reader.new_text())
    writer.close()
    assert text + "".join(reader.new_text()) == "".join(line for _, line in lines)


BUILDER = """
import os, sys, time
from raykiln.storage.cache import cached
from raykiln.storage.store import open_store

def build(store):
    store.write("first", sys.argv[2].encode())
    print(flush=True)
    input()
    store.write("second", sys.argv[2].encode())

def sleep(seconds, sleep=time.sleep):
    print(flush=True)  # It has found the lock taken.
    sleep(seconds)

time.sleep = sleep
found = cached(open_store(sys.argv[1]), "key", build)
print(found.read("first").decode(), found.read("second").decode())
"""


def test_a_killed_builder_and_two_at_once_leave_one_whole_cache(store):
    def start(name):
        return subprocess.Popen([sys.executable, "-c", BUILDER, str(store), name], stdin=-1, stdout=-1, text=True)

    with start("killed") as killed:
        killed.stdout.readline()
        killed.kill()
    with start("one") as one:
        one.stdout.readline()
        with start("two") as two:
            two.stdout.readline()  # In a bucket it builds too. In a folder it waits for the first.
            assert [each.communicate("\n")[0].split() for each in (one, two)] == [["one", "one"]] * 2
    assert cached(store, "key", None).read("second") == b"one"


def test_a_caches_lock_is_as_shareable_as_its_files_and_needs_the_kernel(tmp_path, monkeypatch):
    def build(entry):
        entry.write("file", b"")

    def no_locks(*_):
        raise OSError(errno.ENOSYS, "No locks here")

    umask = os.umask(0o002)
    try:
        cached(Store(tmp_path / "team"), "key", build)
    finally:
        os.umask(umask)
    assert [(tmp_path / name).stat().st_mode & 0o777 for name in ("team", "team/.key.lock")] == [0o775, 0o664]
    monkeypatch.setattr(fcntl, "flock", no_locks)
    with pytest.raises(OSError, match="No locks here"):
        cached(Store(tmp_path), "key", build)


def test_a_worker_tells_another_folder_of_the_same_path(tmp_path):
    shared_check = SharedCheck.of(Store(tmp_path), "--storage")
    shared_check.require()
    (tmp_path / ".origin").unlink()
    SharedCheck.of(Store(tmp_path), "--storage")
    with pytest.raises(InputError, match=r"does not share.*Set --storage"):
        shared_check.require()


def test_runs_in_a_bucket_are_found_by_name_and_address(bucket):
    folder = make_run(open_store(bucket), run_id="abc111", name="books", status="stopped")
    assert [run.id for run in raykiln.list_runs(storage=bucket)] == ["abc111"]
    assert (
        raykiln.open_run("books", storage=bucket).dir == raykiln.open_run(f"{bucket}/abc111/").dir == str(folder.store)
    )
    assert raykiln.check(f"{bucket}/abc111/job.yaml").job.kind == "llm.pretrain"
    with pytest.raises(InputError, match="is no run"):
        raykiln.open_run(f"{bucket}/other")


@pytest.mark.parametrize(
    ("address", "variables", "words"),
    [
        ("s3://nowhere/x", {}, "Create the bucket"),
        ("s3://runs/x", {"AWS_SECRET_ACCESS_KEY": "hunter2"}, "Check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"),
        ("s3://runs/x", {"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": ""}, "no credentials"),
        ("s3://runs/x", {"AWS_ENDPOINT_URL": "http://127.0.0.1:1"}, "Check AWS_ENDPOINT_URL"),
        ("s3://runs/x", {"AWS_ENDPOINT_URL": "no address"}, "AWS_ENDPOINT_URL is not an address"),
        ("s3://me:hunter2@runs/x", {}, "Keys go in AWS_ACCESS_KEY_ID"),
        ("s3://runs/x?secret_key=hunter2", {}, "Keys go in AWS_ACCESS_KEY_ID"),
        ("ftp://me:hunter2@runs/x", {}, "Give s3://BUCKET/PREFIX"),
    ],
)
@pytest.mark.usefixtures("clock")
def test_a_wrong_bucket_is_refused_with_the_fix_and_without_the_key(bucket, monkeypatch, address, variables, words):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(InputError, match=words) as caught:
        require_writable(open_store(address))
    assert "hunter2" not in str(caught.value)


def test_a_full_disk_is_named_and_a_missing_input_is_not_blamed_on_it(tmp_path):
    with pytest.raises(StorageError, match=r"No space left on device\. Make room"), Store(tmp_path).writing("a"):
        os.write(os.open("/dev/full", os.O_WRONLY), b"x")
    with pytest.raises(FileNotFoundError), Store(tmp_path / "out").writing("a"):
        (tmp_path / "input").read_bytes()


def test_a_refused_look_up_is_not_taken_for_a_missing_manifest(bucket, monkeypatch):
    checkpoints = Checkpoints(open_store(bucket), open_store(bucket) / "notes")
    checkpoints.commit(10, 1, {}, {}, keep=1)
    call = BaseClient._make_api_call

    def slow_down(client, operation, options):
        if operation == "HeadObject":
            raise ClientError({"Error": {"Code": "503", "Message": "Slow Down"}}, operation)
        return call(client, operation, options)

    with monkeypatch.context() as patch, pytest.raises(StorageError, match="Slow Down"):
        patch.setattr(BaseClient, "_make_api_call", slow_down)
        checkpoints.remove_unfinished()
    assert checkpoints.newest_whole().step == 10


def test_an_array_is_cut_into_parts_by_its_bytes():
    rows = np.arange(40, dtype=np.uint8).reshape(10, 4)
    assert list(_regrouped([rows.data], itertools.repeat(15))) == [rows.tobytes()[at : at + 15] for at in (0, 15, 30)]

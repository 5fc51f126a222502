"""A run that is packed, and unpacked where nothing of its sender's is left."""

import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import zipfile
from pathlib import Path

import pandas
import pytest

import raykiln
from raykiln.checks.job import load_job
from raykiln.errors import InputError
from raykiln.kinds.llm.kv_compress.conformance import examples
from raykiln.runs.archive import ArchiveWriter
from raykiln.runs.checkpoints import BEST
from raykiln.runs.folder import MirrorState
from raykiln.runs.record import InputModel
from raykiln.storage.store import Store, open_store
from support.released import FIXTURES, copy_released
from support.runs import make_run
from support.tuning import pairs, tiny_base, tuning_job

COUNTER = {"kind": "counter", "name": "count", "checkpoint": {"every": 1, "keep": 5}}


def packed(run, **options):
    return raykiln.pack(run, **options)["file"]


def text_in(file):
    with zipfile.ZipFile(file) as archive:
        return b"".join(map(archive.read, archive.namelist())).decode(errors="replace")


def steps(run):
    return [each.step for each in run.folder.checkpoints.committed()]


def test_a_sweep_opens_and_compares_with_its_trials(become_colleague, cli):
    sweep = raykiln.tune(COUNTER, ["stride=grid(1, 2)"], local=True)
    table, metrics = raykiln.compare(sweep).table(), [run.metrics() for _, run in sweep.trials()]
    said = cli.in_process()("pack", "count")
    assert said.stderr.endswith(f"raykiln unpack {sweep.id}.raykiln.zip\n")
    storage = become_colleague()
    cli.home = storage.parent
    said = cli.in_process()("unpack", f"{sweep.id}.raykiln.zip", "--no-sync")
    assert "can hold code" in said.stderr and f"raykiln sync {sweep.id}" in said.stderr
    theirs = raykiln.open_run("count")
    assert raykiln.compare(theirs).table() == table and [run.metrics() for _, run in theirs.trials()] == metrics
    assert theirs.with_model().result == {"count": 6} and Path(theirs.result["best_job"]).is_file()
    assert [run.warnings() for run in raykiln.list_runs()] == [[], [], []]


@pytest.mark.parametrize("run_id", sorted(os.listdir(FIXTURES / "finished")))
def test_a_released_run_exports_the_same_files(become_colleague, tmp_path, run_id):
    theirs = copy_released(tmp_path / "home/old") / "finished" / run_id
    before, file = Store(raykiln.export(theirs, "before")), packed(theirs)
    become_colleague()
    after = Store(raykiln.export(raykiln.unpack(file, sync=False), "after"))
    assert {name: before.digest(name) for name in before.files()} == {
        name: after.digest(name) for name in after.files()
    }


def test_a_sweep_of_adapters_brings_its_base_once(become_colleague, tmp_path):
    (own := tmp_path / "home/own").mkdir(parents=True)
    job, rows = tuning_job(own, tiny_base(own, "llama")), pandas.DataFrame(pairs(2))
    sweep = raykiln.tune(job, ["train.steps=2", "optimizer.lr=grid(0.1, 0.2)"], local=True)
    loss, file = raykiln.evaluate(sweep, rows), packed(sweep)
    with zipfile.ZipFile(file) as archive:
        assert sum(name.endswith("/base/model.safetensors") for name in archive.namelist()) == 1
    become_colleague()
    theirs = raykiln.unpack(file, sync=False)
    for model in (theirs, raykiln.export(theirs, "merged"), raykiln.export(theirs, "adapter", adapter=True)):
        assert raykiln.evaluate(model, rows) == pytest.approx(loss)
    assert [len(raykiln.predict(trial, rows, max_tokens=2)) for _, trial in theirs.trials()] == [2, 2]


@pytest.mark.faults
def test_a_model_on_another_run_needs_neither_that_run_nor_the_cache(become_colleague, tmp_path):
    (own := tmp_path / "home/own").mkdir(parents=True)
    job = examples(own)["llama"]
    tuned, text = raykiln.run(tuning_job(own, job["base"]), local=True), shutil.copy(job["data.files"][0], "text.txt")
    run = raykiln.run({"kind": "llm.kv-compress"}, job | {"base": tuned.id}, local=True)
    scores = raykiln.evaluate(run, text)
    shutil.rmtree(tmp_path / "home/cache")
    file = packed(run)
    become_colleague()
    again = packed(raykiln.unpack(file, sync=False), output="again.zip")
    assert raykiln.evaluate(raykiln.unpack(again, sync=False, storage="third"), text)["kl"] == pytest.approx(
        scores["kl"]
    )


def test_a_base_on_the_hub_is_named_without_the_senders_cache(become_colleague, tmp_path):
    folder = make_run(tmp_path / "home/runs", status="succeeded", entry="raykiln.kinds.llm.finetune.kind:FINETUNE")
    note = {"location": f"team/model@{'a' * 40}", "digest": "abc", "carried": False, "code": False, "pickle": False}
    folder.artifacts.write_json("model/base.json", note | {"cache": "s3://senders/cache"})
    file = packed(folder.store.root)
    become_colleague()
    assert raykiln.unpack(file, sync=False).folder.artifacts.read_json("model/base.json") == note


def test_nothing_leads_back_to_the_senders_cluster_mlflow_or_bucket(become_colleague, tmp_path, monkeypatch):
    model, job = "s3://senders/runs/b1", {"kind": "llm.pretrain", "data": {"files": "stdlib:os.py"}}
    job |= {"model": {"init_from": model}}
    inputs = [InputModel(key="model.init_from", model=model, location=model)]
    folder = make_run(tmp_path / "home/runs", load_job(job).job, status="running", inputs=inputs)
    folder.write_mirror_state(MirrorState("abc", "1"))
    folder.settle("model.init_from", model)
    folder.control.write_json("files.json", {"cache": "s3://senders/cache", "settings": [], "digests": {}})
    file = packed(folder.store.root)
    assert not any(each in text_in(file) for each in ("s3://", "127.0.0.1", 'abc"'))
    storage = become_colleague()
    monkeypatch.setattr(socket.socket, "connect", pytest.fail)
    run = raykiln.unpack(file, sync=False).ask_why().stop()
    assert (run.status, run.mlflow_url, run.record.submission.cache) == ("failed", None, str(storage.parent / "cache"))


def test_secrets_and_the_values_of_variables_stay_behind(become_colleague, monkeypatch):
    monkeypatch.setenv("NAMED", "value-of-a-secret")
    env = {"vars": {"PLAIN": "value-of-a-variable"}, "secrets": ["NAMED"]}
    sweep = raykiln.tune(COUNTER | {"env": env}, ["stride=grid(1, 2)"], local=True)
    sweep.folder.append_log(1, b"value-of-a-variable, value-of-a-secret, password=value-of-a-login\n")
    with sweep.folder.journal(1) as journal:
        journal.log_text(2, "sample", "it read value-of-a-variable")
    assert "value-of-a" not in text_in(file := packed(sweep))
    become_colleague()
    assert raykiln.unpack(file, sync=False).texts() == {"sample": "it read (withheld)"}


def test_a_resume_asks_for_the_variables_and_goes_on_from_the_checkpoint(become_colleague):
    with pytest.raises(raykiln.RunFailed) as failure:
        raykiln.run(COUNTER | {"fault": "bug", "env": {"vars": {"PLAIN": "1"}}}, local=True)
    file = packed(failure.value.run)
    become_colleague()
    run = raykiln.unpack(file, sync=False)
    with pytest.raises(InputError, match=r"env\.vars\.PLAIN: did not come with the run"):
        raykiln.resume(run, local=True)
    with pytest.raises(raykiln.RunFailed, match="a bug in the kind"):
        raykiln.resume(run, ["env.vars.PLAIN=2"], local=True)
    assert run.refresh().record.attempts[-1].from_step == 3


def test_the_newest_whole_checkpoint_and_the_best_go_unless_all_are_asked_for():
    run = raykiln.run(COUNTER, local=True)
    checkpoints = run.folder.checkpoints
    for step in (4, 5):
        (store := checkpoints.folder(step, 1)).write("weights", b"whole")
        checkpoints.commit(step, 1, {"weights": store.digest("weights")}, {BEST: {"step": 2, "attempt": 1}}, keep=9)
    store.write("weights", b"spoilt")
    assert steps(raykiln.unpack(packed(run), sync=False, storage="some")) == [4, 2]
    with pytest.raises(InputError, match="--overwrite"):
        packed(run)
    file = packed(run, all_checkpoints=True, overwrite=True)
    assert steps(raykiln.unpack(file, sync=False, storage="all")) == [5, 4, 3, 2, 1]


def test_a_live_run_that_drops_its_checkpoint_and_merges_its_journal_is_packed_as_stopped(tmp_path, monkeypatch):
    folder = make_run(tmp_path / "runs", load_job(COUNTER).job, status="running", entry="counter_kind:COUNTER")
    folder.leases.claim(1), folder.leases.renew(1)
    journal, add, done = folder.journal(1), ArchiveWriter.add, []

    def advance(count):
        for _ in range(count):
            done.append(step := len(done) + 1)
            journal.log(step, {"count": step}), journal.flush()
        (store := folder.checkpoints.folder(step, 1)).write("weights", b"")
        folder.checkpoints.commit(step, 1, {"weights": store.digest("weights")}, {}, keep=1)

    def add_while_it_runs(self, entry, chunks):
        file = add(self, entry, chunks)
        if (entry.endswith("weights") and len(done) == 2) or ("/metrics/" in entry and len(done) == 4):
            advance(len(done) ** 2 - len(done))
        return file

    advance(2)
    monkeypatch.setattr(ArchiveWriter, "add", add_while_it_runs)
    answer = raykiln.pack(folder.store.root)
    run = raykiln.unpack(answer["file"], sync=False)
    assert (run.status, steps(run), run.warnings(), folder.state().status) == ("stopped", [4], [], "running")
    assert [step for step, _ in run.metrics()["count"]] == list(range(1, 17))
    assert "is still running" in answer["warnings"][0]


def test_a_link_out_of_the_run_and_a_lost_trial_are_left_out_with_a_warning(tmp_path):
    sweep = raykiln.tune(COUNTER, ["stride=grid(1, 2)"], local=True)
    (private := tmp_path / "private").write_text("not for the colleague")
    sweep.folder.artifacts.path("link.txt").symlink_to(private)
    shutil.rmtree(sweep.trials()[0][1].dir)
    answer = raykiln.pack(sweep, sweep.dir / "inside.zip")
    assert ["gone or damaged" in answer["warnings"][0], "is a link" in answer["warnings"][1]] == [True, True]
    assert "not for the colleague" not in text_in(answer["file"])
    assert len(raykiln.unpack(answer["file"], sync=False, storage="theirs").trials()) == 1


def test_an_id_that_is_there_is_never_written_over(tmp_path):
    run, said = raykiln.run(COUNTER, local=True, run_id="mine"), []
    file, before = packed(run), run.folder.store.files()
    raykiln.unpack(file, sync=False, notify=said.append)
    assert "is there already" in said[0] and run.folder.store.files() == before
    run.folder.write_record(run.record.but(ended_at=1.0))
    raykiln.run(COUNTER, local=True, run_id="mine", storage="other")
    Store(tmp_path / "folder").write("mine/notes.txt", b"")
    for storage, words in {
        None: "as of another time",
        "other": "another run with the id",
        "folder": "is no run",
    }.items():
        with pytest.raises(InputError, match=words):
            raykiln.unpack(file, sync=False, storage=storage)


def test_a_trial_alone_joins_its_sweep_later_and_no_other_run_of_that_id():
    sweep = raykiln.tune(COUNTER, ["stride=grid(1, 2)"], local=True)
    trial = packed(sweep.with_model())
    raykiln.unpack(trial, sync=False, storage="theirs")
    assert raykiln.unpack(packed(sweep), sync=False, storage="theirs").with_model().result == {"count": 6}
    raykiln.run(COUNTER, local=True, run_id=sweep.id, storage="other")
    assert raykiln.unpack(trial, sync=False, storage="other").record.parent is None


KILLED = """
import os, pathlib, signal, sys, raykiln
from raykiln.runs import archive, folder

owner, name, calls = {
    "file": (folder.RunFolder, "add_child", [1]),
    "record": (folder.RunFolder, "write_record", [2]),
    "rename": (pathlib.Path, "rename", [2]),
    "pack": (archive.ArchiveWriter, "add", [5]),
}[sys.argv[1]]
original = getattr(owner, name)

def dying(*arguments):
    calls[0] -= 1
    return original(*arguments) if calls[0] else os.kill(os.getpid(), signal.SIGKILL)

setattr(owner, name, dying)
raykiln.pack("count", sys.argv[2]) if name == "add" else raykiln.unpack(sys.argv[2], sync=False, storage=sys.argv[3])
"""


@pytest.mark.faults
@pytest.mark.parametrize(("place", "moment"), [("disk", "file"), ("disk", "rename"), ("s3", "file"), ("s3", "record")])
def test_a_kill_leaves_each_run_whole_or_absent_and_a_second_try_finishes(request, place, moment):
    storage = request.getfixturevalue("bucket") if place == "s3" else "theirs"
    file = packed(raykiln.tune(COUNTER, ["stride=grid(1, 2)"], local=True))
    assert subprocess.run([sys.executable, "-c", KILLED, moment, file, storage]).returncode == -signal.SIGKILL
    left = [(run.status, len(run.metrics()["count"])) for run in raykiln.list_runs(storage=storage)]
    assert left == [("succeeded", 3)] * (moment != "file")
    assert len(raykiln.unpack(file, sync=False, storage=storage).trials()) == 2
    assert not [name for name in open_store(storage).files() if ".unpacking" in name]


@pytest.mark.faults
def test_a_killed_pack_leaves_no_archive():
    raykiln.run(COUNTER, local=True)
    assert subprocess.run([sys.executable, "-c", KILLED, "pack", "a.zip"]).returncode == -signal.SIGKILL
    assert not os.path.exists("a.zip")


@pytest.mark.faults
def test_the_storage_and_the_file_may_be_in_s3_on_either_side(bucket):
    sweep = raykiln.tune(COUNTER, ["stride=grid(1, 2)"], local=True, storage=f"{bucket}/mine")
    table, file = raykiln.compare(sweep).table(), packed(sweep, output=f"{bucket}/sweep.zip")
    with pytest.raises(InputError, match="--overwrite"):
        packed(sweep, output=file)
    open_store(bucket).remove("mine")
    for storage in (f"{bucket}/theirs", "theirs"):
        assert raykiln.compare(raykiln.unpack(file, sync=False, storage=storage)).table() == table


def test_sizes_and_offsets_beyond_the_old_zip_limits_come_through(monkeypatch):
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 1000)
    run = raykiln.run(COUNTER | {"ballast": 5000}, local=True)
    theirs = raykiln.unpack(packed(run), sync=False, storage="theirs")
    assert theirs.folder.checkpoints.newest_whole().files == run.folder.checkpoints.newest_whole().files


@pytest.mark.faults
def test_it_appears_in_the_colleagues_mlflow_with_its_trials_nested(become_colleague, shared_cli, monkeypatch):
    from mlflow import MlflowClient

    uri = shared_cli.json("ui", env={"PYTHONPATH": ""})["tracking_uri"]
    sweep = raykiln.tune(
        COUNTER | {"env": {"vars": {"MLFLOW_WORKSPACE": "senders"}}}, ["stride=grid(1, 2)"], local=True
    )
    file, said = packed(sweep), []
    become_colleague()
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "nonsense")
    assert raykiln.unpack(file, notify=said.append).status == "succeeded" and "`raykiln sync " in said[-1]
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    theirs, client = raykiln.unpack(file), MlflowClient(uri)
    best = client.get_run(theirs.with_model().mirror.run_id)
    assert (best.data.metrics["count"], best.data.tags["mlflow.parentRunId"]) == (6, theirs.mirror.run_id)
    assert client.get_run(theirs.mirror.run_id).info.status == "FINISHED"


def test_a_waiting_job_names_no_run_in_a_bucket_and_keeps_its_other_addresses(tmp_path):
    job = {"kind": "sum", "after": ["s3://one/first"], "base": "s3://two/base", "gate": "s3://one/first-rows"}
    file = packed(make_run(tmp_path / "runs", load_job(job).job, status="stopped").store.root)
    assert set(re.findall(r"s3://[\w/-]+", text_in(file))) == {"s3://one/first-rows"}


def test_a_webhooks_address_stays_behind(tmp_path, monkeypatch):
    monkeypatch.setenv("HOOK", "http://127.0.0.1:1/value-of-a-hook")
    run = make_run(tmp_path / "runs", load_job(COUNTER | {"notify": "HOOK"}).job, status="failed")
    run.append_log(1, b"no answer from http://127.0.0.1:1/value-of-a-hook\n")
    assert "value-of-a" not in text_in(packed(run.store.root))


def test_a_log_of_progress_bars_is_cut_only_between_them(tmp_path, monkeypatch):
    monkeypatch.setattr("raykiln.storage.store.CHUNK_BYTES", 64)
    monkeypatch.setattr("raykiln.runs.archive.CHUNK_BYTES", 64)
    run = make_run(tmp_path / "runs", status="failed")
    run.append_log(1, "██ password=value-of-a-login\r".encode() * 100)
    with zipfile.ZipFile(packed(run.store.root)) as archive:
        log = archive.read(f"{run.store.name}/logs/attempt-001.log").decode()
    assert log == "██ password=(withheld)\r" * 100

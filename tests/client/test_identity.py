"""A run stands for one job, on one set of data, with one code. None of this starts a service."""

import shlex
import shutil
import zipfile

import pytest

import raykiln
from raykiln import InputError
from raykiln.checks.job import load_job, preflight
from raykiln.checks.resuming import require_same_inputs, require_same_trial_data
from raykiln.client import submission
from raykiln.client.forks import Fork
from raykiln.client.target import Target
from raykiln.driver.children import Child
from raykiln.errors import StorageError
from raykiln.plugins.interface import Kind, Objective
from raykiln.spec.job import Job, flatten
from raykiln.spec.values import Patterns
from raykiln.storage.store import Store
from raykiln.tracking.contents import describe_run
from support.pretraining import tiny_job
from support.runs import make_run
from support.text import make_prose

ENVIRONMENT = "import physics\n\ndef make(): return physics.G\n"


@pytest.fixture
def shipped(monkeypatch):
    """Takes the cluster's place, and keeps the code of each job that is handed to it."""
    zips = []

    class Jobs:
        address = "http://127.0.0.1:1"

        def upload(self, code):
            zips.append(code)
            return "gcs://code.zip"

    monkeypatch.setattr(submission, "enqueue", lambda *words: None)
    monkeypatch.setattr(Target, "start_services", lambda *_, **__: None)
    monkeypatch.setattr(Target, "jobs", lambda self: Jobs())
    monkeypatch.setattr(Target, "tracking", lambda self: "http://127.0.0.1:1")
    monkeypatch.setattr(submission, "current_state", lambda folder: folder.state())
    monkeypatch.setattr("raykiln.api.runs.current_state", lambda folder: folder.state())
    return zips


def end(folder, status, **changes):
    record = folder.record()
    folder.write_record(record.ended(status, None, 2000.0, **changes))
    folder.leases.release(record.attempts[-1].number)
    return folder


def finish(folder, cache):
    """As a driver would, without training."""
    loaded = load_job(folder.job_document().values)
    prepared = preflight(loaded.kind, loaded.job, 1, Store(cache))
    require_same_inputs(folder, folder.record(), prepared)
    return end(folder, "succeeded", data_fingerprint=prepared.fingerprint, result={"val_loss": 1.0})


@pytest.fixture
def own_job(tmp_path):
    (tmp_path / "plant.py").write_text(ENVIRONMENT)
    (tmp_path / "physics.py").write_text("G = 9.8\n")
    env = {"id": f"{tmp_path}/plant.py:make"}
    return {"kind": "robust-rl", "env": env, "uncertainty": {"set": "contamination"}, "learner": {"name": "ppo"}}


def physics_in(code, tmp_path):
    (tmp_path / "code.zip").write_bytes(code)
    return zipfile.Path(tmp_path / "code.zip", "physics.py").read_text()


def test_a_resume_ships_the_stored_code_and_says_so(own_job, shipped, tmp_path, caplog):
    run = raykiln.submit(own_job, run_id="abc")
    digest = end(run.folder, "stopped").record().code_digest
    assert raykiln.resume(run, detach=True).to_json()["warnings"] == []
    (tmp_path / "physics.py").write_text("G = 1.6\n")
    for again in (lambda: raykiln.resume(run, detach=True), lambda: raykiln.submit(own_job, run_id="abc")):
        end(run.folder, "stopped")
        [warning] = again().to_json()["warnings"]
        assert "physics.py differs" in warning and "resume abc --new-code" in warning and warning in caplog.text
        assert physics_in(shipped[-1], tmp_path) == "G = 9.8\n" and run.folder.record().code_digest == digest

    end(run.folder, "stopped")
    assert raykiln.resume(run, detach=True, new_code=True).history()[-1]["new_code"] == ["physics.py differs"]
    assert physics_in(shipped[-1], tmp_path) == "G = 1.6\n" and run.record.code_digest != digest
    (tmp_path / "plant.py").unlink()
    end(run.folder, "stopped")
    raykiln.resume(run, detach=True)
    assert physics_in(shipped[-1], tmp_path) == "G = 1.6\n"


@pytest.mark.parametrize("content", [b"", b"PK\x03\x04", None])
def test_damaged_stored_code_gives_way_only_to_the_same_code(own_job, shipped, tmp_path, content):
    run = raykiln.submit(own_job)

    def resume_damaged():
        end(run.folder, "stopped")
        run.folder.control.remove("code.zip") if content is None else run.folder.control.write("code.zip", content)
        raykiln.resume(run, detach=True)

    resume_damaged()
    assert physics_in(shipped[-1], tmp_path) == "G = 9.8\n"
    (tmp_path / "physics.py").write_text("G = 1.6\n")
    with pytest.raises(InputError, match=r"code.zip, which holds the run's code, is damaged.*--new-code"):
        resume_damaged()


def test_a_finished_run_does_not_stand_for_other_code(own_job, shipped, tmp_path):
    end(raykiln.submit(own_job, run_id="abc").folder, "succeeded")
    assert raykiln.run(own_job, run_id="abc").status == "succeeded"
    (tmp_path / "physics.py").write_text("G = 1.6\n")
    with pytest.raises(InputError, match=r"physics.py differs. Restore it, or give another --id"):
        raykiln.run(own_job, run_id="abc")


@pytest.mark.parametrize("start", [raykiln.run, raykiln.submit])
@pytest.mark.parametrize(("name", "change"), [("a.txt", "differs"), ("b.txt", "is new")])
def test_a_finished_run_does_not_stand_for_other_data(shipped, tmp_path, prose, start, name, change):
    shutil.copy(prose, tmp_path / "a.txt")
    job = tiny_job(tmp_path / "*.txt")
    finish(raykiln.submit(job, run_id="nightly").folder, tmp_path / "cache")
    assert start(job, run_id="nightly").result == {"val_loss": 1.0}
    (tmp_path / name).write_text(make_prose(seed=5))
    with pytest.raises(InputError, match=rf"has changed since run nightly began: \S+{name} {change}.*another --id"):
        start(job, run_id="nightly")
    with pytest.raises(InputError, match="did not begin from another run"):
        start(job, run_id="nightly", from_run="other")


def test_a_sweep_is_held_to_the_data_of_its_finished_trials(shipped, tmp_path, prose):
    text = shutil.copy(prose, tmp_path / "a.txt")
    job = tiny_job(text) | {"tune": {"space": {"optimizer.lr": "grid(1e-3, 1e-4)"}}}
    sweep, kind = raykiln.submit(job, run_id="nightly").folder, load_job(job).kind
    child = Child.of(sweep, sweep.record(), "trial 1")
    child._open(load_job(tiny_job(text)).job)
    finish(child.folder, tmp_path / "cache")
    require_same_trial_data(sweep, kind, Store(tmp_path / "cache"), None)
    text.write_text(make_prose(seed=5))
    with pytest.raises(InputError, match=r"since the sweep began: \S+a.txt differs"):
        require_same_trial_data(sweep, kind, Store(tmp_path / "cache"), None)
    end(sweep, "succeeded")
    with pytest.raises(InputError, match=r"a.txt differs"):
        raykiln.run(job, run_id="nightly")

    end(sweep, "stopped")
    with pytest.raises(InputError, match="belong to the sweep that it was copied from"):
        raykiln.resume(shutil.copytree(sweep.store.root, sweep.store.root.with_name("copy")))


def test_a_kind_with_no_fingerprint_is_held_to_its_files(tmp_path):
    class FileJob(Job):
        files: Patterns

    kind = Kind("files", "", FileJob, "", Objective("loss"), "")
    job, prints = FileJob(kind="files", files=str(tmp_path / "a.csv")), []
    for text in ("1", "1", "22"):
        (tmp_path / "a.csv").write_text(text)
        prints.append(preflight(kind, job, 1, Store(tmp_path)).fingerprint)
    assert prints[0] == prints[1] != prints[2]


def test_an_id_that_is_used_again_gets_children_of_its_own(tmp_path):
    job, ids = load_job({"kind": "llm.pretrain", "data": {"files": "a"}}).job, []
    for created_at in (1000.0, 2000.0):
        Store(tmp_path).remove("nightly")
        parent = make_run(tmp_path, run_id="nightly", created_at=created_at)
        child = Child.of(parent, parent.record(), "trial 1")
        assert child.state() is None
        child._open(job)
        assert Child.of(parent, parent.record(), "trial 1") == child
        ids.append(child.id)
    assert [each.store.name for each in parent.children()] == ids[1:] != ids[:1]


def test_a_stored_run_finds_the_child_that_release_0_1_gave_it(tmp_path):
    parent = make_run(tmp_path, run_id="nightly")
    parent.add_child("a15534e013")
    assert Child.of(parent, parent.record(), "trial 1").id == "a15534e013"


def test_a_baselines_description_says_how_it_differs(tmp_path):
    (path := tmp_path / "job.yaml").write_text(raykiln.init("robust-rl"))
    loaded = load_job(path, ["baseline=true"])
    parent = make_run(tmp_path / "runs", loaded.job, places=loaded.places)
    child = Child.of(parent, parent.record(), "baseline")
    child._open(baseline := loaded.kind.children(loaded.job)["baseline"])
    settings = {key: str(value).lower() for key, value in flatten(child.folder.job_document().values)}
    assert "learner.robust=false" in describe_run(child.folder.record(), child.folder, settings)
    assert load_job(child.folder.store.path("job.yaml")).job == baseline


@pytest.fixture
def source(tmp_path, prose):
    folder = make_run(tmp_path / "runs", load_job(tiny_job(prose)).job, status="stopped")
    (files := folder.checkpoints.folder(10, 1)).write("weights", b"10")
    folder.checkpoints.commit(10, 1, {"weights": files.digest("weights")}, {}, keep=1)
    folder.settle("train.precision", "bf16")
    return folder


@pytest.mark.parametrize("path", ["notes/thesis.tex", "notes/job.yaml", "notes/control/plan.txt", "notes"])
def test_an_id_that_names_someones_folder_is_refused(source, shipped, tmp_path, prose, path):
    Store(tmp_path / "runs").write(path, b"mine")
    for origin in (None, source.store.root):
        with pytest.raises(InputError, match="is there already, and is no run"):
            raykiln.submit(tiny_job(prose), storage=tmp_path / "runs", run_id="notes", from_run=origin)
    assert (tmp_path / "runs" / path).read_bytes() == b"mine"


def test_a_failed_fork_removes_only_what_it_wrote(source, shipped, tmp_path, prose, monkeypatch):
    def fork(run_id):
        return raykiln.submit(tiny_job(prose), storage=tmp_path / "runs", run_id=run_id, from_run=source.store.root)

    def copy_then_fail(*words, copy=Fork.copy_into):
        copy(*words)
        raise StorageError("the disk is full")

    Store(tmp_path / "runs").write("kept/.git/HEAD", b"mine")
    with monkeypatch.context() as full:
        full.setattr(Fork, "copy_into", copy_then_fail)
        for run_id in ("kept", "new"):
            with pytest.raises(StorageError):
                fork(run_id)
    assert not (tmp_path / "runs/new").exists() and (tmp_path / "runs/kept/.git/HEAD").exists()
    assert fork("kept").to_json()["settled"] == {"train.precision": "bf16"}


@pytest.mark.parametrize(
    ("written", "change"),
    [
        ({"optimizer": {"name": "muon"}}, "optimizer.name=adamw"),
        ({}, "optimizer.name=muon"),
        ({"optimizer": {"name": "adam-mini", "blockwise": {"emb": 2}}}, "optimizer.name=adamw"),
        ({"optimizer": {"name": "muon", "lr": 0.005}}, "optimizer.name=adamw"),
        ({}, "model.preset=llama-0.13b"),
        ({"model": {"preset": "llama-0.13b"}}, "model.preset=llama-0.5b"),
    ],
)
def test_the_saved_job_file_takes_a_change_as_the_users_own_does(shipped, prose, written, change):
    job = {"kind": "llm.pretrain", "data": {"files": str(prose)}, "resources": {"workers": 1}} | written
    folder = make_run(raykiln.api.runs.open_storage(), load_job(job).job, status="stopped")
    saved = folder.store.path("job.yaml")
    assert load_job(saved).job == load_job(job).job
    assert load_job(saved, [change]).job == load_job(job, [change]).job
    folder.write_job(submission._with_changes(folder, ["retries=7"], None).job)
    assert load_job(saved, [change]).job == load_job(job, [change, "retries=7"]).job
    assert folder.job_document().values == load_job(job, ["retries=7"]).job.values()


def test_a_resume_is_not_moved_by_what_became_of_the_job_file(source, shipped):
    path, before = source.store.path("job.yaml"), source.job_document().values
    text = path.read_text()
    path.write_text(text.replace("steps: 30", "steps: 3000"))
    with pytest.raises(InputError, match=r"job.yaml:\d+ train.steps: cannot change from 30 to 3000"):
        raykiln.resume(source.store.root, detach=True)
    path.write_text(text.partition("train:")[0])
    raykiln.resume(source.store.root, detach=True)
    assert source.job_document().values == before


def test_a_run_that_diverged_is_told_to_lower_its_rate_and_not_to_resume(tmp_path, prose, cli):
    job = load_job(tiny_job(prose), ["optimizer.lr=1e6"]).job
    folder = make_run(tmp_path, job, status="failed", reason="Training diverged", diverged=True)
    advice = cli("status", folder.store).stderr
    _, verb, file, *overrides = shlex.split(advice.split("Next:\n")[1].splitlines()[0], comments=True)
    assert verb == "run" and "resume" not in advice
    assert load_job(file, overrides).job.optimizer.lr == 5e-4

"""The mirror, against the real MLflow server."""

import shutil
import time

import pytest
from mlflow import MlflowClient

from raykiln.checks.job import load_job
from raykiln.runs.folder import RunFolder
from raykiln.services.processes import free_ports
from raykiln.storage.store import Store
from raykiln.tracking.links import without_password
from raykiln.tracking.mirror import Mirror, sync_once
from raykiln.tracking.server import Server
from support.mlflow_proxy import artifacts_of
from support.runs import make_run

pytestmark = pytest.mark.timeout(300)


def log(folder, attempt, steps):
    with folder.journal(attempt) as journal:
        for step in steps:
            journal.log(step, {"loss": attempt})


def history(uri, folder):
    points = MlflowClient(uri).get_metric_history(folder.mirror_state().run_id, "loss")
    return sorted((point.step, point.value) for point in points)


def test_redone_steps_keep_one_value_across_mirrors(uri, tmp_path):
    folder = make_run(tmp_path, status="running")
    log(folder, 1, range(1, 1501))
    Mirror(folder, uri).sync(folder.record())
    first = folder.mirror_state().run_id
    log(folder, 2, range(1400, 1601))
    Mirror(folder, uri).sync(folder.record())
    assert folder.mirror_state().run_id == first
    assert history(uri, folder) == [(step, 1 if step <= 1500 else 2) for step in range(1, 1601)]


def test_a_tag_names_the_steps_at_which_mlflow_differs_from_the_journal(uri, tmp_path):
    folder = make_run(tmp_path, status="running")

    def tag_after(attempt, losses):
        with folder.journal(attempt) as journal:
            for step, loss in losses.items():
                journal.log(step, {"loss": loss, "perf/samples_per_second": attempt})
        Mirror(folder, uri).sync(folder.record())
        return MlflowClient(uri).get_run(folder.mirror_state().run_id).data.tags.get("raykiln.redone")

    nan = float("nan")
    assert tag_after(1, {1: 3.0, 2: 2.0, 3: 1.0, 4: nan}) is None
    assert tag_after(2, {2: 2.000001, 3: 1.0, 4: nan}) is None
    assert "values: loss within steps 3 to 4. " in tag_after(3, {2: 2.0, 3: 0.5, 4: 0.4, 5: 0.3})
    assert "values: loss at step 4. " in tag_after(4, {3: 1.0})
    assert tag_after(5, {4: nan}) is None


def test_a_resume_uploads_only_the_texts_and_pictures_that_mlflow_lacks(uri, proxy, tmp_path):
    folder = make_run(tmp_path, status="running")
    for attempt, steps in enumerate(((1, 2), (2, 3)), start=1):
        with folder.journal(attempt) as journal:
            for step in steps:
                journal.log_text(step, "sample", f"attempt {attempt}")
                journal.log_picture(step, "field", b"png %d" % attempt)
        proxy.seen.clear()
        proxy.refuse = lambda request, attempt=attempt: 403 * (attempt == 1 and "path=" in request.path)
        Mirror(folder, proxy.uri).sync(folder.record())
    sent = sorted(each.path.rpartition("-")[2] for each in proxy.seen if each.is_upload and "step-" in each.path)
    assert sent == ["0000002.png", "0000002.txt", "0000003.png", "0000003.txt"]
    there = artifacts_of(uri, folder.mirror_state().run_id)
    assert [there[f"sample/step-000000{step}.txt"] for step in (1, 2, 3)] == [b"attempt 1", b"attempt 2", b"attempt 2"]
    assert there["pictures/field/step-0000002.png"] == b"png 2"


def test_an_outage_is_recorded_and_loses_no_point(uri, tmp_path):
    folder = make_run(tmp_path, status="failed", reason="a bug", ended_at=2000.0)
    log(folder, 1, range(1, 4))
    closed = f"http://127.0.0.1:{free_ports({'port': 0})['port']}"
    assert sync_once(Mirror(folder, closed), folder, folder.record()) == folder.mirror_state().error is not None
    assert sync_once(Mirror(folder, uri), folder, folder.record()) is None
    assert (history(uri, folder), folder.mirror_state().error) == ([(1, 1), (2, 1), (3, 1)], None)
    run = MlflowClient(uri).get_run(folder.mirror_state().run_id)
    assert (run.info.status, run.info.end_time, run.data.tags["raykiln.reason"]) == ("FAILED", 2_000_000, "a bug")


def test_points_that_were_read_during_an_outage_are_sent_after_it(uri, tmp_path, monkeypatch):
    folder = make_run(tmp_path, status="running")
    mirror = Mirror(folder, uri)
    mirror.sync(folder.record())
    log(folder, 1, range(1, 4))
    with monkeypatch.context() as outage:
        outage.setattr(mirror, "server", Server(f"http://127.0.0.1:{free_ports({'port': 0})['port']}"))
        assert sync_once(mirror, folder, folder.record()) == "the server does not answer"
    assert sync_once(mirror, folder, folder.record()) is None
    assert history(uri, folder) == [(1, 1), (2, 1), (3, 1)]


def test_a_lost_link_finds_its_run_again(uri, tmp_path):
    folder = make_run(tmp_path)
    Mirror(folder, uri).sync(folder.record())
    first = folder.mirror_state()
    folder.store.remove("mlflow.json")
    Mirror(folder, uri).sync(folder.record())
    assert folder.mirror_state() == first


def test_a_later_run_with_the_same_id_gets_its_own_page(uri, tmp_path):
    folders = [make_run(tmp_path / str(at), run_id="again", created_at=at) for at in (1000.0, 2000.0)]
    for folder in folders:
        Mirror(folder, uri).sync(folder.record())
    assert len({folder.mirror_state().run_id for folder in folders}) == 2


@pytest.mark.parametrize("place", ["runs/abc copy", "backup/abc"])
@pytest.mark.parametrize("link", ["as written", "without its folder", "emptied"])
def test_a_copy_of_a_folder_never_writes_to_the_originals_run(uri, tmp_path, place, link):
    original = make_run(tmp_path / "runs", run_id="abc", status="stopped", created_at=time.time())
    log(original, 1, range(1, 3))
    Mirror(original, uri).sync(original.record())
    own = original.mirror_state().run_id
    copy = RunFolder(Store(shutil.copytree(original.store.root, tmp_path / place)))
    if link != "as written":
        copy.store.write("mlflow.json", b"" if link == "emptied" else b'{"run_id": "%s"}' % own.encode())
    log(copy, 2, range(3, 5))
    for _ in range(2):
        Mirror(copy, uri).sync(copy.record().but(status="failed"))
    client = MlflowClient(uri)
    assert (client.get_run(own).info.status, history(uri, original)) == ("KILLED", [(1, 1), (2, 1)])
    assert history(uri, copy) == [(1, 1), (2, 1), (3, 2), (4, 2)]
    tags = client.get_run(copy.mirror_state().run_id).data.tags
    assert tags["raykiln.dir"] == str(copy.store) and str(copy.store) in tags["mlflow.note.content"]

    original.store.remove("mlflow.json")
    Mirror(original, uri).sync(original.record())
    assert original.mirror_state().run_id == own


def test_a_folder_that_was_moved_keeps_its_run(uri, tmp_path):
    folder = make_run(tmp_path / "runs", run_id="abc")
    Mirror(folder, uri).sync(folder.record())
    own = folder.mirror_state().run_id
    moved = RunFolder(Store((tmp_path / "runs").rename(tmp_path / "kept") / "abc"))
    Mirror(moved, uri).sync(moved.record())
    assert moved.mirror_state().run_id == own


def test_what_auto_was_settled_to_is_shown_while_the_run_goes_on(uri, tmp_path):
    folder = make_run(tmp_path, status="running")
    (mirror := Mirror(folder, uri)).sync(folder.record())
    folder.settle("train.precision", "bf16")
    mirror.sync(folder.record())
    tags = MlflowClient(uri).get_run(folder.mirror_state().run_id).data.tags
    assert tags["raykiln.settled.train.precision"] == "bf16"


def test_users_text_stays_text(uri, tmp_path):
    text = 'it\'s "<b>100%</b>" `x` OR 1=1'
    job = {"kind": "llm.pretrain", "name": text, "experiment": text, "tags": {"a b": text}, "data": {"files": "a"}}
    folder = make_run(tmp_path, load_job(job).job)
    Mirror(folder, uri).sync(folder.record())
    client = MlflowClient(uri)
    run = client.get_run(folder.mirror_state().run_id)
    assert run.info.run_name == run.data.tags["a b"] == client.get_experiment(run.info.experiment_id).name == text


def test_a_password_is_cut_from_a_uri():
    assert without_password("https://me:p@ss@mlflow.invalid:5000/a@b") == "https://mlflow.invalid:5000/a@b"


def test_a_deleted_experiment_is_named_with_its_remedy(uri, tmp_path):
    client = MlflowClient(uri)
    client.delete_experiment(client.create_experiment("gone"))
    folder = make_run(tmp_path, load_job({"kind": "llm.pretrain", "experiment": "gone", "data": {"files": "a"}}).job)
    assert "mlflow experiments restore" in sync_once(Mirror(folder, uri), folder, folder.record())

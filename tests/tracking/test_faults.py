"""What MLflow refuses or has deleted holds up nothing else."""

import contextlib
import re
import shlex
import threading

import pytest
import requests
from mlflow import MlflowClient

import raykiln
from raykiln.errors import ServiceError
from raykiln.tracking import follower
from raykiln.tracking.mirror import Mirror, sync_once
from support.cli import eventually
from support.mlflow_proxy import artifacts_of
from support.runs import make_run
from support.tracked_runs import page_of, tracked_at

pytestmark = pytest.mark.timeout(300)


def log(folder, step, **metrics):
    with folder.journal(1) as journal:
        journal.log_text(step, "sample", f"text {step}")
        journal.log(step, metrics or {"loss": step})


def has(uri, folder, **metrics):
    return folder.mirror_state().run_id and page_of(uri, folder).data.metrics == metrics


def histories_fetched(proxy):
    return sum("get-history" in request.path for request in proxy.seen)


@contextlib.contextmanager
def following(folder, monkeypatch):
    """The run is alive in the block, and has failed after it."""
    monkeypatch.setattr(follower, "_SYNC_SECONDS", 0.1)
    monkeypatch.setattr(type(folder), "state", type(folder).record)
    (thread := threading.Thread(target=follower.follow, args=(folder,), daemon=True)).start()
    try:
        yield
    finally:
        folder.write_record(folder.record().ended("failed", "a bug", 2000.0))
        thread.join()


@pytest.mark.parametrize("status", [413, 500])
def test_a_refused_artifact_holds_up_no_metric_no_status_and_no_other_artifact(uri, proxy, tmp_path, status):
    folder = make_run(tmp_path, status="failed", reason="a bug")
    for step in (1, 2, 3):
        log(folder, step)
    proxy.refuse = lambda request: status * request.path.endswith("step-0000002.txt")
    mirror = Mirror(folder, proxy.uri)
    error, page = sync_once(mirror, folder, folder.record()), page_of(uri, folder)
    assert (page.info.status, page.data.metrics) == ("FAILED", {"loss": 3})
    assert re.search(f"sample/step-0000002.txt was not uploaded: the server .*{status}", error)
    others = {"job.yaml", "run.json", "sample/step-0000001.txt", "sample/step-0000003.txt"}
    assert artifacts_of(uri, page.info.run_id).keys() == others

    proxy.refuse, proxy.seen = lambda request: None, []
    assert sync_once(mirror, folder, folder.record()) is folder.mirror_state().error is None
    assert [request.body for request in proxy.seen] == [b"text 2"]


def test_an_upload_that_hangs_holds_up_no_metric_and_no_status(uri, proxy, tmp_path, monkeypatch):
    folder, go_on = tracked_at(make_run(tmp_path, status="running"), proxy.uri), threading.Event()
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_TIMEOUT", "200")
    proxy.refuse = lambda request: request.is_upload and not go_on.wait()
    log(folder, 1)
    with following(folder, monkeypatch):
        try:
            eventually(lambda: any(request.is_upload for request in proxy.seen))
            log(folder, 2)
            eventually(lambda: has(uri, folder, loss=2), seconds=60)
            folder.write_record(folder.record().ended("failed", "a bug", 2000.0))
            eventually(lambda: page_of(uri, folder).info.status == "FAILED")
            folder.append_log(1, b"last words\n")
        finally:
            go_on.set()
    found = artifacts_of(uri, folder.mirror_state().run_id)
    assert (found["sample/step-0000002.txt"], found["log.txt"]) == (b"text 2", b"last words\n")
    assert folder.mirror_state().error is None


def test_a_name_that_mlflow_refuses_holds_up_no_other(uri, tmp_path):
    folder = make_run(tmp_path, status="stopped", plan={"a[0]": 1})
    log(folder, 1, **{"pass@1": 1, "a//b": 2, "../up": 3, "": 4, "loss": 5})
    assert sync_once(Mirror(folder, uri), folder, folder.record()) is None
    assert has(uri, folder, **{"pass_1": 1, "a/_/b": 2, "__/up": 3, "_": 4, "loss": 5})


def test_a_param_that_mlflow_refuses_holds_up_no_other(uri, tmp_path):
    folder = make_run(tmp_path, status="running")
    (mirror := Mirror(folder, uri)).sync(folder.record())
    MlflowClient(uri).log_param(folder.mirror_state().run_id, "time_limit", "written by hand")
    folder.store.write("job.yaml", folder.store.read("job.yaml").replace(b"time_limit: null", b"time_limit: 1h"))
    assert "it refuses time_limit" in sync_once(mirror, folder, folder.record().but(status="stopped"))
    assert page_of(uri, folder).info.status == "KILLED"


def test_a_lasting_fault_does_not_fetch_the_history_again(uri, proxy, tmp_path):
    folder = make_run(tmp_path, status="running")
    log(folder, 1)
    (mirror := Mirror(folder, proxy.uri)).sync(folder.record())
    log(folder, 2)

    def lose_the_answer(request):
        if lost := request.path.endswith("log-batch"):
            requests.post(uri + request.path, request.body, headers={"Content-Type": "application/json"})
        return 502 * lost

    proxy.refuse = lose_the_answer
    assert all(sync_once(mirror, folder, folder.record()) for _ in range(3))
    proxy.refuse = lambda request: None
    mirror.sync(folder.record())
    assert histories_fetched(proxy) == 0
    points = MlflowClient(uri).get_metric_history(folder.mirror_state().run_id, "loss")
    assert sorted(point.step for point in points) == [1, 2]


def test_a_deleted_run_is_left_alone_until_the_command_in_the_advice_restores_it(uri, proxy, tmp_path, monkeypatch):
    from click.testing import CliRunner
    from mlflow.runs import commands

    folder = tracked_at(make_run(tmp_path, status="running"), proxy.uri)
    log(folder, 1)
    (mirror := Mirror(folder, proxy.uri)).sync(folder.record())
    MlflowClient(uri).delete_run(folder.mirror_state().run_id)
    log(folder, 2)
    assert all(sync_once(mirror, folder, folder.record()) for _ in range(3))
    with pytest.raises(ServiceError) as refusal:
        raykiln.open_run(folder.store.root).sync()
    assert histories_fetched(proxy) == 0

    variable, _, _, *words = shlex.split(str(refusal.value).split("`")[1])
    monkeypatch.setenv(*variable.split("="))
    assert CliRunner().invoke(commands, words).exit_code == 0
    assert raykiln.open_run(folder.store.root).sync().mirror.error is None
    assert has(uri, folder, loss=2)


def test_a_deleted_sweep_or_trial_holds_up_no_other_trial(uri, proxy, tmp_path, monkeypatch):
    sweep = tracked_at(make_run(tmp_path, status="running", sweep=True), proxy.uri)
    submission = sweep.record().submission
    first, second = (
        make_run(tmp_path, run_id=name, parent=sweep.store.name, status="stopped", submission=submission)
        for name in ("a-trial", "b-trial")
    )
    for folder in (sweep, first):
        Mirror(folder, proxy.uri).sync(folder.record())
        MlflowClient(uri).delete_run(folder.mirror_state().run_id)
    for step, trial in enumerate((first, second)):
        log(trial, step)
        sweep.add_child(trial.store.name)
    with following(sweep, monkeypatch):
        eventually(lambda: has(uri, second, loss=1), seconds=60)
    assert "deleted" in sweep.mirror_state().error

    log(second, 2)
    with pytest.raises(ServiceError, match=f"run {sweep.store.name} and 1 more: the run is deleted"):
        raykiln.open_run(sweep.store.root).sync()
    assert has(uri, second, loss=2)

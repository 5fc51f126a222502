"""`map`, `fit` and baselines on a cluster's workers."""

import os
from pathlib import Path

import pytest
from mlflow import MlflowClient

import raykiln

pytestmark = pytest.mark.faults

TWO = {"resources.workers": 2}


@pytest.fixture(autouse=True)
def private_home(cluster, monkeypatch):
    monkeypatch.setenv("RAYKILN_HOME", str(cluster.home))
    yield
    for run in raykiln.list_runs():
        run.stop(now=True)


def test_two_workers_give_the_answer_of_one_process(work):
    alone, spread = work("fitting").result, work("fitting", TWO, local=False).result
    assert (alone.pop("processes"), spread.pop("processes")) == (1, 2)
    assert spread == alone


def test_a_killed_worker_loses_no_finished_item_and_mlflow_gets_the_baseline_and_the_report(work, calls, cluster):
    changes = TWO | {"against": {"costly": {"kind": "guess"}}}
    run = work("breaking", changes, local=False, calls=str(calls), how="kill", at=5, seconds=0.3)
    assert run.result["items"] == work("drawing").result["first"]
    first, second = run.record.attempts
    assert first.outcome == "a worker died" and second.from_step >= 4
    before, _, after = calls.read_text().partition("broke")
    # The other worker may have noted its item, and been ended before it could save it.
    assert len(set(before.split()) & set(after.split())) <= 1 and len(after.split()) == 6 - second.from_step

    client, mlflow_id = MlflowClient(cluster.services["tracking_uri"]), run.mirror.run_id
    assert client.get_run(mlflow_id).data.metrics["baselines/costly/val_rmse"] == 2
    page = Path(client.download_artifacts(mlflow_id, "report.html", os.fspath(calls.parent)))
    assert page.read_bytes() == (run.dir / "artifacts/report.html").read_bytes()


def test_an_items_error_on_another_worker_is_named_and_not_retried(work, calls):
    run = work("breaking", TWO, local=False, calls=str(calls), how="bug")
    assert run.reason == "Item 3 of the map draws raised KeyError: 'missing'" and len(run.record.attempts) == 1

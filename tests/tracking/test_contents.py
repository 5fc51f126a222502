"""What a run's page holds, and what it must not."""

import json

import pytest
import yaml
from mlflow import MlflowClient

import raykiln
from raykiln.checks.job import load_job
from raykiln.runs.journal import Progress
from raykiln.runs.record import InputModel
from raykiln.tracking.contents import new_results
from raykiln.tracking.mirror import Mirror
from support.mlflow_proxy import artifacts_of
from support.runs import make_run
from support.tracked_runs import MARKS, page_of, released_run, tracked_at

pytestmark = pytest.mark.timeout(300)


def synced(uri, folder):
    Mirror(folder, uri).sync(folder.record())
    return page_of(uri, folder)


def params(uri, storage, **values):
    loaded = load_job(values)
    return synced(uri, make_run(storage, loaded.job, entry=loaded.entry)).data.params


def test_the_end_of_the_log_and_the_evaluation_are_uploaded(uri, tmp_path):
    folder, lines = make_run(tmp_path, status="failed"), [f"line {number} é\n" for number in range(40_000)]
    folder.append_log(1, "".join(lines[:-5]).encode())
    folder.append_log(2, "".join(lines[-5:]).encode())
    folder.artifacts.write_json("evaluation.json", [{"radius": 0.1}])
    folder.artifacts.write_json("model/model.json", {})
    found = artifacts_of(uri, synced(uri, folder).info.run_id)
    assert found.keys() == {"job.yaml", "run.json", "log.txt", "evaluation.json"}
    assert json.loads(found["evaluation.json"]) == [{"radius": 0.1}]
    tail = found["log.txt"].decode().splitlines(keepends=True)
    assert 10_000 < len(tail) < len(lines) and tail == lines[-len(tail) :]


def test_a_run_links_to_the_runs_that_it_came_from_and_keeps_the_users_description(uri, tmp_path):
    base, before = (tracked_at(make_run(tmp_path, status="succeeded", name=name), uri) for name in ("base", "`[x](y)"))
    job = load_job({"kind": "llm.pretrain", "data": {"files": "stdlib:os.py"}, "after": str(before.store)}).job
    model = InputModel(key="model.init_from", model=str(base.store), location="/cache", run=base.store.name)
    folder = tracked_at(make_run(tmp_path, job, status="succeeded", inputs=[model]), uri)
    of_base, page = synced(uri, base).info, synced(uri, folder)
    assert page.data.tags["raykiln.input.model.init_from.mlflow_run"] == of_base.run_id
    assert page.data.tags["raykiln.input.after.0"] == before.store.name
    assert f"](#/experiments/{of_base.experiment_id}/runs/{of_base.run_id}" in page.data.tags["mlflow.note.content"]

    MlflowClient(uri).set_tag(page.info.run_id, "mlflow.note.content", "My notes")
    of_before = synced(uri, before).info
    for _ in range(2):
        text = synced(uri, folder).data.tags["mlflow.note.content"]
        assert text.endswith("\n\nMy notes") and text.count(of_before.run_id) == 1 and "[x](y)" not in text


def test_params_are_the_settings_that_the_job_uses(uri, tmp_path):
    robust = {"kind": "robust-rl", "env": {"name": "garnet"}}
    planned = params(uri, tmp_path, **robust)
    learned = params(uri, tmp_path, **robust, learner={"name": "ppo"}, uncertainty={"set": "contamination"})
    of_ppo = {"learner.lr", "learner.clip", "learner.entropy", "learner.gae_lambda"}
    assert of_ppo <= learned.keys() and not of_ppo & planned.keys()
    assert "learner.samples" in planned.keys() - learned.keys()
    assert not {"env.pip", "env.vars", "evaluation.episodes"} & planned.keys()

    tune = {"space": {"optimizer.lr": "grid(0.1, 0.2)"}}
    sweep = params(uri, tmp_path, kind="llm.pretrain", data={"files": "a"}, tune=tune)
    assert {"tune.space.optimizer.lr", "optimizer.eps"} <= sweep.keys()
    assert not {"optimizer.lr", "optimizer.momentum", "tune.grace"} & sweep.keys()


def test_a_result_that_is_a_metric_is_not_logged_again(uri, tmp_path):
    metrics = {"val/loss": 2.0, "nash_conv": 0.5, "perf/peak_memory_mib": 9.0, "perf/tokens_per_second": 7.0}
    result = {"val_loss": 2.0, "nash_conv": 0.5, "peak_memory_mib": 9.0, "tokens_per_second": 6.0, "agents": 2}
    folder = make_run(tmp_path, status="succeeded", result=result)
    with folder.journal(1) as journal:
        journal.log(1, {"val/loss": 3.0})
        journal.log(2, metrics)
        journal.set_progress(Progress(2, 2))
    for _ in range(2):
        assert synced(uri, folder).data.metrics == metrics | {"result/tokens_per_second": 6.0, "result/agents": 2}


def test_mlflow_gets_the_names_of_a_released_runs_variables_and_no_value(uri, proxy, tmp_path):
    trial = released_run(tmp_path, proxy.uri)
    record = trial.record()
    sweep = make_run(tmp_path, sweep=True, status="succeeded", result={"best": record.id}, submission=record.submission)
    with sweep.journal(1) as journal:
        journal.log_file(1, "best.yaml", trial.store.read("job.yaml"))
    for folder in (trial, sweep):
        raykiln.open_run(folder.store.root).sync()
    assert not [mark for mark in MARKS for request in proxy.seen if mark.encode() in request.body]

    page, names = page_of(uri, trial), {"PGPASSWORD", "CORPUS"}
    assert set(json.loads(page.data.params["env.vars"])) == names
    assert "packages.invalid/own.whl" in page.data.params["env.pip"]
    found = artifacts_of(uri, page.info.run_id) | artifacts_of(uri, sweep.mirror_state().run_id)
    assert yaml.safe_load(found["best.yaml"])["env"]["vars"].keys() == names
    assert b"it printed (withheld)" in found["log.txt"]


def test_each_baselines_numbers_are_metrics_of_their_own():
    result = {"val_rmse": 1.0, "baselines": {"linear": {"val_rmse": 2.5, "run": "abc"}}}
    assert new_results(result, {}) == {"result/val_rmse": 1.0, "baselines/linear/val_rmse": 2.5}

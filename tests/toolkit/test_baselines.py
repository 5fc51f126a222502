"""Baselines that a kind fits itself, and those that are child runs."""

import numpy as np
import pandas as pd
import pytest

import raykiln
from raykiln import sdk
from raykiln.checks.job import load_job
from raykiln.client.bundle import what_travels
from raykiln.tracking.contents import new_results

OWN = {"val_rmse": 4.0, "baselines": {"cheap": {"val_rmse": 9.0}}}


def test_a_child_run_of_another_kind_lands_beside_the_cheap_baselines(work, cli):
    run = work("scoring", {"seed": 1, "against": {"costly": {"kind": "guess", "error": 2.5}}}, result=OWN)
    assert run.result["baselines"] == {"cheap": {"val_rmse": 9.0}, "costly": {"val_rmse": 3.5}}
    child = raykiln.open_run(run.result["children"]["costly"])
    assert (child.record.kind, child.record.parent, child.name) == ("guess", run.id, "job-costly")
    assert "baseline costly  val_rmse 3.5" in cli.in_process()("status", run.id).stdout
    assert new_results(run.result, {})["baselines/costly/val_rmse"] == 3.5
    page = (run.dir / "artifacts/report.html").read_text()
    assert "The baseline costly beats this run on val_rmse (3.5 against 4)." in page and child.id in page


def test_a_resumed_run_does_not_run_its_baseline_again(work, calls):
    run = work("breaking", {"against": {"costly": {"kind": "guess"}}}, calls=str(calls), how="bug")
    assert raykiln.resume(run, local=True).result["baselines"] == {"costly": {"val_rmse": 2.0, "own_figure": 7}}
    [child] = run.folder.children()
    assert len(child.record().attempts) == 1


def test_a_failed_baseline_fails_the_run_before_its_own_work(work, calls):
    run = work("stopping", {"against": {"costly": {"kind": "guess", "error": -1}}}, calls=str(calls))
    assert run.reason == "its baseline costly failed: No error is below 0." and not calls.exists()


def test_a_wrong_baseline_is_refused_by_check(work):
    job = {"kind": "work", "do": "works:scoring", "against": {"costly": {"kind": "guess", "eror": 1}}}
    with pytest.raises(raykiln.InputError, match=r"eror: in the baseline costly, .*Did you mean error"):
        raykiln.check(job)
    job["against"] = {}
    for _ in range(4):
        job = job | {"against": {"again": job}}
    with pytest.raises(raykiln.InputError, match="baselines of its own, without end"):
        raykiln.check(job)


def test_a_baselines_files_travel_with_the_job(work, tmp_path):
    (file := tmp_path / "own.txt").write_text("x")
    job = {"kind": "work", "do": "works:scoring", "against": {"costly": {"kind": "guess", "file": str(file)}}}
    assert what_travels(load_job(job))["data"] == [str(file)]


@pytest.mark.parametrize("target", [["class"], ["a", "b"]])
def test_the_constant_baseline_of_a_table_scores_as_its_closed_form(tmp_path, target):
    draw = np.random.default_rng(0)
    table = pd.DataFrame({"x": draw.normal(size=60), "class": ["p"] * 40 + ["q"] * 19 + ["rare"]})
    table = table.assign(a=3 * table["x"], b=draw.normal(size=60))
    table[["x", *target]].to_csv(tmp_path / "t.csv", index=False)
    data = sdk.load_splits(sdk.PredictiveData(train=str(tmp_path / "t.csv"), target=target))
    scores, train, val = sdk.table_baselines(data, "constant", "linear", "boosting"), data.train.frame, data.val.frame
    if target == ["class"]:
        shares = train["class"].value_counts(normalize=True)
        assert scores["constant"]["val_log_loss"] == pytest.approx(-np.log(shares[val["class"]]).mean())
    else:
        assert scores["constant"]["val_rmse"] == pytest.approx(
            ((val[target] - train[target].mean()) ** 2).mean(axis=None) ** 0.5
        )
        assert max(scores["linear"]["val_rmse"], scores["boosting"]["val_rmse"]) < 0.7 * scores["constant"]["val_rmse"]
    assert scores["linear"].keys() == scores["boosting"].keys() == scores["constant"].keys()

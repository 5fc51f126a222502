"""Sweeps through the command line, Ray Tune and MLflow."""

import os
import signal

import pytest
import requests

import raykiln
from support.cli import eventually

pytestmark = pytest.mark.timeout(600)


def alive_on_the_cluster(cluster):
    headers = {"Authorization": f"Bearer {open(raykiln.ui(browser=False)['ray_token_file']).read().strip()}"}  # noqa: SIM115
    found = []
    for what, gone in (("actors", "DEAD"), ("placement_groups", "REMOVED")):
        answer = requests.get(
            f"{cluster.services['ray_address']}/api/v0/{what}?limit=10000", headers=headers, timeout=20
        )
        found += [each for each in answer.json()["data"]["result"]["result"] if each["state"] != gone]
    return found


def test_asha_stops_the_laggard_a_failure_is_passed_over_and_nothing_is_left(cluster, here):
    job = cluster.job("race", kind="counter", steps=5, laggard_waits=True, resources={"workers": 2})
    words = ["stride=grid(3,1)", "fault=grid(null,bug)", "tune.scheduler=asha", "tune.grace=2"]
    result = cluster.json("tune", job, *words)["result"]
    assert [trial["status"] for trial in result["trials"]] == ["succeeded", "failed", "stopped", "stopped"]
    assert result["trials"][2]["step"] < 5 and "ASHA" in result["trials"][2]["reason"]
    assert (result["best"]["id"], result["best"]["result"]) == (result["trials"][0]["id"], {"count": 15})
    assert here.json("check", result["best_job"])["job"]["stride"] == 3
    eventually(lambda: not alive_on_the_cluster(cluster), seconds=30)


@pytest.mark.faults
def test_a_killed_and_then_a_stopped_sweep_reruns_no_finished_trial(cluster, mlflow_client):
    job = cluster.job("long", kind="counter", steps=30, pause=0.1, tune={"concurrency": 1, "seeds": 2})
    run = raykiln.open_run(cluster.json("tune", job, "stride=grid(1,2)", "--detach")["id"])

    def under_way(number):
        trials = run.trials()
        return len(trials) == number and trials[-1][1].status == "running" and trials[-1][1].step >= 2

    eventually(lambda: under_way(2))
    os.kill(run.folder.leases.newest().pid, signal.SIGKILL)
    eventually(lambda: under_way(3))
    assert run.stop().status == "stopped"
    done = cluster.json("resume", run.id)
    trials = done["result"]["trials"]
    assert [(trial["status"], trial["attempts"]) for trial in trials] == [
        ("succeeded", count) for count in (1, 2, 2, 1)
    ]
    assert run.trials()[2][1].record.attempts[1].from_step >= 2
    assert [(each["mean"], each["spread"]) for each in done["result"]["ranking"]] == [(60, 0), (30, 0)]

    parent = done["mlflow"]
    children = mlflow_client.search_runs([parent["experiment_id"]], f"tags.`mlflow.parentRunId` = '{parent['run_id']}'")
    assert sorted((each.info.run_name, each.info.status) for each in children) == [
        (f"long-{n}", "FINISHED") for n in range(1, 5)
    ]
    assert {"best.yaml", "pictures"} <= {each.path for each in mlflow_client.list_artifacts(parent["run_id"])}
    assert [len(row["runs"]) for row in cluster.json("compare", run.id)["rows"]] == [2, 2]

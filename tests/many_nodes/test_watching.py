"""What a team sees of live jobs: in Prometheus, through Grafana's queries, and on MLflow's pages."""

import json
import os
import shutil
import subprocess

import pytest
import requests
from mlflow import MlflowClient
from playwright.sync_api import expect, sync_playwright

import raykiln
from raykiln.tracking.gauges import GAUGES
from support.cli import eventually
from support.stack import ROOT


def query(stack, expression):
    answer = requests.get(f"{stack.url(9090)}/api/v1/query", params={"query": expression}, timeout=30).json()
    assert answer["status"] == "success", answer
    return [float(each["value"][1]) for each in answer["data"]["result"]]


@pytest.fixture
def page(stack):
    flags = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--no-proxy-server"]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags)
        login = {"username": "jobs", "password": stack.secrets["MLFLOW_JOBS_PASSWORD"]}
        page = browser.new_page(viewport={"width": 1400, "height": 900}, http_credentials=login)
        page.set_default_timeout(90_000)
        expect.set_options(timeout=90_000)
        yield page
        if folder := os.environ.get("RAYKILN_TEST_KEEP"):
            page.screenshot(path=f"{folder}/last-page.png")
        browser.close()


def test_the_alert_rules_pass_their_own_tests():
    subprocess.run(["promtool", "test", "rules", "alerts.test.yml"], cwd=ROOT / "dashboards/prometheus", check=True)


def test_every_panel_finds_data_and_mlflow_shows_the_run(team, stack, llm_job, page):
    live = raykiln.submit(llm_job, {"name": "live", "train.steps": 10**6, "train.eval_every": 20, "train.log_every": 5})
    eventually(lambda: live.refresh().status == "running", seconds=400)
    waiting = raykiln.submit({"kind": "counter", "name": "next", "priority": 3})
    eventually(lambda: query(stack, f'ray_raykiln_objective{{run="{live.id}"}}'), seconds=400)
    eventually(lambda: query(stack, f'ray_raykiln_queued{{run="{waiting.id}"}} == 1'))
    assert "waiting for room for 1 worker" in team("ls").stdout

    for name in GAUGES:
        assert query(stack, f'ray_raykiln_{name}{{run="{live.id}"}}'), name
    [step], [loss] = (query(stack, f'ray_raykiln_{name}{{run="{live.id}"}}') for name in ("step", "loss"))
    assert 0 < step <= live.refresh().step
    assert loss in [pytest.approx(value) for _, value in live.metrics()["train/loss"]]
    boards = [json.loads(path.read_text()) for path in (ROOT / "dashboards/grafana/dashboards").glob("*.json")]
    targets = [target["expr"] for board in boards for panel in board["panels"] for target in panel["targets"]]
    assert len(boards) == 2 and len(targets) > 20
    assert [each for each in targets if not query(stack, each.replace("$run", live.id))] == []
    failed = "|".join(run.id for run in raykiln.list_runs() if run.status == "failed")  # In other tests.
    assert query(stack, f'ALERTS unless ALERTS{{alertname="RunFailed", run=~"{failed}"}}') == []
    [target, *_] = requests.get(f"{stack.url(9090)}/api/v1/targets", timeout=30).json()["data"]["activeTargets"]
    assert requests.get(target["scrapeUrl"], timeout=30).status_code == 401

    wanted = {f"system/{node.name}/cpu_utilization_percentage" for node in stack.workers}
    eventually(lambda: wanted <= set(MlflowClient(stack.url(5000)).get_run(live.refresh().mirror.run_id).data.metrics))
    live.stop()
    assert waiting.wait().status == "succeeded"
    page.goto(live.mlflow_url)
    expect(page.get_by_text(f"raykiln resume {live.id} --cluster team").first).to_be_attached()
    expect(page.get_by_text("train/loss").first).to_be_attached()
    expect(page.get_by_text("model.width", exact=True).first).to_be_attached()
    page.get_by_role("tab", name="Model metrics").click()
    for group in ("train", "val", "perf"):
        expect(page.get_by_test_id("experiment-view-compare-runs-section-header").get_by_text(group)).to_be_visible()
    page.get_by_role("tab", name="System metrics").click()
    expect(page.get_by_text(f"system/{stack.workers[0].name}").first).to_be_visible()


def test_mlflow_shows_a_sweep_with_its_trials(team, page):
    sweep = raykiln.tune({"kind": "counter", "name": "strides", "experiment": "sweeps"}, ["stride=grid(1,2)"])
    page.goto(sweep.mlflow_url)
    expect(page.get_by_text(f"raykiln compare {sweep.id} --cluster team").first).to_be_attached()
    page.get_by_role("link", name="strides-2").click()
    expect(page.get_by_text("stride=2").first).to_be_attached()
    expect(page.get_by_role("link", name="strides", exact=True)).to_be_visible()


def test_a_loss_that_is_not_finite_fires_its_alert(team, stack, llm_job):
    run = raykiln.submit(llm_job, {"name": "wild", "optimizer.lr": 1e30, "resources.workers": 1}).wait()
    assert "diverged" in run.reason
    eventually(lambda: query(stack, f'ALERTS{{alertname="LossNotFinite", alertstate="firing", run="{run.id}"}}'))

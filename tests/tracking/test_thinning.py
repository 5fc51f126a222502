"""What MLflow gets of a long run. Here a run counts as long after 200 points."""

import math
import random
import shutil

import pytest
from mlflow import MlflowClient

from raykiln.runs.folder import RunFolder
from raykiln.runs.journal import Entry
from raykiln.storage.store import Store
from raykiln.tracking import thinning
from raykiln.tracking.mirror import Mirror, sync_once
from raykiln.tracking.redone import RedoneSteps
from raykiln.tracking.thinning import Thinning
from support.runs import make_run
from support.tracked_runs import page_of

pytestmark = pytest.mark.timeout(300)


@pytest.fixture
def soon(monkeypatch):
    monkeypatch.setattr(thinning, "_WHOLE_POINTS", 200)
    monkeypatch.setattr(thinning, "_WINDOW_SHARE", 8)


def chosen_of(entries, ended=True):
    rule = Thinning(RedoneSteps(), chosen := [])
    for entry in entries:
        rule.read(entry, attempt=1)
    if ended:
        rule.close_windows()
    return lambda name: [(each.step, each.value) for each in chosen if each.name == name]


def history(uri, folder):
    points = MlflowClient(uri).get_metric_history(folder.mirror_state().run_id, "loss")
    return sorted((point.step, point.value) for point in points)


def test_a_long_metric_keeps_its_start_its_spikes_and_its_end_and_a_rare_one_is_whole():
    rng, odd = random.Random(0), {20_001: 99.0, 30_003: -99.0, 40_007: math.nan, 50_009: math.inf}
    points = chosen_of(
        Entry(step, step / 10, {"loss": odd.get(step, rng.random())} | ({"val": 1.0} if step % 10 == 0 else {}))
        for step in range(1, 60_002)
    )
    steps = [step for step, _ in points("loss")]
    assert steps == sorted(set(steps)) and len(steps) < 6500
    assert {*range(1, 5001), *odd, 60_001} <= set(steps)
    assert [step for step, _ in points("val")] == list(range(10, 60_001, 10))


def test_a_run_that_is_going_is_five_minutes_behind_at_most(soon):
    points = chosen_of((Entry(step, 10.0 * step, {"loss": 1.0}) for step in range(5000)), ended=False)
    assert 4999 - 30 <= points("loss")[-1][0] < 4999


def test_a_live_mirror_with_faults_and_a_resume_sends_what_one_sync_does(uri, proxy, tmp_path, soon):
    folder, rng = make_run(tmp_path / "runs", status="running"), random.Random(0)
    for attempt, steps in enumerate((range(1, 1500), range(1200, 2500)), start=1):
        mirror, journal = Mirror(folder, proxy.uri), folder.journal(attempt)
        for step in steps:
            journal.add(Entry(step, 1000.0 + step / 100, {"loss": rng.random()}))
            if step % 700 == 0:
                journal.flush()
                proxy.refuse = lambda request, step=step: 400 * (step == 700 and request.path.endswith("log-batch"))
                assert bool(sync_once(mirror, folder, folder.record())) == (step == 700)
        journal.flush()
        mirror.sync(folder.record().but(status="stopped"))
        assert history(uri, folder)[-1][0] == steps[-1]
    copy = RunFolder(Store(shutil.copytree(folder.store.root, tmp_path / "copy/run")))
    Mirror(copy, uri).sync(copy.record().but(status="stopped"))
    points = history(uri, folder)
    assert copy.mirror_state().run_id != folder.mirror_state().run_id and history(uri, copy) == points
    assert len(points) == len(dict(points)) < 300
    tags = page_of(uri, folder).data.tags
    assert tags["raykiln.thinned"].startswith("Thinned: loss. ") and "loss within steps" in tags["raykiln.redone"]


def test_a_short_run_is_not_called_thinned(uri, tmp_path, soon):
    with (folder := make_run(tmp_path, status="stopped")).journal(1) as journal:
        for step in range(200):
            journal.log(step, {"loss": 1})
    Mirror(folder, uri).sync(folder.record())
    assert len(history(uri, folder)) == 200 and "raykiln.thinned" not in page_of(uri, folder).data.tags

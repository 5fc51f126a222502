"""`psro` through the command line, Ray, RLlib and MLflow."""

import shutil
import subprocess
import sys
from pathlib import Path

import pandas
import pytest

import raykiln
from support.cli import eventually

pytestmark = pytest.mark.timeout(600)

ROOT = Path(__file__).parents[2]
STAG_HUNT = [ROOT / "jobs/psro/stag-hunt.yaml", "oracle.steps=12000"]


@pytest.fixture(scope="module")
def stag_hunt(cluster):
    return cluster.json("run", *STAG_HUNT)


def test_exploration_finds_the_stag_hunt_and_mlflow_shows_it(stag_hunt, mlflow_client):
    result, run_id = stag_hunt["result"], stag_hunt["mlflow"]["run_id"]
    assert result["welfare"] > 7 and result["nash_conv"] < 0.2 and result["strategies"][0][0] > 0.9
    assert [point.step for point in mlflow_client.get_metric_history(run_id, "nash_conv")] == list(range(7))
    assert {each.path for each in mlflow_client.list_artifacts(run_id, "pictures")} == {
        "pictures/payoffs",
        "pictures/mixtures",
    }


@pytest.mark.faults
def test_a_killed_env_runner_changes_nothing_and_neither_does_the_worker_count(cluster, stag_hunt):
    run = raykiln.submit(STAG_HUNT[0], [*STAG_HUNT[1:], "resources.workers=2"])
    eventually(lambda: run.refresh().step >= 2)
    cluster.kill_worker("MatchRunner")
    run.wait().raise_if_failed()
    assert len(run.record.attempts) == 2 and run.record.attempts[1].from_step >= 1
    assert run.result == stag_hunt["result"]


def test_an_export_plays_in_a_new_process_and_openspiel_agrees(cluster, here):
    job = cluster.job("kuhn", kind="psro", game={"name": "kuhn_poker"}, oracle={"name": "exact"}, iterations=10)
    run = here.json("run", job, "--local")
    assert run["result"]["nash_conv"] < 1e-6 and run["result"]["values"][0] == pytest.approx(-1 / 18)
    assert "policy.json" in here.json("export", run["id"], "kuhn")["files"]
    assert "not an empty folder" in here("export", run["id"], "kuhn", code=2).stderr
    # Holding the king against a bet, player 1 calls. With the jack, they fold.
    served = here.register(run["id"], "kuhn").predict(pandas.DataFrame({"seat": 1, "history": ["0 2 1", "2 0 1"]}))
    assert list(served) == [pytest.approx([0, 1]), pytest.approx([1, 0])]
    shutil.rmtree(run["dir"])
    script = (
        "import sys, pyspiel, raykiln; from open_spiel.python.algorithms.exploitability import nash_conv;"
        "print(nash_conv(pyspiel.load_game('kuhn_poker'), raykiln.load_model('kuhn')), 'torch' in sys.modules)"
    )
    regret, with_torch = subprocess.check_output([sys.executable, "-c", script], cwd=cluster.cwd, text=True).split()
    assert float(regret) < 1e-6 and with_torch == "False"


def test_sac_learns_the_users_own_environment_and_its_regret_is_called_a_bound(cluster, here, mlflow_client):
    shutil.copy(ROOT / "tests/support/zoo_games.py", cluster.cwd / "my_bids.py")
    job = cluster.job(
        "bids",
        kind="psro",
        game={"pettingzoo": "my_bids:Bids", "symmetric": True},
        iterations=1,
        oracle={"name": "sac", "steps": 6000, "batch": 300, "minibatch": 100},
        payoffs={"episodes": 100},
        regret={"episodes": 100},
    )
    run = here.json("run", job, "--local")
    assert run["result"]["welfare"] > 15.5  # Bidding 3, 2, 3 pays each 8, and random bids pay 6.
    assert run["result"]["nash_conv_is"] == "a lower bound"
    assert dict(here.json("metrics", run["id"])["nash_conv_lower_bound"])[0] == pytest.approx(4, abs=0.8)
    tracked = mlflow_client.get_run(here.json("sync", run["id"])["mlflow"]["run_id"])
    assert tracked.data.tags["result.nash_conv_is"] == "a lower bound"
    assert raykiln.load_model(run["id"]).player(0).act({"observation": 1, "action_mask": [1, 1, 0]}) in (1, 2)

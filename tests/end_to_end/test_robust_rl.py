"""`robust-rl` through the command line, Ray, RLlib and MLflow."""

import secrets
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import raykiln
from raykiln.api.verification import differences_between, short_version
from support.cli import eventually
from support.controlling import MDP_B, mdp_file
from support.leaks import files_that_hold

pytestmark = pytest.mark.timeout(600)


def test_model_based_beats_its_baseline_which_is_a_child_run(cluster, here, mlflow_client, monkeypatch):
    uncertainty, env = {"set": "contamination", "radius": 0.2}, mdp_file(cluster.cwd, MDP_B)
    monkeypatch.setenv("SECRET", mark := f"mark{secrets.token_hex(12)}")
    env |= {"secrets": ["SECRET"], "vars": {"PLAIN": (plain := f"plain{secrets.token_hex(12)}")}}
    run = cluster.json(
        "run",
        cluster.job("b", kind="robust-rl", env=env, uncertainty=uncertainty, baseline=True),
        "resources.workers=2",
    )
    result = run["result"]
    assert (result["robust_gain"], result["baseline_robust_gain"]) == pytest.approx((0.5390625, 0.4281843), abs=1e-6)
    assert (result["nominal_gain"], result["discount"], result["loss_bound_is"]) == (
        pytest.approx(8 / 11),
        0.998,
        "a guarantee",
    )
    child = here.json("status", result["baseline_run"])
    assert (child["parent"], child["status"], child["result"]["policy"]) == (run["id"], "succeeded", [1, 1, 1])
    parent_id = run["mlflow"]["run_id"]
    assert mlflow_client.get_run(child["mlflow"]["run_id"]).data.tags["mlflow.parentRunId"] == parent_id
    for name in ("perturbed/gain", "perturbed/baseline_gain"):
        assert len(mlflow_client.get_metric_history(parent_id, name)) == 5
    wider = "evaluation.perturb={radius: [0.6]}"
    fork = here.json("run", f"{run['dir']}/job.yaml", "--local", wider, "baseline=false", "--from", run["id"])["result"]
    assert (fork["policy"], fork["robust_gain"]) == (result["policy"], result["robust_gain"])
    assert fork["worst_case_at"] == {"radius": 0.6} and fork["worst_case_gain"] < result["worst_case_gain"]
    Path(env["mdp"]).unlink()
    assert list(here.register(run["id"], "controller").predict(np.arange(3))) == [0, 1, 1]
    exported = raykiln.export(run["id"], cluster.cwd / f"{run['id']}-export")
    assert raykiln.load_model(exported).evaluate()["robust_gain"] == result["robust_gain"]
    # The cluster's folder has the home, with the runs and MLflow, and the export.
    assert not files_that_hold(mark, cluster.cwd)
    assert not files_that_hold(plain, cluster.home / "mlflow", cluster.cwd / f"{run['id']}-export")
    assert files_that_hold(plain, run["dir"])


@pytest.mark.faults
def test_ppo_learns_the_users_environment_across_a_kill(cluster):
    shutil.copy(Path(__file__).parents[1] / "support/controlling.py", cluster.cwd / "my_tank.py")
    job = cluster.job(
        "tank",
        kind="robust-rl",
        env={"id": "my_tank:Tank", "failure_penalty": 5},
        uncertainty={"set": "double-sampling", "radius": 0.1},
        epsilon=0.2,
        learner={"name": "ppo", "steps": 16_000, "batch": 800, "minibatch": 200},
        evaluation={"perturb": {"leak": [0.1, 0.7]}, "steps": 200},
        checkpoint={"every": 1},
    )
    run = raykiln.submit(job)
    eventually(lambda: run.refresh().step >= 8)
    cluster.kill_worker("_Lead")
    result = run.wait().raise_if_failed().result
    resumed_at, rewards = run.record.attempts[1].from_step, dict(run.metrics()["train/reward_per_step"])
    assert list(rewards) == list(range(1, 21)) and resumed_at >= 7
    assert rewards[resumed_at + 1] > rewards[1] / 2  # The env runner has the restored weights at once.
    assert result["nominal_gain"] > rewards[1] / 3 > result["worst_case_gain"]  # No action makes up for that leak.
    assert result["worst_case_at"] == {"leak": 0.7}
    assert result["discount"] > 0.5 and result["loss_bound_is"] == "a diagnostic"
    script = "import sys, raykiln; print(raykiln.load_model(sys.argv[1]).evaluate()['robust_gain'])"
    scored = subprocess.check_output([sys.executable, "-c", script, raykiln.export(run, cluster.cwd / "tank")])
    assert float(scored) == pytest.approx(result["robust_gain"])
    assert raykiln.load_model(run).act([0.5])[0] > 0.2


@pytest.mark.faults
def test_ppo_on_two_workers_of_which_one_is_killed_follows_the_curve_of_one_process(cluster):
    pytest.importorskip("mujoco")
    small = {"env.episode_steps": 30, "learner.batch": 500, "evaluation": {"steps": 50, "episodes": 2, "burn_in": 0}}
    file = Path(__file__).parents[2] / "jobs/robust-rl/hopper.yaml"
    job = short_version(file, small | {"learner.steps": 4000}, "hopper")
    verified = raykiln.verify(job.job.values(), {"resources.workers": 2, "learner.steps": 4000})
    alone = raykiln.run(job.job.values(), local=True)
    assert verified.promised and verified.broken.record.attempts[1].from_step > 0
    assert verified.largest[1] == max(differences_between(verified.broken, alone).values()) == 0
    assert "train/tail_gain" in alone.metrics()

"""Jobs from a client outside a cluster whose nodes share no folder with it, or with each other."""

import re
import shutil
import sysconfig
from pathlib import Path

import pytest
from mlflow import MlflowClient

import raykiln
from support.cli import Cli, eventually
from support.controlling import MDP_B, mdp_file
from support.leaks import files_that_hold
from support.meshes import write_mixed_set
from support.package_index import behind_login, write_wheel


def hosts_in(log):
    return set(re.findall(r"ip=(10\.77\.0\.\d+)", log))


def test_doctor_finds_the_stack_healthy_and_says_what_a_wrong_profile_breaks(team, stack):
    healthy = team.json("doctor", "--cluster", "team")
    assert healthy["ok"]
    topics = {each["topic"] for each in healthy["findings"] if each["level"] == "ok"}
    assert topics == {"cluster", "versions", "packages", "devices", "storage", "tracking"}

    wrong = {"RAYKILN_CLUSTER": "", "RAYKILN_NODES_TRACKING_URI": "http://server:5000"}
    found = team.json("doctor", "--storage", team.cwd / "runs", env=wrong, code=1)["findings"]
    errors = {each["topic"]: each for each in found if each["level"] == "error"}
    assert errors.keys() == {"storage", "tracking"}
    assert "head, node1, node2" in errors["storage"]["message"] and "s3://" in errors["storage"]["fix"]
    assert "--allowed-hosts" in errors["tracking"]["fix"]


def test_a_wrong_token_address_or_ray_is_refused_with_the_fix(team, stack, llm_job, tmp_path):
    other = Cli(tmp_path / "home", tmp_path)
    (tmp_path / "token").write_text("another token")
    other("cluster", "add", "stale", "--address", stack.url(8265), "--token-file", "token")
    other("cluster", "add", "gone", "--address", "http://10.77.0.250:8265")
    (tmp_path / "ray-2.55.0.dist-info").mkdir()
    (tmp_path / "ray-2.55.0.dist-info/METADATA").write_text("Name: ray\nVersion: 2.55.0\n")
    before = len(raykiln.list_runs())
    assert "--token-file FILE" in other("submit", llm_job, "--cluster", "stale", code=2).stderr
    assert "cluster add gone --address" in other("submit", llm_job, "--cluster", "gone", code=2).stderr
    assert "ray==2.55.0" in team("submit", llm_job, env={"PYTHONPATH": str(tmp_path)}, code=2).stderr
    assert len(raykiln.list_runs()) == before


def test_one_mesh_is_sharded_across_both_nodes(team, stack):
    job = team.job("surrogate", **write_mixed_set(team.cwd / "meshes"))
    result = team("run", job, "resources.workers=2", "train.shards=2", "--cluster", "team")
    assert "Staging 9 of 9 data files" in result.stderr
    assert re.search(r"raykiln metrics \w+ --cluster team", result.stderr)
    run = raykiln.open_run("surrogate")
    assert hosts_in(run.logs()) >= {node.ip for node in stack.workers}
    # The shards' score is that of one process on the user's own files.
    scores = team.json("mesh", "eval", run.id, *(team.cwd / "meshes/val").iterdir(), "--cluster", "team")
    assert scores["rel_l2"] == pytest.approx(run.result["val_rel_l2"], abs=1e-4)


def test_each_node_installs_from_a_secret_index_and_one_that_cannot_ends_the_run(team, stack, tmp_path):
    write_wheel(tmp_path, "kiln_extra", "VALUE = 42")
    env = {"vars": {"PIP_TRUSTED_HOST": "10.77.0.1"}, "secrets": ["PIP_INDEX_URL"], "pip": ["kiln-extra"]}
    mark = "mark5b1e7c9d03a2f4e6"
    with behind_login(tmp_path, f"me:{mark}", "10.77.0.1") as host:
        job = team.job("private", kind="counter", env=env, imports="kiln_extra")
        result = team.json("run", job, env={"PIP_INDEX_URL": f"http://me:{mark}@{host}/simple"})["result"]
    assert (result["imported"], result["imported_by_worker"]) == (42, 42)
    assert all(next(node.disk.rglob("kiln_extra.py"), None) for node in stack.workers)
    assert not files_that_hold(mark, stack.head.disk, *(node.disk for node in stack.workers))

    on_the_head = stack.head.inside / write_wheel(stack.head.disk, "kiln_other", "").relative_to(stack.head.disk)
    error = team("run", team.job("lonely", kind="counter", env={"pip": [str(on_the_head)]}), code=2).stderr
    assert "env.pip: on another node than the head, pip failed" in error and "must be on every node" in error


def test_psro_solves_kuhn_poker(team):
    job = team.job("kuhn", kind="psro", game={"name": "kuhn_poker"}, oracle={"name": "exact"}, iterations=10)
    assert team.json("run", job)["result"]["values"][0] == pytest.approx(-1 / 18)


def test_a_child_run_reads_its_parents_staged_file(team):
    uncertainty = {"set": "contamination", "radius": 0.2}
    job = team.job("mdp", kind="robust-rl", env=mdp_file(team.cwd, MDP_B), uncertainty=uncertainty, baseline=True)
    result = team.json("run", job)["result"]
    assert (result["robust_gain"], result["baseline_robust_gain"]) == pytest.approx((0.5390625, 0.4281843), abs=1e-6)


def test_the_users_package_and_what_it_imports_reach_the_env_runners(team, stack):
    (package := team.cwd / "code/plant").mkdir(parents=True)
    shutil.copy(Path(__file__).parents[1] / "support/controlling.py", team.cwd / "code/tank_physics.py")
    (package / "__init__.py").touch()
    (package / "envs.py").write_text("import os\nfrom tank_physics import Tank\nprint('made on', os.uname()[1])\n")
    job = team.job(
        "tank",
        kind="robust-rl",
        resources={"workers": 2},
        env={"id": "code/plant/envs.py:Tank"},
        uncertainty={"set": "double-sampling", "radius": 0.1},
        epsilon=0.2,
        learner={"name": "ppo", "steps": 1600, "batch": 800, "minibatch": 200},
        evaluation={"steps": 50},
    )
    assert team.json("run", job, env={"PYTHONPATH": str(package.parent)})["step"] == 2
    runners = re.findall(r"SystemRunner.* made on (\w+)", raykiln.open_run("tank").logs())
    assert sorted(runners) == [node.name for node in stack.workers]


def test_a_node_without_an_extra_is_named(team, stack):
    packages, layer = sysconfig.get_path("purelib"), stack.network.root / "layer"
    prepare = (
        f"mkdir -p {layer}; mount -t tmpfs none {layer}; mkdir {layer}/upper {layer}/work;"
        f"mknod {layer}/upper/pyvista c 0 0;"
        f"mount -t overlay none -o lowerdir={packages},upperdir={layer}/upper,workdir={layer}/work {packages}"
    )
    bare = stack.add_worker("bare", prepare)
    try:
        stack.wait_for_nodes(4)
        error = team("run", team.job("lacking", **write_mixed_set(team.cwd / "meshes")), code=2).stderr
    finally:
        bare.kill()
    assert "needs pyvista, missing on bare" in error and "PATH[mesh]" in error
    stack.wait_until_gone(bare)


def test_an_llm_run_that_loses_a_node_ends_on_the_same_curve(team, stack, llm_job):
    whole = raykiln.run(llm_job)
    assert whole.record.attempts[0].placement.workers == 2
    assert "staged" not in whole.logs()

    notices = []
    run = raykiln.submit(llm_job, {"name": "cut"}, notify=notices.append)
    assert not any("Staging" in each for each in notices)
    eventually(lambda: run.refresh().step >= 30, seconds=400)
    lost = stack.workers.pop()
    lost.kill()
    run.wait().raise_if_failed()

    first, second = run.record.attempts
    assert (first.placement.workers, first.outcome, second.placement.workers) == (2, "a node left", 1)
    assert 20 <= second.from_step < 150
    assert dict(run.metrics()["train/loss"]) == pytest.approx(dict(whole.metrics()["train/loss"]), abs=1e-4)
    history = MlflowClient(stack.url(5000)).get_metric_history(run.mirror.run_id, "train/loss")
    assert sorted(point.step for point in history) == list(range(1, 151))
    assert "model.safetensors" in team.json("export", run.id, "exported")["files"]
    stack.wait_until_gone(lost)
    stack.workers.append(stack.add_worker("node3"))
    stack.wait_for_nodes(3)

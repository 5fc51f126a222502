"""The queue on a full cluster, and on one that scales."""

import itertools
import json
import random
import secrets
from concurrent.futures import ThreadPoolExecutor

from ray.autoscaler._private.fake_multi_node.node_provider import FAKE_HEAD_NODE_ID, FakeMultiNodeProvider

import raykiln
from support.cli import PLUGIN, eventually
from support.hosts import Host


def test_twenty_jobs_submitted_at_once_to_two_cpus_finish_in_priority_order(team):
    def submit(**settings):
        return raykiln.submit({"kind": "counter", "resources": {"workers": 2}, **settings})

    first = submit(steps=10**6, pause=0.2)
    eventually(lambda: first.refresh().step)
    with ThreadPoolExecutor(20) as pool:
        priorities = random.Random(0).choices(range(-3, 7), k=20)
        runs = list(pool.map(lambda priority: (priority, submit(priority=priority)), priorities))
    # The room is free before the drivers are up, so the order in which they start must not count.
    first.stop(wait=False)
    assert [run.wait().status for _, run in runs] == ["succeeded"] * 20

    queue = [run for _, run in sorted(runs, key=lambda each: (-each[0], each[1].record.created_at))]
    attempts = [run.record.attempts[-1] for run in queue]
    assert sorted(range(20), key=lambda place: attempts[place].started_at) == list(range(20))
    assert all(one.ended_at <= following.started_at for one, following in itertools.pairwise(attempts))


def test_a_waiting_job_gets_its_nodes_from_the_autoscaler(network):
    """Ray's own autoscaler, with the provider that starts its nodes on the same machine."""
    host = Host(network, "scaling")
    types = {
        "ray.head.default": {"resources": {"CPU": 0}, "node_config": {}, "max_workers": 0},
        "small": {"resources": {"CPU": 1, "object_store_memory": 80 << 20}, "node_config": {}, "max_workers": 3},
    }
    # By its own name the provider needs a file that Ray's wheel lacks.
    provider = {"type": "external", "module": f"{FakeMultiNodeProvider.__module__}.FakeMultiNodeProvider"}
    provider |= {"use_node_id_as_ip": True, "disable_node_updaters": True}
    provider |= {"disable_launch_config_check": True, "launch_multiple": True}
    config = {"cluster_name": "scaling", "max_workers": 3, "provider": provider, "available_node_types": types}
    config |= {"head_node_type": "ray.head.default", "auth": {}, "idle_timeout_minutes": 5, "upscaling_speed": 1.0}
    config |= {f"{each}_commands": [] for each in ("initialization", "setup", "head_setup", "worker_setup")}
    config |= {"head_start_ray_commands": [], "worker_start_ray_commands": [], "file_mounts": {}}
    config |= {"cluster_synced_files": []}
    (host.disk / "scaling.json").write_text(json.dumps(config))
    (host.disk / "job.yaml").write_text("kind: counter\nresources: {workers: 2}\n")
    env = {"RAY_AUTH_TOKEN": secrets.token_hex(16), "PYTHONPATH": str(PLUGIN), "RAY_ADDRESS": "http://127.0.0.1:8265"}
    scaling = {"RAY_FAKE_CLUSTER": "1", "RAY_enable_autoscaler_v2": "1"}
    scaling |= dict.fromkeys(("RAY_CLOUD_INSTANCE_ID", "RAY_OVERRIDE_NODE_ID_FOR_TESTING"), FAKE_HEAD_NODE_ID)
    scaling |= {"RAY_NODE_TYPE_NAME": "ray.head.default"}
    try:
        words = ["raykiln", "node", "head", "--cpus", "0", "--", "--autoscaling-config=scaling.json"]
        host.start("head", *words, env=env | scaling)
        host.run("raykiln", "node", "wait", 1, env=env)

        def raykiln_(*words):
            return host.run("raykiln", *words, env=env)

        def status(run):
            return json.loads(raykiln_("status", run, "--json").stdout)

        raykiln_("submit", "job.yaml", "resources.workers=4", "priority=9", "--id", "too-large")
        eventually(lambda: "the autoscaler has been asked" in status("too-large")["reason"])
        result = raykiln_("run", "job.yaml")
        assert "room for 2 workers with 1 CPU each (the autoscaler has been asked" in result.stderr
        assert "No GPU node is up" in result.stderr
        raykiln_("node", "wait", 3, "--timeout", 5)
        assert host.run("raykiln", "node", "wait", 4, "--timeout", 2, env=env, check=False).returncode

        # It has to occupy its CPUs, as training does, or Ray would meet the demand for more with those.
        endless = ["steps=100000", "pause=0.2", "on_workers=true"]
        raykiln_("submit", "job.yaml", "resources.workers=[1,6]", *endless, "--id", "grows")
        eventually(lambda: sum(bool(each["placement"]) for each in status("grows")["history"]) > 1, seconds=150)
        assert [each["placement"]["workers"] for each in status("grows")["history"]] == [2, 3]
        assert status("too-large")["status"] == "queued"
    finally:
        host.kill()

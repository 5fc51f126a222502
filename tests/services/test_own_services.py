"""Tests that start clusters of their own."""

import contextlib
import ipaddress
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import requests

import raykiln
from raykiln.cluster.jobs_client import JobsClient
from raykiln.offline import LOOPBACK, SWITCHES
from raykiln.services.embedded import Embedded
from raykiln.services.processes import Service, end_services, free_ports
from support.cli import eventually
from support.faults import at_step
from support.nodes import kill_all, service

pytestmark = pytest.mark.timeout(500)


@pytest.fixture
def ports():
    return free_ports(dict.fromkeys(["gcs", "dashboard", "client"], 0))


@pytest.fixture
def plain_ray(tmp_path, ports):
    with plain_head(tmp_path, ports):
        yield f"http://127.0.0.1:{ports['dashboard']}", f"127.0.0.1:{ports['gcs']}"


@contextlib.contextmanager
def plain_head(tmp_path, ports):
    """From plain `ray start`, with a PATH that does not lead to the Python that runs it."""
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    env = {**SWITCHES, **LOOPBACK, "HOME": str(tmp_path), "PATH": os.defpath}
    env |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": "the-right-token"}
    temp = subprocess.check_output(["mktemp", "-d", "-p", "/tmp"], text=True).strip()
    command = [str(Path(sys.executable).with_name("ray")), "start", "--head", "--block", "--num-cpus=2"]
    command += ["--node-ip-address=127.0.0.1", '--resources={"TPU": 0}', f"--temp-dir={temp}", f"--port={ports['gcs']}"]
    command += [f"--dashboard-port={ports['dashboard']}", f"--ray-client-server-port={ports['client']}"]
    command += ["--dashboard-agent-listen-port=0", "--min-worker-port=0", "--max-worker-port=0"]
    head = Service.spawn(command, env, tmp_path, tmp_path / "ray.log", mark=temp)
    try:
        eventually(lambda: "Ray runtime started" in (tmp_path / "ray.log").read_text())
        yield head
    finally:
        end_services([head])
        shutil.rmtree(temp, ignore_errors=True)


@pytest.mark.faults
def test_a_plain_cluster_runs_shipped_code_and_survives_down(cli, plain_ray):
    dashboard, gcs = plain_ray
    token, job = {"RAY_AUTH_TOKEN": "the-right-token"}, cli.job("plain", kind="counter", steps=20, pause=0.1)
    assert "refused the token" in cli("submit", job, "--address", dashboard, code=2, env={"RAY_AUTH_TOKEN": "x"}).stderr
    too_many = cli("submit", job, "resources.workers=3", "--address", gcs, code=2, env=token)
    assert "can never run on a cluster of 2 CPUs" in too_many.stderr

    run_id = cli("submit", job, "--address", dashboard, env=token).stdout.strip()
    run = cli.json("wait", run_id, env=token)
    assert (run["result"], run["mlflow"]["error"]) == ({"count": 20}, None)

    # The embedded services come up beside it, and go down with a run on them.
    addresses = cli.json("up")
    endless = raykiln.open_run(cli("submit", job, "steps=100000").stdout.strip())
    eventually(lambda: endless.refresh().step)
    services = json.loads((cli.home / "services/state.json").read_text())["services"].values()
    own = {process for service in services for process in Service(**service).members()}
    assert cli.json("down") == {"services": ["ray", "mlflow"], "runs": [endless.id]}
    assert len(own) > 10
    assert not [process for process in own if process.is_running() and process.status() != psutil.STATUS_ZOMBIE]
    assert (endless.refresh().status, endless.folder.checkpoints.newest_whole().step) == ("stopped", endless.step)
    assert len(JobsClient(dashboard, "the-right-token").nodes()) == 1

    page = cli.json("ui", run_id)
    assert (page["tracking_uri"], page["mlflow_url"]) == (addresses["tracking_uri"], run["mlflow"]["url"])
    assert requests.get(page["mlflow_url"], timeout=10).ok


@pytest.mark.faults
def test_node_queue_takes_up_the_jobs_of_a_plain_head_that_was_started_again(cli, tmp_path, ports, monkeypatch):
    monkeypatch.setenv("RAY_AUTH_TOKEN", "the-right-token")
    address = ["--address", f"http://127.0.0.1:{ports['dashboard']}"]
    job = cli.job("plain", kind="counter", resources={"workers": 2}, pause=0.1, checkpoint={"every": 5})
    with plain_head(tmp_path, ports) as head:
        first = at_step(raykiln.open_run(cli("submit", job, "steps=100000", *address).stdout.strip()), 10)
        following = raykiln.open_run(cli("submit", job, *address).stdout.strip())
        kill_all(head)
    with plain_head(tmp_path, ports):
        assert "raykiln-queue-1" in cli("node", "queue", *address).stderr
        at_step(first, first.refresh().step + 5, attempt=2).stop()
        assert following.wait().status == "succeeded"
    assert first.record.attempts[1].from_step >= 5


@pytest.mark.faults
def test_a_head_that_went_down_says_why_and_its_log_is_kept(cli):
    client = cli.start("run", cli.job("cut", kind="counter", steps=100_000, pause=0.1, retries=0))
    eventually(lambda: [run for run in raykiln.list_runs() if run.step])
    next(each for each in service(cli, "ray").members() if each.name() == "raylet").kill()
    cause = "went down: its raylet was killed"
    assert cause in client.communicate()[1] and not Embedded().running("mlflow")
    assert cause in cli("status", "cut").stderr
    assert cause in (said := cli("up").stderr) and "ray.log.1" in said
    assert "The end of raylet.out" in (cli.home / "services/ray.log.1").read_text()


@pytest.mark.faults
def test_a_command_that_follows_a_run_starts_its_fallen_head_again(cli):
    client = cli.start("run", cli.job("back", kind="counter", steps=100, pause=0.1, checkpoint={"every": 5}), "--json")
    eventually(lambda: [run for run in raykiln.list_runs() if run.step > 5])
    next(each for each in service(cli, "ray").members() if each.name() == "raylet").kill()
    printed, said = client.communicate()
    assert (json.loads(printed)["status"], json.loads(printed)["attempts"]) == ("succeeded", 2)
    assert "went down: its raylet was killed" in said and not Embedded().running("ray")


def test_down_spares_a_process_that_has_taken_a_recorded_id(tmp_path):
    stranger = Service.spawn(["sleep", "60"], {"PATH": os.defpath}, tmp_path, tmp_path / "log", mark=str(tmp_path))
    end_services([Service(stranger.pid, stranger.start - 5, stranger.machine, mark="another")])
    assert stranger.alive()
    end_services([stranger])
    assert not stranger.alive()


def test_a_run_contacts_only_loopback_and_leaves_nothing_behind(tmp_path):
    isolate = ["unshare", "--net"] if os.geteuid() == 0 else ["unshare", "--net", "--map-root-user"]
    if not all(map(shutil.which, ("unshare", "ip", "strace"))) or subprocess.run([*isolate, "true"]).returncode:
        pytest.skip("needs strace, ip and the right to make a network namespace")
    # The user's environment: none of the switches, and none of the variables that mute MLflow in tests.
    env = {"PATH": os.environ["PATH"], "HOME": str(tmp_path), "RAYKILN_HOME": str(tmp_path / "home")}
    # What another `ray start` on this machine leaves. The namespace has no route to it.
    env["RAY_TMPDIR"] = str(tmp_path)
    (tmp_path / "ray").mkdir()
    (tmp_path / "ray/ray_current_cluster").write_text("192.0.2.1:6379")
    (tmp_path / "job.yaml").write_text(raykiln.init("llm.pretrain"))
    program = Path(sys.executable).with_name("raykiln")
    script = 'ip link set lo up && exec strace -f --seccomp-bpf -qq -e trace=connect -e signal=none -o trace "$@"'
    words = [program, "run", "job.yaml", "train.steps=3", "data.files=stdlib:a*.py", "--json"]
    # strace ends only once every process that `run` started has.
    result = subprocess.run([*isolate, "sh", "-c", script, "sh", *words], env=env, cwd=tmp_path, stdout=-1, timeout=450)
    run = json.loads(result.stdout)
    assert (result.returncode, run["status"], run["mlflow"]["error"]) == (0, "succeeded", None)

    trace = (tmp_path / "trace").read_text()
    contacts = set(re.findall(r'port=htons\((\d+)\).*?(?:inet_addr\(|inet_pton\(AF_INET6, )"([^"]+)"', trace))
    assert len(contacts) > 5
    outside = {(ip, port) for port, ip in contacts if not ipaddress.ip_address(ip.removeprefix("::ffff:")).is_loopback}
    assert not outside
    assert "53" not in {port for port, _ in contacts}, "a name was looked up"

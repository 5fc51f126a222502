"""More nodes for the embedded head, each a real raylet on loopback."""

import contextlib
import json
import os
import signal
import subprocess
import sys

import psutil
import pytest
import requests

from raykiln.offline import LOOPBACK, SWITCHES
from raykiln.runs.lease import process_start
from raykiln.services.embedded import Embedded
from raykiln.services.processes import Service, end_services
from support.cli import eventually

# `ray start --address` refuses to join a head that is bound to loopback.
_JOIN = """
import sys, time
from ray._private.node import Node
from ray._private.parameter import RayParams
ports = dict.fromkeys(["node_manager_port", "min_worker_port", "max_worker_port", "dashboard_agent_listen_port"], 0)
sizes = {"num_cpus": 1, "num_gpus": 0, "resources": {"TPU": 0}, "object_store_memory": 80 << 20}
params = RayParams(gcs_address=sys.argv[1], node_ip_address="127.0.0.1", include_log_monitor=False, **ports, **sizes)
print("joined as", Node(params, head=False).node_id, flush=True)
time.sleep(1000)
"""


def list_actors():
    """The embedded cluster's, living and dead."""
    jobs = Embedded().jobs()
    headers = {"Authorization": f"Bearer {jobs.token}"}
    answer = requests.get(f"{jobs.address}/api/v0/actors?limit=1000", headers=headers, timeout=30)
    return answer.json()["data"]["result"]["result"]


def can_mount():
    return subprocess.run(["unshare", "--mount", "true"], capture_output=True).returncode == 0


class ExtraNode:
    def __init__(self, cluster, folder, hidden=None):
        """`hidden` is a folder that this node does not share: it has an empty one there."""
        self._gcs = f"127.0.0.1:{json.loads((cluster.home / 'services/state.json').read_text())['ports']['gcs']}"
        self._env = {**os.environ, **SWITCHES, **LOOPBACK, "HOME": str(cluster.home / "services/ray"), "PYTHONPATH": ""}
        self._env |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN_PATH": str(Embedded().token_path)}
        command, log = [sys.executable, "-c", _JOIN, self._gcs], folder / "node.log"
        if hidden and not can_mount():
            pytest.skip("needs the right to make a mount namespace")
        if hidden:
            command = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"', hidden, *command]
        self._service = Service.spawn(command, self._env, folder, log, str(folder))
        eventually(lambda: "joined as" in log.read_text() or not self._service.alive())
        self.id = log.read_text().split("joined as")[1].split()[0]

    def workers(self):
        found = []
        for process in self._service.members():
            with contextlib.suppress(psutil.Error):
                found += [process] if "".join(process.cmdline()[:1]).startswith("ray::") else []
        return found

    def give_notice(self):
        words = ["--address", self._gcs, "--node-id", self.id, "--reason", "DRAIN_NODE_REASON_PREEMPTION"]
        words += ["--reason-message", "spot", "--deadline-remaining-seconds", "120"]
        subprocess.run([sys.executable, "-m", "ray.scripts.scripts", "drain-node", *words], env=self._env, check=True)

    def kill(self):
        kill_all(self._service)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        end_services([self._service])
        eventually(lambda: len(Embedded().jobs().nodes()) == 1)


def service(cluster, name):
    return Service(**json.loads((cluster.home / "services/state.json").read_text())["services"][name])


def kill_all(service):
    """As a power cut would: no process gets to see another one go."""
    members = service.members()
    for sent in (signal.SIGSTOP, signal.SIGKILL):
        for process in members:
            with contextlib.suppress(psutil.Error):
                process.send_signal(sent)
    eventually(lambda: all(process_start(process.pid) is None for process in members))

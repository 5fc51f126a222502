"""The wait for an embedded service, with small processes in place of Ray and MLflow."""

import contextlib
import os
import shutil
import sys
import threading

import psutil
import pytest

from raykiln.cluster.waiting import PATIENCE_VARIABLE, Activity, Paused, Slow
from raykiln.errors import ServiceError
from raykiln.services.embedded import Embedded
from raykiln.services.node import head_start, with_agent_ports
from raykiln.services.processes import Service, end_services
from raykiln.tracking.server import NoAnswer, Server, try_reading
from support.cli import eventually
from support.mock_servers import serving

_ANSWER = """
from http.server import *
class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.wfile.write(b"HTTP/1.0 200 OK\\r\\n\\r\\n")
HTTPServer(("127.0.0.1", int(sys.argv[1])), Handler).serve_forever()
"""


@pytest.fixture
def start(monkeypatch):
    """Start this code as the service. It returns what was said, and the options and variables that were meant."""
    real, meant = Service.spawn, {}

    def start(code, name="mlflow", patience=0.3):
        def spawn(command, env, *others):
            meant.update(dict(word.partition("=")[::2] for word in command), **env)
            program = f"import os, signal, subprocess, sys, time\n{code}"
            return real([sys.executable, "-Sc", program, meant["--port"]], env, *others)

        monkeypatch.setattr(Service, "spawn", spawn)
        monkeypatch.setenv(PATIENCE_VARIABLE, str(patience))
        Embedded().start([name], keep=False, notify=start.said.append)

    start.said, start.meant = [], meant
    yield start
    Embedded().stop()


@pytest.mark.faults
def test_a_service_whose_log_grows_is_waited_for_beyond_the_patience(start):
    start(f"for _ in range(50):\n print('migrating', flush=True); time.sleep(0.02)\n{_ANSWER}", patience=0.6)
    assert Embedded().running("mlflow")
    assert start.said[1].startswith("Waiting for the embedded MLflow to answer") and "0.6 s without" in start.said[1]


def test_a_service_that_does_nothing_is_given_up_and_ended(start):
    with pytest.raises(Slow, match=r"after 0.3 s without progress.*mlflow.log"):
        start("time.sleep(100)")
    assert not Embedded().running("mlflow")


def test_a_service_that_is_paused_is_named_as_that(start):
    with pytest.raises(Paused, match="kill -CONT"):
        start("os.kill(os.getpid(), signal.SIGSTOP)")


def test_a_head_whose_raylet_died_fails_at_once_and_was_given_its_agents_ports(start, tmp_path, monkeypatch):
    (raylet := tmp_path / "raylet").symlink_to(shutil.which("false"))
    monkeypatch.setenv("RAY_DASHBOARD_STARTUP_TIMEOUT_S", "7")
    with pytest.raises(ServiceError, match="did not start: its raylet ended"):
        start(f"child = subprocess.Popen({str(raylet)!r}); time.sleep(500)", "ray", patience=300)
    named = ["--port", "--dashboard-port", "--dashboard-agent-listen-port", "--dashboard-agent-grpc-port"]
    ports = {int(start.meant[each]) for each in [*named, "--metrics-export-port", "--runtime-env-agent-port"]}
    assert len(ports - {0}) == 6
    assert start.meant["RAY_DASHBOARD_STARTUP_TIMEOUT_S"] == "7"
    assert start.meant["RAY_worker_register_timeout_seconds"] == "600"


def test_a_node_gets_the_limits_and_agent_ports_outside_its_workers_range():
    given = ["--min-worker-port=20000", "--max-worker-port", "30000", "--metrics-export-port=8080"]
    start = head_start("127.0.0.1", 0, "127.0.0.1", 0, with_agent_ports(given))
    shutil.rmtree(start.folder)
    options = dict(word.partition("=")[::2] for word in start.command)
    assert options["--metrics-export-port"] == "8080" and start.env["RAY_raylet_start_wait_time_s"] == "600"
    assert int(options["--runtime-env-agent-port"]) > 30000 and int(options["--dashboard-agent-listen-port"]) > 30000


def test_a_process_that_computes_makes_progress_and_one_that_sleeps_does_not(tmp_path):
    code = "import os, time\nwhile not os.path.exists('rest'): pass\ntime.sleep(100)"
    service = Service.spawn([sys.executable, "-Sc", code], {}, tmp_path, tmp_path / "log", str(tmp_path))
    try:
        activity = Activity(service.own_processes)
        assert eventually(activity.advanced)
        (tmp_path / "rest").touch()
        assert eventually(lambda: not activity.advanced()) and activity.alive()
    finally:
        end_services([service])


def test_a_heads_jobs_are_no_part_of_it_and_its_agents_are(tmp_path):
    (tmp_path / "raylet").symlink_to(shutil.which("bash"))
    script = "./raylet -c '(exec -a ray::DashboardAgent sleep 100) & (exec -a ray::Worker sleep 100) & wait' & wait"
    service = Service.spawn(["bash", "-c", script], {"PATH": os.defpath}, tmp_path, tmp_path / "log", str(tmp_path))

    def titles(processes):
        with contextlib.suppress(psutil.Error):
            return {"".join(each.cmdline()[:1]) for each in processes}
        return set()

    try:
        eventually(lambda: {"ray::Worker", "ray::DashboardAgent"} <= titles(service.members()))
        assert titles(service.own_processes()) == {"bash", "./raylet", "ray::DashboardAgent"}
    finally:
        end_services([service])


@pytest.mark.faults
def test_a_slow_mlflow_and_one_that_hangs_up_have_their_own_advice(monkeypatch):
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_TIMEOUT", "1")
    over = threading.Event()
    with serving(lambda request: over.wait() and None) as server:
        slow = try_reading(Server(server.url))
        over.set()
        hung_up = try_reading(Server(server.url))
    assert isinstance(slow, NoAnswer) and "too slow" in slow.cause and "MLFLOW_HTTP_REQUEST_TIMEOUT" in slow.fix
    assert "closed the connection" in hung_up.cause and "tunnel" in hung_up.fix

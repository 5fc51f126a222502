"""Each way in which a call fails, and the wait for a slow head, against mocks on loopback."""

import errno
import json
import os
import socket
import subprocess
import sys
import threading

import psutil
import pytest

from raykiln.cluster import failures, jobs_client
from raykiln.cluster.jobs_client import JobEnvironment, JobsClient, Unreachable, dashboard_url
from raykiln.cluster.waiting import PATIENCE_VARIABLE, Activity, Paused, Slow, Wait
from raykiln.errors import InputError, ServiceError
from support.cli import eventually
from support.mock_servers import serving

VERSIONS = (200, {"data": {"rayVersion": "2.61.0", "pythonVersion": "3.11.2"}})
ENVIRONMENT = JobEnvironment("gcs://code.zip", [], {}, {})


@pytest.fixture(autouse=True)
def a_new_process(monkeypatch):
    monkeypatch.setattr(jobs_client, "_answered", set())
    monkeypatch.setenv(PATIENCE_VARIABLE, "3")
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


@pytest.fixture
def closed_port():
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield held.getsockname()[1]


def fails(url, kind, words):
    with pytest.raises(kind, match=words) as caught:
        JobsClient(url, "token").versions()
    assert type(caught.value) is kind
    return caught.value


@pytest.mark.parametrize(
    ("answer", "kind", "words"),
    [
        (None, failures.HungUp, "closed it with no answer. If that is a tunnel"),
        (b"SSH-2.0-OpenSSH_9.2\r\n", failures.NotRay, "Check the port"),
        (b"\0\0\x06\x04\0\0\0\0\0", failures.NotHttp, "Check the port"),
        ((200, "<html>"), failures.NotRay, "Check the port"),
        ((404, ""), failures.NotRay, "Check the port"),
        ((401, ""), failures.TokenRefused, "refused the token"),
        ((407, ""), failures.ProxyFailed, "wants a login"),
        ((502, ""), failures.GatewayFailed, r"does not reach Ray \(502\)"),
        ((503, ""), failures.GatewayFailed, r"does not reach Ray \(503\)"),
        ((500, "Traceback\nKeyError: 'x'"), ServiceError, "answered 500: KeyError"),
    ],
)
def test_a_wrong_answer_at_a_new_address_fails_at_the_first_try_with_its_own_advice(answer, kind, words):
    with serving(lambda request: answer) as server:
        fails(server.url, kind, words)
    assert len(server.seen) == 1


def test_a_closed_port_is_refused_and_no_password_is_shown(closed_port):
    error = fails(f"http://me:hunter2@127.0.0.1:{closed_port}", failures.Refused, "connection was refused")
    assert isinstance(error, Unreachable) and "hunter2" not in str(error)
    with pytest.raises(failures.Refused):
        dashboard_url(f"127.0.0.1:{closed_port}")


@pytest.mark.parametrize(
    ("raised", "kind", "words"),
    [
        (socket.gaierror(socket.EAI_NONAME, "unknown"), failures.NameNotFound, "host name was not found"),
        (OSError(errno.EHOSTUNREACH, "no route"), failures.NoRoute, "firewall"),
        (TimeoutError("timed out"), failures.NoRoute, "firewall"),
    ],
)
def test_a_machine_that_is_not_there_is_unreachable(monkeypatch, closed_port, raised, kind, words):
    def fail(*arguments, **options):
        raise raised

    monkeypatch.setattr(socket, "getaddrinfo", fail)
    assert isinstance(fails(f"http://127.0.0.1:{closed_port}", kind, words), Unreachable)
    with pytest.raises(kind, match=words):
        dashboard_url(f"127.0.0.1:{closed_port}")


def test_tls_to_a_plain_port_and_a_dead_proxy_are_not_a_dead_cluster(monkeypatch, closed_port):
    with socket.create_server(("127.0.0.1", 0)) as plain:

        def answer():
            with plain.accept()[0] as link:
                link.recv(4096)
                link.sendall(b"HTTP/1.1 400 Bad Request\r\n\r\n")

        threading.Thread(target=answer, daemon=True).start()
        tls = fails(f"https://127.0.0.1:{plain.getsockname()[1]}", failures.TlsFailed, "REQUESTS_CA_BUNDLE")
    monkeypatch.setattr(jobs_client, "is_loopback", lambda host: False)
    monkeypatch.setenv("HTTP_PROXY", f"http://127.0.0.1:{closed_port}")
    proxy = fails(f"http://127.0.0.1:{closed_port}", failures.ProxyFailed, "NO_PROXY")
    assert not isinstance(tls, Unreachable) and not isinstance(proxy, Unreachable)


def test_a_poll_of_a_silent_head_makes_one_try_and_is_slow_not_unreachable():
    over = threading.Event()
    with serving(lambda request: over.wait() and None) as server:
        with pytest.raises(Slow, match="accepts connections") as caught:
            JobsClient(server.url, None).job("one", seconds=0.1)
        assert eventually(lambda: server.seen) == [("GET", "/api/jobs/one")]
        over.set()
    assert not isinstance(caught.value, Unreachable)


def test_a_head_that_accepts_connections_is_waited_for_beyond_the_patience(monkeypatch, caplog):
    monkeypatch.setenv(PATIENCE_VARIABLE, "0.4")
    over = threading.Event()
    with serving(lambda request: VERSIONS if len(server.seen) > 2 else over.wait() and None) as server:
        assert JobsClient(server.url, None).versions()["ray"] == "2.61.0"
        over.set()
    assert f"Waiting for Ray at {server.url} to answer" in caplog.text


@pytest.mark.faults
def test_a_head_that_never_answers_is_given_up_at_the_stated_limit(monkeypatch):
    monkeypatch.setenv(PATIENCE_VARIABLE, "0.05")
    over = threading.Event()
    with serving(lambda request: over.wait() and None) as server:
        fails(server.url, Slow, f"Gave up waiting for Ray at .* raise {PATIENCE_VARIABLE}")
        over.set()


def test_a_gateway_that_keeps_timing_out_is_named(monkeypatch):
    monkeypatch.setenv(PATIENCE_VARIABLE, "0.3")
    with serving(lambda request: (504, "")) as server:
        fails(server.url, failures.GatewayTimedOut, "raise the gateway's time-out")


class Head:
    """It takes each id once, as Ray does. Its answers to the first submissions are replaced."""

    def __init__(self, *replacements, starts):
        self.replacements, self.starts, self.started = list(replacements), starts, []

    def __call__(self, request):
        if request.command == "PUT":
            return 200, ""
        if request.command == "GET":
            return (200, {}) if request.path.rpartition("/")[2] in self.started else (404, "")
        if self.replacements and not self.starts:
            return self.replacements.pop()
        if (job_id := json.loads(request.body)["submission_id"]) in self.started:
            return 500, f"ValueError: Job with submission_id {job_id} already exists."
        self.started.append(job_id)
        return self.replacements.pop() if self.replacements else (200, {})


@pytest.mark.parametrize(
    ("first", "starts"),
    [(None, True), ((504, ""), True), ((502, ""), False), ((500, "No available agent to submit job"), False)],
)
def test_a_submission_that_is_sent_again_starts_the_job_once(first, starts):
    with serving(head := Head(first, starts=starts)) as server:
        JobsClient(server.url, None).submit("one", "true", ENVIRONMENT, {})
        assert head.started == ["one"] and server.seen.count(("POST", "/api/jobs/")) == 2
        with pytest.raises(ServiceError, match="already exists"):
            JobsClient(server.url, None).submit("one", "true", ENVIRONMENT, {})


_SERVE = """
from http.server import *
class Handler(BaseHTTPRequestHandler):
    def do_PUT(self):
        size = str(len(self.rfile.read(int(self.headers["content-length"])))).encode()
        self.wfile.write(b"HTTP/1.0 200 OK\\r\\n\\r\\n" + size)
server = HTTPServer(("127.0.0.1", 0), Handler)
print(server.server_port, flush=True)
server.serve_forever()
"""


@pytest.fixture
def paused():
    """A client of a stopped process on this machine, and that process."""
    with subprocess.Popen([sys.executable, "-Sc", _SERVE], stdout=-1, stderr=subprocess.DEVNULL, text=True) as server:
        url, process = f"http://127.0.0.1:{int(server.stdout.readline())}", psutil.Process(server.pid)
        process.suspend()
        eventually(lambda: process.status() == psutil.STATUS_STOPPED)
        yield JobsClient(url, None, activity=Activity(lambda: [process])), process
        server.kill()


def test_a_paused_head_is_named_with_the_way_to_let_it_go_on(paused, monkeypatch):
    jobs, process = paused
    monkeypatch.setenv(PATIENCE_VARIABLE, "0.2")
    with pytest.raises(Paused, match=f"kill -CONT {process.pid}"):
        jobs.job("one", seconds=0.05)
    with pytest.raises(Paused, match=f"without progress.*kill -CONT {process.pid}"):
        jobs.versions()


@pytest.mark.faults
def test_an_upload_to_a_paused_head_arrives_whole_once_it_goes_on(paused, monkeypatch):
    jobs, process = paused
    monkeypatch.setattr(jobs_client, "_CONNECT_SECONDS", 0.05)
    said = []

    def resume(words):
        said.append(words)
        process.resume()

    monkeypatch.setattr(
        jobs_client, "Wait", lambda *given, **_: Wait(*given, notify=resume, notice_after=0.5, seconds=10)
    )
    assert jobs._call("PUT", "/big", data=bytes(32 << 20)).json() == 32 << 20
    assert "the embedded Ray to take an upload" in said[0] and "It is paused" in said[0]


def test_a_head_that_dies_during_the_wait_ends_it_with_the_cause(paused):
    jobs, process = paused
    threading.Timer(0.1, process.kill).start()
    with pytest.raises(Unreachable, match="it was killed"):
        JobsClient(jobs.address, None, lambda: "it was killed", jobs.activity).versions()


@pytest.mark.parametrize("given", ["soon", "0", "-1", "nan", "inf"])
def test_a_patience_that_is_no_time_is_refused(monkeypatch, closed_port, given):
    monkeypatch.setenv(PATIENCE_VARIABLE, given)
    fails(f"http://127.0.0.1:{closed_port}", InputError, "Give a number of seconds")

"""The watch for preemption notices, against a mock on loopback and a stand-in for the raylet and for Ray."""

import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest
import yaml

from raykiln.errors import InputError, ServiceError
from raykiln.services import node, preemption_notices, preemption_watch
from raykiln.services.preemption_notices import METADATA_VARIABLE, MetadataServer
from support.cli import eventually
from support.mock_servers import Metadata, serving

_RAY = """
import json, os, sys
if os.path.exists(os.environ["DRAINS"] + ".refuse"):
    sys.exit("Error: the head is away")
with open(os.environ["DRAINS"], "a") as file:
    print(json.dumps(dict(word.partition("=")[::2] for word in sys.argv[1:])), file=file)
"""


@pytest.fixture(autouse=True)
def cloud(monkeypatch):
    """Every test has the mock as its default address."""
    monkeypatch.setattr(preemption_watch, "_POLL_SECONDS", 0.01)
    with serving(Metadata()) as server:
        monkeypatch.setenv(METADATA_VARIABLE, server.url)
        yield server


class FakeNode:
    """A process with a raylet's name and options, in whose environment `ray drain-node` only notes its own."""

    def __init__(self, folder, gcs):
        (scripts := folder / "ray/scripts").mkdir(parents=True)
        (folder / "ray/__init__.py").touch()
        (scripts / "scripts.py").write_text(_RAY)
        (folder / "raylet").symlink_to(shutil.which("sh"))
        self.id, self.gcs, self.folder = secrets.token_hex(28), gcs, folder
        options = [f"--node_id={self.id}", f"--gcs-address={gcs}", f"--log_dir={folder}"]
        env = {"PYTHONPATH": str(folder), "DRAINS": str(folder / "drains")}
        self.process = subprocess.Popen([folder / "raylet", "-c", "read line", *options], env=env, stdin=-1)
        eventually(psutil.Process(self.process.pid).cmdline)

    def drains(self):
        text = (self.folder / "drains").read_text() if (self.folder / "drains").exists() else ""
        return [json.loads(line) for line in text.split("\n")[:-1]]

    def end(self):
        self.process.kill()
        self.process.wait()
        self.process.stdin.close()


@pytest.fixture
def raylet(tmp_path):
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield (fake := FakeNode(tmp_path / "node", f"127.0.0.1:{held.getsockname()[1]}"))
        fake.end()


def watching(name, raylet):
    said, found = [], preemption_watch.find_raylet(raylet.id)
    thread = threading.Thread(target=preemption_watch.watch, args=[MetadataServer(name), found, said.append])
    thread.start()
    return thread, said


@pytest.mark.parametrize(("name", "seconds"), [("aws", 120), ("gcp", 30)])
def test_a_notice_drains_its_own_node_with_the_deadline_whatever_the_proxy(cloud, raylet, monkeypatch, name, seconds):
    for variable, value in {"http_proxy": f"http://{raylet.gcs}", "no_proxy": "", "NO_PROXY": ""}.items():
        monkeypatch.setenv(variable, value)
    thread, _ = watching(name, raylet)
    eventually(lambda: len(cloud.seen) > 3)
    assert not raylet.drains()
    cloud.answer.preempted, given_at = True, time.time()
    drain = eventually(raylet.drains)[0]
    assert "drain-node" in drain and drain["--reason"] == "DRAIN_NODE_REASON_PREEMPTION"
    assert (drain["--node-id"], drain["--address"]) == (raylet.id, raylet.gcs)
    assert seconds - (time.time() - given_at) - 2 <= int(drain["--deadline-remaining-seconds"]) <= seconds
    raylet.end()
    eventually(lambda: not thread.is_alive())


def test_a_token_is_kept_until_it_is_refused(cloud):
    server = MetadataServer("aws")
    assert [server.deadline(), server.deadline()] == [None, None]
    cloud.answer.token, cloud.answer.preempted = "second", True
    with pytest.raises(ServiceError, match="401"):
        server.deadline()
    assert server.deadline() and [method for method, _ in cloud.seen].count("PUT") == 2


@pytest.mark.parametrize("name", ["aws", "gcp"])
def test_nonsense_is_no_notice(cloud, name):
    notice = {"action": "terminate", "time": "2030-01-01T00:00:00Z"}
    redirect = f"HTTP/1.0 302 Found\r\nLocation: {cloud.url}/elsewhere\r\n\r\n".encode()
    bodies = ["", "<html>TRUE</html>", "true", "null", "[" * 100_000, [notice], {"action": "terminate"}]
    bodies += [
        notice | change for change in ({"action": "none"}, {"time": "soon"}, {"time": 5}, {"time": "2030-01-01"})
    ]
    for answer in [None, b"\xff\0junk", redirect, (500, "TRUE"), (503, notice), *((200, each) for each in bodies)]:
        cloud.answer = lambda request, answer=answer: (200, "token") if request.command == "PUT" else answer
        with pytest.raises(ServiceError):
            MetadataServer(name).deadline()
    assert ("GET", "/elsewhere") not in cloud.seen


def test_a_server_that_hangs_leaves_the_node_alone_and_a_later_notice_is_heard(cloud, raylet, monkeypatch):
    monkeypatch.setattr(preemption_notices, "ANSWER_SECONDS", 0.05)
    real, over = cloud.answer, threading.Event()
    cloud.answer = lambda request: over.wait() and None
    _, said = watching("aws", raylet)
    eventually(lambda: len(cloud.seen) > 4)
    assert len(said) == 2 and "HttpPutResponseHopLimit" in said[1]
    assert not raylet.drains() and raylet.process.poll() is None
    monkeypatch.setattr(preemption_notices, "ANSWER_SECONDS", 2)
    cloud.answer, real.preempted = real, True
    over.set()
    assert eventually(raylet.drains)


def test_a_drain_that_fails_is_tried_again(cloud, raylet):
    (refusal := raylet.folder / "drains.refuse").touch()
    cloud.answer.preempted = True
    _, said = watching("gcp", raylet)
    eventually(lambda: "the head is away" in said[-1] if said else False)
    refusal.unlink()
    assert eventually(raylet.drains)


def test_a_detached_watch_drains_and_ends_with_its_node(cli, cloud, raylet):
    cloud.answer.preempted = True
    before = set(psutil.Process().children())
    said = cli.in_process()("node", "watch", "gcp", "--detach", "--node-id", raylet.id).stderr
    [watcher] = set(psutil.Process().children()) - before
    log = raylet.folder / "preemption_watch.log"
    eventually(lambda: "The node is draining" in log.read_text())
    assert str(log) in said and raylet.drains() and os.getsid(watcher.pid) != os.getsid(0)
    raylet.end()
    eventually(lambda: not preemption_watch._alive(watcher))


def test_join_watches_only_with_the_option_and_finds_the_raylet_below_it(cli, cloud, raylet, monkeypatch, tmp_path):
    monkeypatch.setenv("RAY_AUTH_TOKEN", "token")
    monkeypatch.setattr(node.RayStart, "become", lambda self: sys.exit(0))
    words = ["node", "join", cloud.url.removeprefix("http://")]

    def join(*options):
        before = set(psutil.Process().children())
        cli.in_process()(*words, *options, "--", f"--temp-dir={tmp_path}")
        return set(psutil.Process().children()) - before

    assert not join() and not cloud.seen
    cloud.answer.preempted = True
    [watcher] = join("--watch-preemption", "aws")
    try:
        assert eventually(raylet.drains)[0]["--node-id"] == raylet.id
    finally:
        watcher.kill()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["watch", "azure"], "azure"),
        (["watch", "aws", "--node-id", "none"], "no Ray node with the id none"),
        (["watch", "aws", "--node-id", "none", "--metadata-url", "127.0.0.1:1"], "Write it as http://host:port"),
        (["join", "127.0.0.1:1", "--metadata-url", "http://127.0.0.1:1"], "is for --watch-preemption"),
    ],
)
def test_bad_input_is_refused_before_any_contact(cli, cloud, words, message):
    assert message in cli.in_process()("node", *words, code=2).stderr and not cloud.seen


def test_of_several_nodes_none_is_guessed(raylet, tmp_path, monkeypatch):
    other = FakeNode(tmp_path / "other", raylet.gcs)
    monkeypatch.setattr(psutil, "process_iter", lambda: [psutil.Process(each.process.pid) for each in (raylet, other)])
    try:
        with pytest.raises(InputError, match=f"2 Ray nodes. Give --node-id.*{other.id}"):
            preemption_watch.find_raylet(None)
    finally:
        other.end()


@pytest.mark.parametrize("name", ["aws", "gcp"])
def test_a_cloud_file_watches_for_its_own_clouds_notices(name):
    config = yaml.safe_load((Path(__file__).parents[2] / f"cluster/cloud/{name}.yaml").read_text())
    assert config["worker_start_ray_commands"][-1] == f"raykiln node watch {name} --detach"

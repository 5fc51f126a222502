"""The tutorial's two commands that make a cluster, word for word. tests/manual runs the others."""

import shutil

from support.cli import eventually
from support.hosts import Host
from support.manual import TUTORIAL, commands_on


def test_a_node_joins_the_head_with_a_copy_of_its_token(network):
    head_command, join_command = (each for each in commands_on(TUTORIAL) if each.startswith("raykiln node "))
    head, node = Host(network, "lab-head"), Host(network, "lab-node")
    try:
        head.start("head", *head_command.split())
        eventually(lambda: "Made a token" in (head.disk / "head.log").read_text())
        shutil.copytree(head.disk / "home/.ray", node.disk / "home/.ray")
        # On this network, `head` is the Compose stack's.
        node.start("join", *(head.name if word == "head" else word for word in join_command.split()))
        words = ["raykiln", "node", "wait", 2, "--address", f"http://{head.name}:8265", "--timeout", 200]
        assert node.run(*words, check=False).returncode == 0, (node.disk / "join.log").read_text()
    finally:
        node.kill()
        head.kill()

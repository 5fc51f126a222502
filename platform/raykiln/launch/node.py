"""Start Ray on one machine of a team's cluster, with a token and without its outside contacts."""

import contextlib
import os
import secrets
import socket
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from raykiln.errors import InputError, ServiceError
from raykiln.launch.embedded import private_home
from raykiln.launch.hook import HOME_VARIABLE
from raykiln.launch.jobs import JobsClient, Unreachable, token_path, users_token
from raykiln.launch.machine import is_loopback
from raykiln.launch.processes import free_ports
from raykiln.offline import SWITCHES
from raykiln.runs.home import home
from raykiln.runs.store import Store


def ensure_token() -> Path | None:
    """The file of the token that this made, if there was none."""
    if users_token():
        return None
    with Store(token_path().parent).writing(token_path().name) as path:
        path.touch(mode=0o600)
        path.write_text(secrets.token_hex(32))
    return token_path()


def become_head(ip: str | None, port: int, host: str, dashboard_port: int, ray_options: Sequence[str]) -> NoReturn:
    for name, number in {"--port": port, "--dashboard-port": dashboard_port}.items():
        if free_ports({name: number})[name] != number:
            raise InputError(f"Port {number} is taken. End what listens there, or give another {name}.")
    options = [f"--port={port}", f"--dashboard-host={host}", f"--dashboard-port={dashboard_port}"]
    options.append(f"--ray-client-server-port={free_ports({'client': 0})['client']}")
    _become(ip or _own_address(), ["--head", *options, *ray_options], private_home(Store(home() / "services/node")))


def become_worker(head: str, ip: str | None, seconds: float, ray_options: Sequence[str]) -> NoReturn:
    if not users_token():
        raise InputError(f"This machine has no Ray token. Copy the head's to {token_path()}, or set RAY_AUTH_TOKEN.")
    host, _, port = head.rpartition(":") if ":" in head else (head, "", "6379")
    if "/" in head or not port.isdecimal() or int(port) > 65535:
        raise InputError(f"{head!r} is no head. Give its host, and its port if that is not 6379, as in head:6380.")
    deadline = time.monotonic() + seconds
    while True:
        with contextlib.suppress(OSError), socket.create_connection((host.strip("[]"), int(port)), 5) as link:
            own = link.getsockname()[0]
            break
        if time.monotonic() > deadline:
            raise Unreachable(f"No head answers at {host}:{port}. Run `raykiln node head` there, and open the port.")
        time.sleep(0.5)
    _become(ip or (None if is_loopback(own) else own), [f"--address={host}:{port}", *ray_options], {})


def wait_for_nodes(jobs: JobsClient, count: int, seconds: float) -> None:
    deadline, found = time.monotonic() + seconds, 0
    while time.monotonic() < deadline:
        with contextlib.suppress(Unreachable, ServiceError):
            if (found := len(jobs.nodes())) >= count:
                return
        time.sleep(0.5)
    raise ServiceError(f"After {seconds:g} s, {found} of {count} nodes are up. The others' output says why.")


def _own_address() -> str | None:
    with contextlib.suppress(OSError):
        if not is_loopback(address := socket.gethostbyname(socket.gethostname())):
            return address
    return None


def _become(ip: str | None, options: list[str], variables: dict[str, str]) -> NoReturn:
    env = {name: value for name, value in os.environ.items() if name not in ("RAY_ADDRESS", "RAY_API_SERVER_ADDRESS")}
    env |= {**SWITCHES, "RAY_AUTH_MODE": "token", "RAYKILN_HOME": str(home()), HOME_VARIABLE: os.path.expanduser("~")}
    env |= {} if env.get("RAY_AUTH_TOKEN") else {"RAY_AUTH_TOKEN_PATH": str(token_path().absolute())}
    env["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), env.get("PATH", os.defpath)])
    # Free ports, so that several clusters can share a machine. TPU detection would ask Google's metadata server.
    usual = ["--dashboard-agent-listen-port=0", "--min-worker-port=0", "--max-worker-port=0", '--resources={"TPU": 0}']
    usual += [f"--node-ip-address={ip}"] if ip else []
    command = [sys.executable, "-m", "ray.scripts.scripts", "start", "--block", *usual, *options]
    os.execve(sys.executable, command, env | variables)

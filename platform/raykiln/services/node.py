"""Start Ray on one machine of a team's cluster, with a token and without its outside contacts."""

import argparse
import contextlib
import os
import socket
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from raykiln.cluster.jobs_client import JobsClient, Unreachable, token_path, users_token
from raykiln.cluster.machine import is_loopback
from raykiln.cluster.worker_setup import HOME_VARIABLE
from raykiln.errors import InputError, ServiceError
from raykiln.offline import SWITCHES
from raykiln.services.embedded import private_home, rays_folder, write_token
from raykiln.services.processes import free_ports
from raykiln.services.start_limits import START_LIMITS, agent_ports
from raykiln.storage.home import home
from raykiln.storage.store import Store


@dataclass(frozen=True, repr=False)
class RayStart:
    """A `ray start` that stays in the foreground."""

    command: list[str]
    env: dict[str, str]
    folder: Path
    """A private one around Ray's own, which holds the code that jobs import and which Ray opens to every account."""

    def become(self) -> NoReturn:
        os.execve(self.command[0], self.command, self.env)

    def head_address(self) -> str | None:
        """Where nodes join, once this head is up."""
        with contextlib.suppress(FileNotFoundError):
            return (self.folder / "ray/ray_current_cluster").read_text() or None
        return None


def ensure_token() -> Path | None:
    """The file of the token that this made, if there was none."""
    if users_token():
        return None
    write_token(token_path())
    return token_path()


def head_start(ip: str | None, port: int, host: str, dashboard_port: int, ray_options: Sequence[str]) -> RayStart:
    """With port 0, Ray takes any free one."""
    for name, number in {"--port": port, "--dashboard-port": dashboard_port}.items():
        if number and free_ports({name: number})[name] != number:
            raise InputError(f"Port {number} is taken. End what listens there, or give another {name}.")
    options = [f"--port={port}", f"--dashboard-host={host}", f"--dashboard-port={dashboard_port}"]
    variables = private_home(Store(home() / "services/node"))
    return _ray_start(ip or _own_address(), ["--head", *options, *ray_options], variables)


def worker_start(head: str, ip: str | None, seconds: float, ray_options: Sequence[str]) -> RayStart:
    """It waits up to `seconds` for the head to answer."""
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
    return _ray_start(ip or (None if is_loopback(own) else own), [f"--address={host}:{port}", *ray_options], {})


def with_agent_ports(ray_options: Sequence[str]) -> list[str]:
    """The user's options come last, and so win. Ray refuses a port that lies among those for its workers.

    Slurm's nodes do without: their cores are their own, and a neighbour could take a port that is named in advance.
    """
    parser = argparse.ArgumentParser("raykiln node", add_help=False, allow_abbrev=False)
    for end in ("min", "max"):
        parser.add_argument(f"--{end}-worker-port", type=int, default=0)
    given, _ = parser.parse_known_args(ray_options)
    ports = agent_ports(avoid=range(given.min_worker_port, given.max_worker_port + 1))
    return [*(f"--{option}={port}" for option, port in ports.items()), *ray_options]


def wait_for_nodes(jobs: JobsClient, count: int, seconds: float) -> None:
    deadline, found = time.monotonic() + seconds, 0
    while time.monotonic() < deadline:
        with contextlib.suppress(Unreachable, ServiceError):
            if (found := len(jobs.nodes(max(1, deadline - time.monotonic())))) >= count:
                return
        time.sleep(0.5)
    raise ServiceError(f"After {seconds:g} s, {found} of {count} nodes are up. The others' output says why.")


def _own_address() -> str | None:
    with contextlib.suppress(OSError):
        if not is_loopback(address := socket.gethostbyname(socket.gethostname())):
            return address
    return None


def _ray_start(ip: str | None, options: list[str], variables: dict[str, str]) -> RayStart:
    env = {name: value for name, value in os.environ.items() if name not in ("RAY_ADDRESS", "RAY_API_SERVER_ADDRESS")}
    env = START_LIMITS | env
    env |= {**SWITCHES, "RAY_AUTH_MODE": "token", "RAYKILN_HOME": str(home()), HOME_VARIABLE: os.path.expanduser("~")}
    env |= {} if env.get("RAY_AUTH_TOKEN") else {"RAY_AUTH_TOKEN_PATH": str(token_path().absolute())}
    env["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), env.get("PATH", os.defpath)])
    # Free ports, so that several clusters can share a machine. TPU detection would ask Google's metadata server.
    usual = ["--dashboard-agent-listen-port=0", "--min-worker-port=0", "--max-worker-port=0", '--resources={"TPU": 0}']
    usual += [f"--node-ip-address={ip}"] if ip else []
    parser = argparse.ArgumentParser("raykiln node", add_help=False, allow_abbrev=False)
    parser.add_argument("--temp-dir")
    given, options = parser.parse_known_args(options)
    folder = rays_folder(given.temp_dir or os.environ.get("RAY_TMPDIR"))
    command = [sys.executable, "-m", "raykiln.services.ray_start", "start", "--block", f"--temp-dir={folder / 'ray'}"]
    return RayStart([*command, *usual, *options], env | variables, folder)

"""Find the dashboard of a cluster that was named by its GCS address, as `ray start` prints it."""

import os
import socket
import subprocess
import sys
from urllib.parse import urlsplit

from raykiln.cluster.jobs_client import JobsClient, Unreachable, users_token
from raykiln.errors import InputError
from raykiln.offline import LOOPBACK, SWITCHES

_ASK_RAY = "import sys; from ray.dashboard.utils import ray_address_to_api_server_url as find; print(find(sys.argv[1]))"


def require_well_formed(url: str, what: str) -> None:
    try:
        urlsplit(url)
    except ValueError as error:
        raise InputError(f"{what} is not a valid address ({error}). Write it as http://host:port.") from None


def dashboard_url(address: str) -> str:
    require_well_formed(address, "The cluster's address")
    if address.startswith(("http://", "https://")):
        return address.rstrip("/")
    host, _, port = address.rpartition(":")
    if address != "auto":
        if "://" in address or not host or not port.isdecimal() or int(port) > 65535:
            raise InputError(f"{address!r} is no address for jobs. Give the dashboard's, as in http://head:8265.")
        try:
            socket.create_connection((host.strip("[]"), int(port)), timeout=5).close()
        except OSError:
            raise Unreachable(f"Nothing answers at {address}. Check --address or RAY_ADDRESS.") from None
        try:
            JobsClient(f"http://{address}", users_token()).nodes()
            return f"http://{address}"
        except Unreachable:
            pass  # It does not speak HTTP, so it may be the GCS.

    # In a process of its own, as Ray reads these variables once, on import.
    env = {**os.environ, **SWITCHES}
    env |= LOOPBACK if host in ("127.0.0.1", "localhost") else {}
    env |= {"RAY_AUTH_MODE": os.environ.get("RAY_AUTH_MODE", "token")} if users_token() else {}
    try:
        command = [sys.executable, "-c", _ASK_RAY, address]
        return subprocess.run(command, env=env, capture_output=True, text=True, timeout=30, check=True).stdout.split()[
            -1
        ]
    except subprocess.SubprocessError:
        raise InputError(
            f"Ray at {address} did not name its dashboard. Check that it runs and that RAY_AUTH_TOKEN is its "
            "token, or give the dashboard's address, as in http://head:8265."
        ) from None

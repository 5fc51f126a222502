"""Find a cluster's dashboard, and call its Jobs REST API.

Ray's own client is not used: it lets RAY_ADDRESS overrule its argument, reads its token once per
process, drops git-ignored files from an upload, and takes a second to import.
"""

import contextlib
import hashlib
import json
import os
import socket
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from raykiln.cluster.machine import is_loopback
from raykiln.cluster.worker_setup import hook_variables, variables_key
from raykiln.errors import InputError, ServiceError, StorageError
from raykiln.offline import LOOPBACK, SWITCHES
from raykiln.runs.folder import RECORD_FILE, RunFolder
from raykiln.spec.placement import Node
from raykiln.storage.store import open_store
from raykiln.terminal import CLUSTER_VARIABLE
from raykiln.tracking.links import without_password

if TYPE_CHECKING:
    import requests

RUN_FOLDER_KEY = "raykiln.dir"
GROUP_LABEL = "ray.io/node-group"
_ASK_RAY = "import sys; from ray.dashboard.utils import ray_address_to_api_server_url as find; print(find(sys.argv[1]))"


class Unreachable(InputError):
    """Nothing answers at the cluster's address."""


@dataclass(frozen=True)
class ClusterNode:
    resources: Node
    ip: str
    in_group: bool
    """Part of a node group, as on a cluster that may scale up."""
    is_worker: bool = False

    @classmethod
    def from_ray(cls, node: dict[str, Any]) -> "ClusterNode":
        resources = Node.from_ray(node["resources_total"])
        return cls(resources, node["node_ip"], GROUP_LABEL in node["labels"], not node["is_head_node"])


@dataclass(frozen=True)
class RayJob:
    id: str
    active: bool
    message: str
    folder: RunFolder | None
    """None for a job that is not a run."""
    failed: bool = False

    def busy(self) -> bool:
        """Whether it still has work. Ray learns a little late that a driver has finished."""
        with contextlib.suppress(StorageError):  # This shell may lack the keys to its bucket.
            if self.folder and self.folder.store.exists(RECORD_FILE):
                return self.folder.state().active
        return self.active


@dataclass(frozen=True, repr=False)
class JobEnvironment:
    code_uri: str
    modules: list[bytes]
    """Zip files to put on the path after the code."""
    env_vars: dict[str, str]
    """Any account on a node can read these, on the command line of a worker that is starting."""
    private: dict[str, Any]
    """For the hook that prepares each process. It is only in the head's memory, and in no record of the job."""


def _session(url: str) -> "requests.Session":
    import requests

    session = requests.Session()
    session.trust_env = not is_loopback(urlsplit(url).hostname)  # A proxy cannot reach this machine's loopback.
    return session


def answers(url: str) -> bool:
    try:
        with _session(url) as session:
            return session.get(url, timeout=5).ok
    except OSError:
        return False


def users_token() -> str | None:
    """The token that Ray's own tools would send."""
    if token := os.environ.get("RAY_AUTH_TOKEN"):
        return token.strip()
    return token_path().read_text().strip() if token_path().is_file() else None


def token_path() -> Path:
    return Path(os.environ.get("RAY_AUTH_TOKEN_PATH") or "~/.ray/auth_token").expanduser()


@dataclass(frozen=True, repr=False)
class JobsClient:
    address: str
    token: str | None
    why_down: Callable[[], str | None] | None = None
    """For a head that is Raykiln's own, and whose log can be read."""

    def nodes(self) -> list[ClusterNode]:
        listing = self._json("GET", "/api/v0/nodes?detail=1&limit=10000")["data"]["result"]["result"]
        return [ClusterNode.from_ray(node) for node in listing if node["state"] == "ALIVE"]

    def versions(self) -> dict[str, str]:
        """The head's. Ray lets no node with others join."""
        values = self._json("GET", "/api/v0/cluster_metadata")["data"]
        return {"ray": values["rayVersion"], "python": values["pythonVersion"]}

    def usage(self) -> list[dict[str, Any]]:
        """What the dashboard shows of each node."""
        return list(self._json("GET", "/nodes?view=summary", seconds=10)["data"]["summary"])

    def upload(self, archive: bytes) -> str:
        """Put a zip file on the cluster, and return its URI for a runtime environment."""
        name = f"_ray_pkg_{hashlib.sha256(archive).hexdigest()[:32]}.zip"
        if not self.has(name):
            self.put(name, archive)
        return f"gcs://{name}"

    def put(self, name: str, data: bytes, seconds: float | None = None) -> None:
        """An upload is the one way into Ray's key-value store over HTTP."""
        self._checked(self._call("PUT", f"/api/packages/gcs/{name}", seconds=seconds, data=data))

    def has(self, name: str) -> bool:
        response = self._call("GET", f"/api/packages/gcs/{name}")
        return response.status_code != 404 and self._checked(response).ok

    def head_log(self, name: str, seconds: float | None) -> str | None:
        """A file among the head's logs. None if there is no such file, for which Ray answers 500."""
        heads = "/api/v0/nodes?filter_keys=is_head_node&filter_predicates=%3D&filter_values=true"
        for node in self._json("GET", heads, seconds=seconds)["data"]["result"]["result"]:
            if node["state"] == "ALIVE":
                query = {"node_id": node["node_id"], "filename": name, "lines": -1}
                if (response := self._call("GET", "/api/v0/logs/file", seconds=seconds, params=query)).ok:
                    return response.content.decode(errors="replace")
        return None

    def submit(self, job_id: str, entrypoint: str, environment: JobEnvironment, metadata: dict[str, str]) -> None:
        modules = [environment.code_uri, *map(self.upload, environment.modules)]
        # No runtime environment names this one as a package, so no node writes it to a disk.
        self.put(variables_key(job_id).removeprefix("gcs://"), json.dumps(environment.private).encode())
        body = {
            "submission_id": job_id,
            "entrypoint": entrypoint,
            "runtime_env": {"py_modules": modules, "env_vars": environment.env_vars | hook_variables(job_id)},
            "metadata": metadata,
        }
        self._json("POST", "/api/jobs/", json=body)

    def job(self, job_id: str) -> RayJob | None:
        response = self._call("GET", f"/api/jobs/{job_id}", seconds=3)
        return None if response.status_code == 404 else _ray_job(self._checked(response).json())

    def log(self, job_id: str) -> str:
        return str(self._checked(self._call("GET", f"/api/jobs/{job_id}/logs", seconds=5)).json()["logs"])

    def active_jobs(self) -> list[RayJob]:
        jobs = (_ray_job(each) for each in self._json("GET", "/api/jobs/") if each["submission_id"])
        return [job for job in jobs if job.active]

    def stop(self, job_id: str) -> None:
        self._call("POST", f"/api/jobs/{job_id}/stop")

    def _json(self, method: str, path: str, **options: Any) -> Any:
        response = self._checked(self._call(method, path, **options))
        try:
            return response.json()
        except ValueError:
            raise self._not_ray() from None

    def _checked(self, response: "requests.Response") -> "requests.Response":
        if response.status_code == 404:
            raise self._not_ray()
        if not response.ok:
            last_line = response.text.strip().rpartition("\n")[2][:300]
            raise ServiceError(f"Ray at {self._shown} answered {response.status_code}: {last_line}")
        return response

    def _call(self, method: str, path: str, seconds: float | None = 60, **options: Any) -> "requests.Response":
        headers = {"Authorization": f"Bearer {self.token}"} if self.token else {}
        try:
            with _session(self.address) as session:
                timeout = (min(seconds, 5), seconds)
                response = session.request(method, self.address + path, headers=headers, timeout=timeout, **options)
        except (OSError, ValueError):
            if self.why_down and (words := self.why_down()):
                raise Unreachable(words) from None
            advice = "--address or RAY_ADDRESS (the usual port is 8265), or leave both out to use the embedded cluster"
            if name := os.environ.get(CLUSTER_VARIABLE):
                correct = f"correct it with `raykiln cluster add {name} --address URL`"
                advice = f"that the cluster and any tunnel to it are up, or {correct}"
            raise Unreachable(f"No Ray dashboard answers at {self._shown}. Check {advice}.") from None
        if response.status_code in (401, 403):
            sent = "refused the token" if self.token else "needs a token"
            advice = "Set RAY_AUTH_TOKEN or RAY_AUTH_TOKEN_PATH to the cluster's."
            if name := os.environ.get(CLUSTER_VARIABLE):
                advice = f"Put the cluster's in a file, and run `raykiln cluster add {name} --token-file FILE`."
            raise InputError(f"Ray at {self._shown} {sent}. {advice}")
        return response

    def _not_ray(self) -> InputError:
        return InputError(f"{self._shown} is not a Ray dashboard. Check the port; the usual one is 8265.")

    @property
    def _shown(self) -> str:
        return without_password(self.address)


def _ray_job(values: dict[str, Any]) -> RayJob:
    folder = (values.get("metadata") or {}).get(RUN_FOLDER_KEY)
    active = values["status"] in ("PENDING", "RUNNING")
    message = values.get("message") or ""
    return RayJob(
        values["submission_id"], active, message, folder and RunFolder(open_store(folder)), values["status"] == "FAILED"
    )


def require_well_formed(url: str, what: str) -> None:
    try:
        urlsplit(url)
    except ValueError as error:
        raise InputError(f"{what} is not a valid address ({error}). Write it as http://host:port.") from None


def dashboard_url(address: str) -> str:
    """Also of a cluster that was named by its GCS address, as `ray start` prints it."""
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
        answer = subprocess.run(command, env=env, capture_output=True, text=True, timeout=30, check=True)
        return answer.stdout.split()[-1]
    except subprocess.SubprocessError:
        raise InputError(
            f"Ray at {address} did not name its dashboard. Check that it runs and that RAY_AUTH_TOKEN is its "
            "token, or give the dashboard's address, as in http://head:8265."
        ) from None

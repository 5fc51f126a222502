"""Find a cluster's dashboard, and call its Jobs REST API.

Ray's own client is not used: it lets RAY_ADDRESS overrule its argument, reads its token once per
process, drops git-ignored files from an upload, and takes a second to import.
"""

import contextlib
import functools
import hashlib
import io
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

import psutil

from raykiln.cluster import failures
from raykiln.cluster.failures import (
    GatewayFailed,
    GatewayTimedOut,
    HungUp,
    NoAgent,
    NoRoute,
    NotHttp,
    ProxyFailed,
    Refused,
)
from raykiln.cluster.failures import Unreachable as Unreachable
from raykiln.cluster.machine import is_loopback
from raykiln.cluster.waiting import Activity, Paused, Slow, Wait, slow
from raykiln.cluster.worker_setup import hook_variables, variables_key
from raykiln.connections import GATEWAY_STATUSES, cause_of
from raykiln.errors import InputError, RaykilnError, ServiceError, StorageError
from raykiln.offline import LOOPBACK, SWITCHES
from raykiln.runs.folder import RECORD_FILE, RunFolder
from raykiln.spec.placement import Node
from raykiln.storage.store import open_store
from raykiln.tracking.links import without_password

if TYPE_CHECKING:
    import requests

RUN_FOLDER_KEY = "raykiln.dir"
GROUP_LABEL = "ray.io/node-group"
_ASK_RAY = "import sys; from ray.dashboard.utils import ray_address_to_api_server_url as find; print(find(sys.argv[1]))"
_ASKING_SECONDS = 30
_CONNECT_SECONDS = 4
"""A wrong address fails within five seconds."""
_NO_AGENT = "No available agent"
"""Ray's answer to a job while the head's agent is starting. Its status is 500, as for any other error."""

_answered: set[str] = set()
"""The addresses at which Ray has answered this process. A fault there may pass, and elsewhere it may be a mistake."""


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


def answers(url: str, seconds: float = 5) -> bool:
    try:
        with _session(url) as session:
            return session.get(url, timeout=seconds).ok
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
    """A call with `seconds` makes one try, and raises `Slow` after that long. With None it waits for a busy head."""

    address: str
    token: str | None
    why_down: Callable[[], str | None] | None = None
    """For a head that is Raykiln's own, and whose log can be read."""
    activity: Activity | None = None
    """For a head on this machine."""

    def nodes(self, seconds: float | None = None) -> list[ClusterNode]:
        path = "/api/v0/nodes?detail=1&limit=10000&timeout=600"  # By default the dashboard gives its GCS 30 s.
        listing = self._json("GET", path, seconds=seconds)["data"]["result"]["result"]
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

    def job(self, job_id: str, seconds: float | None = 3) -> RayJob | None:
        response = self._call("GET", f"/api/jobs/{job_id}", seconds=seconds)
        return None if response.status_code == 404 else _ray_job(self._checked(response).json())

    def log(self, job_id: str, seconds: float | None = 5) -> str:
        return str(self._checked(self._call("GET", f"/api/jobs/{job_id}/logs", seconds=seconds)).json()["logs"])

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
            raise failures.not_ray(self._shown) from None

    def _checked(self, response: "requests.Response") -> "requests.Response":
        if response.status_code == 404:
            raise failures.not_ray(self._shown)
        if not response.ok:
            last_line = response.text.strip().rpartition("\n")[2][:300]
            raise ServiceError(f"Ray at {self._shown} answered {response.status_code}: {last_line}")
        return response

    def _call(self, method: str, path: str, seconds: float | None = None, **options: Any) -> "requests.Response":
        """Without `seconds` the request may be sent again, so it must be one that does no harm twice."""
        if seconds is not None:
            return self._try(method, path, (min(seconds, _CONNECT_SECONDS), seconds), options)
        known = self.address in _answered or bool(self.activity and self.activity.alive())
        what = f"{'the embedded Ray' if self.activity else f'Ray at {self._shown}'} to {_purpose(method, path)}"
        wait = Wait(what, self.activity, notice_after=20 if known else 5)
        fault: RaykilnError | None = None
        while True:
            # The time to connect also bounds each block of an upload.
            timeout = (wait.seconds if isinstance(fault, Slow) else _CONNECT_SECONDS, wait.seconds)
            outcome = wait.outcome_of(functools.partial(self._try, method, path, timeout, options))
            if not isinstance(error := outcome.exception(), RaykilnError) or not self._may_pass(error, known):
                break
            fault, known = error, True
            if is_silent := isinstance(fault, Slow) and not isinstance(fault, NoAgent):
                wait.note_connection()
            try:
                wait.pause(1)
            except Slow as ending:
                raise (ending if is_silent or isinstance(ending, Paused) else fault) from None
        response = outcome.result()
        # Ray starts one job for an id, and refuses the id from then on: here, after a try whose answer was lost.
        if fault and not response.ok and (job_id := (options.get("json") or {}).get("submission_id")):
            return taken if (taken := self._call("GET", f"/api/jobs/{job_id}")).ok else response
        return response

    def _may_pass(self, fault: RaykilnError, known: bool) -> bool:
        if self.activity:
            return isinstance(fault, Slow | HungUp | Refused) and self.activity.alive()
        return isinstance(fault, Slow | GatewayTimedOut) or (
            known and isinstance(fault, HungUp | NoRoute | GatewayFailed)
        )

    def _try(
        self, method: str, path: str, timeout: tuple[float, float], options: dict[str, Any]
    ) -> "requests.Response":
        headers = {"Authorization": f"Bearer {self.token}"} if self.token else {}
        if isinstance(data := options.get("data"), bytes) and data:
            options = options | {"data": io.BytesIO(data)}  # As bytes, all of it would have to go in one time-out.
        try:
            with _session(self.address) as session:
                response = session.request(method, self.address + path, headers=headers, timeout=timeout, **options)
        except (OSError, ValueError) as error:
            raise self._failure(error, timeout[1]) from None
        if response.status_code in (401, 403):
            raise failures.token_refused(self._shown, sent=bool(self.token))
        if response.status_code == 407:
            raise failures.connection_failure("proxy", OSError("it wants a login"), self._shown)
        if response.status_code in GATEWAY_STATUSES:
            raise failures.gateway_failure(response.status_code, self._shown)
        if response.status_code == 500 and response.text.startswith(_NO_AGENT):
            raise NoAgent(f"Ray at {self._shown} has no agent to take the job. See dashboard_agent.log on its head.")
        if response.ok:
            _answered.add(self.address)
        return response

    def _failure(self, error: Exception, seconds: float) -> RaykilnError:
        if self.why_down and (words := self.why_down()):
            return Unreachable(words)
        if isinstance(error, ValueError) and cause_of(error) == "hung up":  # It failed before any connection.
            return InputError(f"{self._shown} or its token is not valid. Write the address as http://host:port.")
        # On loopback, a connection times out only when a listener has too many waiting.
        if (cause := cause_of(error)) == "silent" or (cause == "no route" and self.activity):
            return slow(f"Ray at {self._shown} did not answer in {seconds:g} s.", self.activity)
        return failures.connection_failure(cause, error, self._shown)

    @property
    def _shown(self) -> str:
        return without_password(self.address)


def _purpose(method: str, path: str) -> str:
    if method == "PUT":
        return "take an upload"
    return "take the job" if (method, path) == ("POST", "/api/jobs/") else "answer"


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
            socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
        except (OSError, UnicodeError) as error:
            cause = "name" if isinstance(error, UnicodeError) else cause_of(error)
            raise failures.connection_failure("no route" if cause == "silent" else cause, error, address) from None
        with contextlib.suppress(HungUp, NotHttp, ProxyFailed):  # It may be the GCS.
            JobsClient(f"http://{address}", users_token()).nodes()
            return f"http://{address}"

    # In a process of its own, as Ray reads these variables once, on import.
    env = {**os.environ, **SWITCHES}
    env |= LOOPBACK if host in ("127.0.0.1", "localhost") else {}
    env |= {"RAY_AUTH_MODE": os.environ.get("RAY_AUTH_MODE", "token")} if users_token() else {}
    command = [sys.executable, "-c", _ASK_RAY, address]
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as asking:
        processes = [psutil.Process(asking.pid)]
        wait = Wait(f"Ray at {address} to name its dashboard", Activity(lambda: processes), seconds=_ASKING_SECONDS)
        try:
            with contextlib.suppress(Slow):  # Ray keeps trying a port that is not its own.
                answer, _ = wait.outcome_of(asking.communicate).result()
                if asking.returncode == 0:
                    return answer.split()[-1]
        finally:
            asking.kill()
    raise InputError(
        f"Ray at {address} did not name its dashboard. Check that it runs and that RAY_AUTH_TOKEN is its "
        "token, or give the dashboard's address, as in http://head:8265."
    )

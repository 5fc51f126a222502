"""The embedded Ray head and MLflow server, under RAYKILN_HOME."""

import contextlib
import fcntl
import os
import secrets
import shutil
import site
import sys
import tempfile
import time
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field

from raykiln.cluster.jobs_client import JobsClient, answers
from raykiln.cluster.machine import this_machine
from raykiln.cluster.waiting import Activity, Wait
from raykiln.errors import InputError, RaykilnError, ServiceError
from raykiln.offline import LOOPBACK, SWITCHES
from raykiln.queue.spool import QUEUE_VARIABLE
from raykiln.services.embedded_queue import EmbeddedQueue
from raykiln.services.processes import Service, cause_in, end_services, free_ports, keep_rays_logs, last_words, rotate
from raykiln.services.ray_logs import note_rays_folder
from raykiln.services.start_limits import START_LIMITS, agent_ports
from raykiln.spec.placement import Node
from raykiln.storage.home import home
from raykiln.storage.store import Store

Name = Literal["ray", "mlflow"]
BOTH: tuple[Name, ...] = ("ray", "mlflow")

_PORTS: dict[Name, tuple[str, ...]] = {"ray": ("gcs", "dashboard"), "mlflow": ("mlflow",)}
_TITLES: dict[Name, str] = {"ray": "Ray", "mlflow": "MLflow"}
_FALLING_SECONDS = 10
_STATE_FILE = "state.json"


class _State(BaseModel):
    ports: dict[str, int] = Field(default_factory=dict)
    """Kept when the services go down, so that links stay good."""
    services: dict[Name, Service] = Field(default_factory=dict)
    kept: set[Name] = Field(default_factory=set)
    """Those that stay until `down`. The others go with the last `run` that needs them."""
    cpus: int = 0
    ray_temp: str | None = None
    """A private folder around Ray's own, which Ray opens to every account."""
    owner_only: bool = False
    """False in the file of release 0.1.0, whose services are open to other accounts."""
    falls: dict[Name, str] = Field(default_factory=dict)
    """Why a service went down, from the time that its remains are cleared until it is started or taken down."""


class Embedded:
    def __init__(self) -> None:
        self._store = Store(home() / "services")

    def _state(self) -> _State:
        return _State.model_validate(self._store.read_json(_STATE_FILE) or {})

    def running(self, name: Name) -> bool:
        service = self._state().services.get(name)
        return service is not None and service.alive()

    @property
    def ray_address(self) -> str:
        return f"http://127.0.0.1:{self._state().ports.get('dashboard', 0)}"

    @property
    def tracking_uri(self) -> str:
        return f"http://127.0.0.1:{self._state().ports.get('mlflow', 0)}"

    @property
    def token_path(self) -> Path:
        return self._store.path("ray/token")

    @property
    def queue(self) -> EmbeddedQueue:
        return EmbeddedQueue(self._store / "queue", self.token_path)

    def is_ray(self, address: str) -> bool:
        ports = self._state().ports
        own = {f"{host}:{ports.get(port)}" for host in ("127.0.0.1", "localhost") for port in _PORTS["ray"]}
        return self.running("ray") and address.rpartition("//")[2].rstrip("/") in own

    def is_mlflow(self, uri: str) -> bool:
        return self.running("mlflow") and uri.rstrip("/").replace("localhost", "127.0.0.1") == self.tracking_uri

    def jobs(self) -> JobsClient:
        token = self.token_path.read_text().strip()
        return JobsClient(self.ray_address, token, lambda: self.why_down("ray"), self._activity("ray"))

    def _activity(self, name: Name) -> Activity:
        service = self._state().services.get(name)
        return Activity(service.own_processes if service else list, self._log(name))

    def why_down(self, name: Name) -> str | None:
        """If it was started, and is gone though Raykiln did not end it."""
        if name not in (state := self._state()).services or self.running(name):
            return state.falls.get(name)
        cause = cause_in(self._log(name), _session_logs(state) if name == "ray" else None)
        return f"The embedded {_TITLES[name]} went down: {cause}. See {self._log(name)}."

    def await_fall(self) -> None:
        """A driver dies with the raylet, and the head notices that a moment later."""
        head, deadline = self._state().services.get("ray"), time.monotonic() + _FALLING_SECONDS
        while head and head.alive() and not head.has_child("raylet") and time.monotonic() < deadline:
            time.sleep(0.1)

    def _log(self, name: Name) -> Path:
        return self._store.path(f"{name}.log")

    def node(self) -> Node:
        """What the head has, or would have if it were started."""
        machine = this_machine()
        return Node(self._state().cpus, machine.gpus, machine.gpu_type) if self.running("ray") else machine

    def start(
        self, names: Collection[Name], *, keep: bool, cpus: int | None = None, notify: Callable[[str], None]
    ) -> None:
        """Start those of `names` that are not running, side by side, and wait until all answer."""
        with self._locked() as state:
            if not state.owner_only and any(map(self.running, BOTH)):
                raise InputError("An earlier release's services are up, and open to others. Run `raykiln down` first.")
            state.owner_only = True
            self.await_fall()
            if "ray" in names and self.running("ray") and cpus not in (None, state.cpus):
                raise InputError(f"Ray is already up with {state.cpus} CPUs. Run `raykiln down` first.")
            kept = {name for name in state.kept if self.running(name)}
            missing = [name for name in names if not self.running(name)]
            for words in filter(None, map(self.why_down, missing)):
                notify(f"warning: {words.removesuffix('.')}.1.")  # That is the log's name after this start.
            self._end(state, missing)
            if missing:
                notify(f"Starting {' and '.join(map(_TITLES.__getitem__, missing))}.")
            state.ports |= free_ports({port: state.ports.get(port, 0) for name in missing for port in _PORTS[name]})
            try:
                for name in missing:
                    state.falls.pop(name, None)
                    state.services[name] = self._spawn_ray(state, cpus) if name == "ray" else self._spawn_mlflow(state)
                    self._save(state)
                for name in names:
                    self._wait_until_ready(name, state, notify)
            except BaseException:
                self._end(state, missing, unready=True)
                raise
            state.kept |= set(names) if keep else kept

    def restart_fallen(self, notify: Callable[[str], None]) -> None:
        """Start again a head that went down, as it was. One that was taken down stays so."""
        if self.why_down("ray"):
            state, fallen = self._state(), [name for name in BOTH if self.why_down(name)]
            self.start(
                fallen, keep="ray" in state.kept, cpus=None if self.running("ray") else state.cpus, notify=notify
            )

    def stop(self) -> list[Name]:
        """End both services, and return those that were running."""
        with self._locked() as state:
            running = [name for name in BOTH if self.running(name)]
            self._end(state, BOTH)
            self.queue.clear()
            state.falls.clear()
        return running

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """On leaving, end the services that are not kept, unless another command or job needs them."""
        self._store.root.mkdir(parents=True, exist_ok=True, mode=0o700)
        # The shared lock of `filelock` is an SQLite database, which asks more of a file system than this does.
        with self._store.path("users.lock").open("w") as users:
            fcntl.flock(users, fcntl.LOCK_SH)
            try:
                yield
            finally:
                with self._locked() as state, contextlib.suppress(BlockingIOError):
                    fcntl.flock(users, fcntl.LOCK_UN)
                    fcntl.flock(users, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    self.await_fall()
                    unkept = [name for name in state.services if name not in state.kept]
                    if unkept and not self._has_work():
                        if "ray" in unkept and self.running("ray"):
                            self.queue.clear()
                        self._end(state, unkept)

    def _has_work(self) -> bool:
        try:
            return self.running("ray") and (
                self.queue.has_active_runs() or any(job.busy() for job in self.jobs().active_jobs())
            )
        except RaykilnError:
            return True

    @contextlib.contextmanager
    def _locked(self) -> Iterator[_State]:
        self._store.root.mkdir(parents=True, exist_ok=True, mode=0o700)
        with self._store.lock("state.lock"):
            state = self._state()
            try:
                yield state
            finally:
                self._save(state)

    def _save(self, state: _State) -> None:
        self._store.write_json(_STATE_FILE, state.model_dump(mode="json"))

    def _end(self, state: _State, names: Collection[Name], *, unready: bool = False) -> None:
        fallen = [name for name in names if name in state.services and not state.services[name].alive()]
        state.falls |= {name: words for name in fallen if (words := self.why_down(name))}
        end_services(state.services[name] for name in names if name in state.services)
        if "ray" in (names if unready else fallen) and (logs := _session_logs(state)):
            with contextlib.suppress(OSError):
                keep_rays_logs(self._log("ray"), logs)
        state.services = {name: service for name, service in state.services.items() if name not in names}
        state.kept -= set(names)
        if "ray" in names and state.ray_temp:
            shutil.rmtree(state.ray_temp, ignore_errors=True)
            state.ray_temp = None

    def _spawn_ray(self, state: _State, cpus: int | None) -> Service:
        store = self._store / "ray"
        if not self.token_path.exists():
            write_token(self.token_path)
        self.queue.forget_ended_runs()
        state.cpus = cpus or int(this_machine().cpus)
        state.ray_temp = str(rays_folder())
        env = {
            **START_LIMITS,
            **_environment(),
            **LOOPBACK,
            **private_home(store),
            QUEUE_VARIABLE: str(self.queue.folder),
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN_PATH": str(self.token_path),
        }
        options = {
            "node-ip-address": "127.0.0.1",
            "dashboard-host": "127.0.0.1",
            "port": state.ports["gcs"],
            "dashboard-port": state.ports["dashboard"],
            **agent_ports(avoid=state.ports.values()),
            "min-worker-port": 0,
            "max-worker-port": 0,
            "num-cpus": state.cpus,
            "resources": '{"TPU": 0}',  # Skips TPU detection, which asks Google's metadata server.
            "temp-dir": f"{state.ray_temp}/ray",
        }
        return self._spawn(
            "ray", ["raykiln.services.ray_start", "start", "--head", "--block"], options, env, store.root
        )

    def _spawn_mlflow(self, state: _State) -> Service:
        folder = home() / "mlflow"
        folder.mkdir(parents=True, exist_ok=True)
        options = {
            "host": "127.0.0.1",
            "port": state.ports["mlflow"],
            "workers": 1,
            "backend-store-uri": "sqlite:///mlflow.db",
            "artifacts-destination": "artifacts",
            "uvicorn-opts": "--http=raykiln.services.owner_only:OwnerOnly",
        }
        # Job execution serves MLflow's GenAI features, at the cost of nine more processes.
        env = {**_environment(), "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
        return self._spawn("mlflow", ["mlflow", "server"], options, env, folder)

    def _spawn(
        self, name: Name, words: list[str], options: dict[str, object], env: dict[str, str], folder: Path
    ) -> Service:
        command = [sys.executable, "-m", *words, *(f"--{option}={value}" for option, value in options.items())]
        rotate(self._log(name))
        return Service.spawn(command, env, folder, self._log(name), secrets.token_hex(8))

    def _wait_until_ready(self, name: Name, state: _State, notify: Callable[[str], None]) -> None:
        title = f"embedded {_TITLES[name]}"
        wait = Wait(f"the {title} to answer", self._activity(name), notify=notify)

        def is_ready() -> bool:
            if name == "mlflow":
                return answers(f"{self.tracking_uri}/health", wait.seconds)
            with contextlib.suppress(RaykilnError):
                return bool(self.jobs().nodes(wait.seconds))
            return False

        while self.running(name):
            if wait.outcome_of(is_ready).result():
                return
            if lost := state.services[name].lost_child():
                cause = f"its {lost} ended{last_words(lost, _session_logs(state))}"
                raise ServiceError(f"The {title} did not start: {cause}. See {self._log(name)}.")
            wait.pause(0.2)
        raise ServiceError(self.why_down(name) or f"The {title} went down. See {self._log(name)}.")


def _session_logs(state: _State) -> Path | None:
    return Path(state.ray_temp, "ray/session_latest/logs") if state.ray_temp else None


def write_token(target: Path) -> None:
    with Store(target.parent).writing(target.name) as path:
        path.touch(mode=0o600)
        path.write_text(secrets.token_hex(32))


def rays_folder(inside: str | None = None) -> Path:
    """A new private one. Ray puts sockets below it, whose paths may have 107 bytes at most."""
    inside = inside or (tempfile.gettempdir() if len(tempfile.gettempdir()) < 16 else "/tmp")
    os.makedirs(inside, mode=0o700, exist_ok=True)
    note_rays_folder(folder := Path(tempfile.mkdtemp(prefix="raykiln-", dir=inside)).absolute())
    return folder


def private_home(folder: Store) -> dict[str, str]:
    """The variables that make this a head's HOME.

    Ray asks the cloud metadata addresses where it runs, and no variable turns that off. A file in its HOME does.
    """
    folder.write("ray_bootstrap_config.yaml", b"{}\n")
    users = {
        "PYTHONUSERBASE": site.getuserbase(),
        "XDG_CACHE_HOME": os.path.expanduser("~/.cache"),
        "XDG_CONFIG_HOME": os.path.expanduser("~/.config"),
    }
    return {name: os.environ.get(name, value) for name, value in users.items()} | {"HOME": str(folder.root)}


def _environment() -> dict[str, str]:
    """The user's environment, without what points at another cluster, server or bucket. Each job brings its own."""
    elsewhere = ("RAY_ADDRESS", "RAY_API_SERVER_ADDRESS", "RAY_AUTH_", "MLFLOW_", "AWS_")
    env = {name: value for name, value in os.environ.items() if not name.startswith(elsewhere)}
    env |= {name: os.environ[name] for name in ("AWS_EC2_METADATA_DISABLED",) if name in os.environ}
    path = os.pathsep.join([os.path.dirname(sys.executable), env.get("PATH", os.defpath)])
    no_proxy = ",".join(filter(None, ["127.0.0.1", "localhost", env.get("no_proxy") or env.get("NO_PROXY")]))
    return {**env, **SWITCHES, "PATH": path, "no_proxy": no_proxy, "NO_PROXY": no_proxy}

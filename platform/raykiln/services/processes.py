"""Start a service so that it outlives the command, and later end it and nothing else."""

import contextlib
import random
import socket
import subprocess
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

from raykiln.runs.lease import machine_id, process_start

_MARK = "RAYKILN_SERVICE"
_GRACE_SECONDS = 3
_QUIET_PORTS = range(20000, 32768)
"""A service binds its port seconds after it was found free. From 32768 up, the kernel may give it away meanwhile."""


@dataclass(frozen=True)
class Service:
    """A process and all that it starts. An id alone could, by now, be another program's."""

    pid: int
    start: float | None
    machine: str | None
    mark: str
    """Set in its environment, so that children are still known once their parent has died."""

    @classmethod
    def spawn(cls, command: Sequence[str], env: Mapping[str, str], folder: Path, log: Path, mark: str) -> "Service":
        with log.open("wb") as output:
            process = subprocess.Popen(
                command,
                env={**env, _MARK: mark},
                cwd=folder,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        process.returncode = 0  # It is meant to outlive this object, which would otherwise warn.
        return cls(process.pid, process_start(process.pid), machine_id(), mark)

    def alive(self) -> bool:
        return self.start is not None and self.machine == machine_id() and process_start(self.pid) == self.start

    def has_child(self, name: str) -> bool:
        with contextlib.suppress(psutil.Error):
            children = psutil.Process(self.pid).children()
            return any(each.name() == name and each.status() != psutil.STATUS_ZOMBIE for each in children)
        return False

    def members(self) -> set[psutil.Process]:
        roots = set()
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error, OSError):
                if (process.pid == self.pid and self.alive()) or process.environ().get(_MARK) == self.mark:
                    roots.add(process)
        # Ray's workers overwrite their environment with their title, so they are found through their parent.
        members = set(roots)
        for process in roots:
            with contextlib.suppress(psutil.Error):
                members.update(process.children(recursive=True))
        return members - {psutil.Process()}


def end_services(services: Iterable[Service]) -> None:
    services = list(services)
    members = {process for service in services for process in service.members()}
    for process in members:
        with contextlib.suppress(psutil.Error):
            process.terminate()
    _wait_until_gone(members)
    members |= {process for service in services for process in service.members()}
    for process in members:
        with contextlib.suppress(psutil.Error):
            process.kill()
    _wait_until_gone(members)


def _wait_until_gone(processes: set[psutil.Process]) -> None:
    # Where nothing reaps orphans, as in many containers, an ended process stays as a zombie.
    deadline = time.monotonic() + _GRACE_SECONDS
    while any(process_start(process.pid) is not None for process in processes) and time.monotonic() < deadline:
        time.sleep(0.05)


def free_ports(preferred: Mapping[str, int]) -> dict[str, int]:
    """For each name, its preferred loopback port if that is free, and else any free one."""
    ports = {}
    with contextlib.ExitStack() as held:
        for name, port in sorted(preferred.items(), key=lambda item: -item[1]):
            for choice in [port] * bool(port) + random.SystemRandom().sample(_QUIET_PORTS, 100):
                with contextlib.suppress(OSError):
                    listener = socket.create_server(("127.0.0.1", choice))
                    break
            else:
                listener = socket.create_server(("127.0.0.1", 0))
            ports[name] = held.enter_context(listener).getsockname()[1]
    return ports

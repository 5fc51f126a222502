"""Start a service so that it outlives the command, end it and nothing else, and read in its logs why it went down."""

import contextlib
import os
import random
import re
import socket
import subprocess
import time
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

from raykiln.runs.lease import machine_id, process_start

_MARK = "RAYKILN_SERVICE"
_GRACE_SECONDS = 3
_QUIET_PORTS = range(20000, 32768)
"""A service binds its port seconds after it was found free. From 32768 up, the kernel may give it away meanwhile."""
_EARLIER_LOGS = 4
_TAIL_BYTES = 32 << 10
_DIED = re.compile(r"(\w+) \[exit code=(-?\d+)\]")
_FAULT = re.compile(r"^\[[^\]]* [CE] \d+ \d+\]|^[\w.]*(Error|Exception): ")
"""An error in a log of Ray's C++, or the end of a traceback."""
_CAUSE = "Cause: "
_AGENT = re.compile(r"^ray::(Dashboard|RuntimeEnv)Agent|/agent(/main)?\.py")
_RAYS_LOGS = {
    "gcs_server": ("gcs_server.out", "gcs_server.err"),
    "raylet": ("dashboard_agent.log", "runtime_env_agent.log", "raylet.out", "raylet.err"),
    "dashboard": ("dashboard.log", "dashboard.err"),
    "monitor": ("monitor.log", "monitor.err"),
    "log_monitor": ("log_monitor.log", "log_monitor.err"),
}
"""By the name that Ray gives a process. The raylet ends when one of its agents does."""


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

    def lost_child(self) -> str | None:
        """The name of a GCS or a raylet that has died, and that a `ray start` which is still starting waits for."""
        with contextlib.suppress(psutil.Error):
            for each in psutil.Process(self.pid).children():
                if each.name() in ("gcs_server", "raylet") and each.status() == psutil.STATUS_ZOMBIE:
                    return each.name()
        return None

    def own_processes(self) -> list[psutil.Process]:
        """Those that make up the service, without the jobs that it runs."""
        found: dict[int, psutil.Process] = {}
        with contextlib.suppress(psutil.Error):
            root = psutil.Process(self.pid)
            found = {root.pid: root} if self.alive() else {}
            for each in root.children(recursive=True):  # A parent comes before its children.
                with contextlib.suppress(psutil.Error):
                    parent = found.get(each.ppid())
                    if parent and (parent.name() != "raylet" or _AGENT.search(" ".join(each.cmdline()[:3]))):
                        found[each.pid] = each
        return list(found.values())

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
    services, members = list(services), set[psutil.Process]()
    for end in (psutil.Process.terminate, psutil.Process.kill):
        members |= {process for service in services for process in service.members()}
        for process in members:
            with contextlib.suppress(psutil.Error):
                end(process)
                process.resume()  # A paused process would not see the signal.
        # Where nothing reaps orphans, as in many containers, an ended process stays as a zombie.
        deadline = time.monotonic() + _GRACE_SECONDS
        while any(process_start(process.pid) is not None for process in members) and time.monotonic() < deadline:
            time.sleep(0.05)


def free_ports(preferred: Mapping[str, int], avoid: Container[int] = ()) -> dict[str, int]:
    """For each name, its preferred loopback port if that is free, and else any free one."""
    ports = {}
    with contextlib.ExitStack() as held:
        for name, port in sorted(preferred.items(), key=lambda item: -item[1]):
            others = [each for each in random.SystemRandom().sample(_QUIET_PORTS, 100) if each not in avoid]
            for choice in [port] * bool(port) + others:
                with contextlib.suppress(OSError):
                    listener = socket.create_server(("127.0.0.1", choice))
                    break
            else:
                listener = socket.create_server(("127.0.0.1", 0))
            ports[name] = held.enter_context(listener).getsockname()[1]
    return ports


def rotate(log: Path) -> None:
    """ray.log becomes ray.log.1, and so on."""
    from logging.handlers import RotatingFileHandler

    RotatingFileHandler(log, backupCount=_EARLIER_LOGS, delay=True).doRollover()


def keep_rays_logs(log: Path, session_logs: Path) -> None:
    """For a head that went down, before its session's folder is removed."""
    cause = cause_in(log, session_logs)
    with log.open("a") as file:
        for name in (name for names in _RAYS_LOGS.values() for name in names):
            if text := _tail(session_logs / name):
                file.write(f"\n===== The end of {name} =====\n{text}")
        file.write(f"\n{_CAUSE}{cause}\n")


def cause_in(log: Path, session_logs: Path | None = None) -> str:
    """Why the service that wrote this log is gone, in one sentence."""
    text = _tail(log, 100 * _TAIL_BYTES)  # After it names a process, Ray quotes that one's logs.
    if (last := text.rstrip().rpartition("\n")[2]).startswith(_CAUSE):
        return last.removeprefix(_CAUSE)
    if not (died := _DIED.search(text)):
        return _last_fault(text, last=5) or "its log names no fault, as when it is killed or the machine restarts"
    process, code = died[1], int(died[2])
    if code == -9:
        return f"its {process} was killed, as the system does when memory runs out"
    return f"its {process} ended with code {code}{last_words(process, session_logs)}"


def last_words(process: str, session_logs: Path | None) -> str:
    """The last fault in the logs of one of Ray's processes, in brackets, if there is one."""
    own = "\n".join(_tail(session_logs / name) for name in _RAYS_LOGS.get(process, ())) if session_logs else ""
    return f" ({fault})" if (fault := _last_fault(own)) else ""


def _last_fault(text: str, last: int = 0) -> str | None:
    faults = [line.strip() for line in text.splitlines()[-last:] if _FAULT.search(line)]
    return faults[-1][:300].rstrip(".") if faults else None


def _tail(path: Path, most: int = _TAIL_BYTES) -> str:
    with contextlib.suppress(OSError), path.open("rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - most))
        return re.sub(r"\x1b\[[0-9;]*m", "", file.read().decode(errors="replace"))
    return ""

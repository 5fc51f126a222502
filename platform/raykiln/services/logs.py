"""The logs of an embedded service's last few starts, and what they say of its end."""

import contextlib
import os
import re
from pathlib import Path

_EARLIER_LOGS = 4
_TAIL_BYTES = 32 << 10
_DIED = re.compile(r"(\w+) \[exit code=(-?\d+)\]")
_FAULT = re.compile(r"^\[[^\]]* [CE] \d+ \d+\]|^[\w.]*(Error|Exception): ")
"""An error in a log of Ray's C++, or the end of a traceback."""
_CAUSE = "Cause: "
_RAYS_LOGS = {
    "gcs_server": ("gcs_server.out", "gcs_server.err"),
    "raylet": ("dashboard_agent.log", "runtime_env_agent.log", "raylet.out", "raylet.err"),
    "dashboard": ("dashboard.log", "dashboard.err"),
    "monitor": ("monitor.log", "monitor.err"),
    "log_monitor": ("log_monitor.log", "log_monitor.err"),
}
"""By the name that Ray gives a process. The raylet ends when one of its agents does."""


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
    own = "\n".join(_tail(session_logs / name) for name in _RAYS_LOGS.get(process, ())) if session_logs else ""
    return f"its {process} ended with code {code}" + (f" ({fault})" if (fault := _last_fault(own)) else "")


def _last_fault(text: str, last: int = 0) -> str | None:
    faults = [line.strip() for line in text.splitlines()[-last:] if _FAULT.search(line)]
    return faults[-1][:300].rstrip(".") if faults else None


def _tail(path: Path, most: int = _TAIL_BYTES) -> str:
    with contextlib.suppress(OSError), path.open("rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - most))
        return re.sub(r"\x1b\[[0-9;]*m", "", file.read().decode(errors="replace"))
    return ""

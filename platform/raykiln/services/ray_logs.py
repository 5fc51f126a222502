"""The logs of the Ray nodes that were started from this RAYKILN_HOME, and which of them are in use."""

import contextlib
import os
import re
import socket
from dataclasses import dataclass
from pathlib import Path

import psutil

from raykiln.storage.home import home
from raykiln.storage.store import Store, Usage


def _notes() -> Store:
    # Machines may share a home, and each has its own /tmp.
    return Store(home() / "services/ray-folders" / socket.gethostname())


def note_rays_folder(folder: Path) -> None:
    """So that `gc` finds its logs, and takes no other installation's for them."""
    notes = _notes()
    with contextlib.suppress(OSError):
        for name in notes.names():
            if not os.path.isdir(notes.read_note(name, str) or ""):
                notes.remove(name)
        notes.write_json(f"{folder.name}.json", str(folder), durable=False)


@dataclass(frozen=True)
class RayLogs:
    files: dict[Path, Usage]
    in_use: set[Path]
    """Those that a process has open. Deleting one would free nothing, and lose what is still written to it."""
    busy_since: float | None
    """When the oldest of the nodes' workers that has work was started."""

    @classmethod
    def find(cls) -> "RayLogs":
        services, files = Store(Path(os.path.realpath(home() / "services"))), {}
        for name in services.names():
            if re.fullmatch(r"(ray|mlflow)\.log(\.\d+)?", name):
                with contextlib.suppress(FileNotFoundError):
                    status = services.path(name).lstat()
                    files[services.path(name)] = Usage(status.st_size, status.st_mtime)
        for folder in filter(None, (_notes().read_note(name, Path) for name in _notes().names())):
            for logs in folder.resolve().glob("ray/session_*/logs"):
                if logs == logs.resolve():
                    files |= {logs / name: usage for name, usage in Store(logs).usage().items()}
        in_use, starts = set[Path](), []
        for process in psutil.process_iter() if files else ():
            with contextlib.suppress(psutil.Error, OSError):
                if own := {Path(each.path) for each in process.open_files()} & files.keys():
                    in_use |= own
                    title = "".join(process.cmdline()[:1])
                    if title.startswith("ray::") and not title.startswith("ray::IDLE"):
                        starts.append(process.create_time())
        return cls(files, in_use, min(starts, default=None))

"""Raykiln's own folder on this machine, which no other account may enter."""

import contextlib
import os
import stat
import tempfile
from pathlib import Path

from raykiln.errors import InputError

_FOLDERS = ("cache", "mlflow", "runs", "services")


def home() -> Path:
    folder = Path(os.path.abspath(os.path.expanduser(os.environ.get("RAYKILN_HOME") or "~/.raykiln")))
    # Where it cannot be made, nothing is there to protect, and whatever writes to it says so.
    with contextlib.suppress(OSError):
        for each in [folder / name for name in _FOLDERS] if _serves_others(folder) else [folder]:
            private_folder(each)
    return folder


def _serves_others(folder: Path) -> bool:
    """Whether closing it would shut others out of more than Raykiln's files, as with /tmp or a project's folder."""
    if not (folder.exists() and (mode := folder.stat().st_mode) & 0o077):
        return False
    own = {*_FOLDERS, "config.toml"}
    return bool(mode & stat.S_ISVTX) or folder.stat().st_uid != os.geteuid() or not own.issuperset(os.listdir(folder))


def private_folder(folder: Path) -> Path:
    """Make it if it is missing, and close it to other accounts."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    status = folder.stat()
    if status.st_uid != os.geteuid() and not _is_given_my_files(folder, status.st_uid):
        raise InputError(f"{folder} belongs to another account. Set RAYKILN_HOME to a folder of your own.")
    if status.st_mode & 0o077:
        folder.chmod(stat.S_IMODE(status.st_mode) & ~0o077)
    return folder


def _is_given_my_files(folder: Path, owner: int) -> bool:
    """Some file systems, such as NFS for root, record all that this account makes under another's number."""
    with contextlib.suppress(OSError), tempfile.TemporaryFile(dir=folder) as file:
        return os.fstat(file.fileno()).st_uid == owner
    return False

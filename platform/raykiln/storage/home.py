"""Raykiln's own folder on this machine, which no other account may enter."""

import contextlib
import os
import stat
import tempfile
from pathlib import Path

from raykiln.errors import InputError

CONFIG_FILE = "config.toml"
_FOLDERS = ("cache", "mlflow", "runs", "services")


def home() -> Path:
    folder = Path(os.path.abspath(os.path.expanduser(os.environ.get("RAYKILN_HOME") or "~/.raykiln")))
    closed = [folder]
    # Where it cannot be made, nothing is there to protect, and whatever writes to it says so.
    with contextlib.suppress(OSError):
        if _serves_others(folder):
            closed = []
            for name in (*_FOLDERS, CONFIG_FILE):
                if os.path.lexists(folder / name):
                    _require_own(folder / name, os.lstat(folder / name).st_uid)
            # A link leads to a place that its owner has chosen, and may mean to share.
            closed = [folder / name for name in _FOLDERS if not (folder / name).is_symlink()]
    for each in closed:
        with contextlib.suppress(OSError):
            _make_private(each)
    return folder


def own_places() -> list[Path]:
    """Its tokens, runs and caches. The home may be a project's folder too."""
    folder = home()
    return [folder / name for name in (*_FOLDERS, CONFIG_FILE)]


def _serves_others(folder: Path) -> bool:
    """Whether closing it would shut others out of more than Raykiln's files, as with /tmp or a project's folder."""
    if not (folder.exists() and (mode := folder.stat().st_mode) & 0o077):
        return False
    own = {*_FOLDERS, CONFIG_FILE}
    return bool(mode & stat.S_ISVTX) or folder.stat().st_uid != os.geteuid() or not own.issuperset(os.listdir(folder))


def _make_private(folder: Path) -> None:
    """Make it if it is missing, and close it to other accounts."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    status = folder.stat()
    _require_own(folder, status.st_uid)
    if status.st_mode & 0o077:
        folder.chmod(stat.S_IMODE(status.st_mode) & ~0o077)


def _require_own(path: Path, owner: int) -> None:
    if owner != os.geteuid() and not _is_given_my_files(path if path.is_dir() else path.parent, owner):
        if owner == 0 and not path.is_dir():  # An administrator's settings.
            return
        raise InputError(f"{path} belongs to another account. Set RAYKILN_HOME to a folder of your own.")


def _is_given_my_files(folder: Path, owner: int) -> bool:
    """Some file systems, such as NFS for root, record all that this account makes under another's number."""
    with contextlib.suppress(OSError), tempfile.TemporaryFile(dir=folder) as file:
        return os.fstat(file.fileno()).st_uid == owner
    return False

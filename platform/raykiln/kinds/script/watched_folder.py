"""A folder that a script writes to: what has changed in it, and whether the script is in the middle of a change."""

import contextlib
import os
import re
import stat
import time
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

_LOG = re.compile(r".*(\.(log|out|err|csv|jsonl)|\.tfevents\..*|\blogs?\.txt)")
"""Such a file grows all the time, and any beginning of it is of use."""
_LOG_SECONDS = 600.0
"""How often it is worth a copy of the folder that nothing else calls for."""
_IDLE_SECONDS = 30.0
"""A file that stays open and unchanged for this long, as a lock or a database may, is not being written."""


class Item(NamedTuple):
    """A file; a link, which has a target; or a folder, which has neither that nor a size."""

    size: int | None = None
    modified_ns: int = 0
    changed_ns: int = 0
    target: str | None = None


Listing = dict[str, Item]


@dataclass(frozen=True)
class Changes:
    written: Listing
    removed: set[str]

    def __bool__(self) -> bool:
        return bool(self.written or self.removed)

    def files(self) -> list[str]:
        return [name for name, item in self.written.items() if item.size is not None]


def list_folder(root: Path, prefix: str = "") -> Listing:
    listing: Listing = {}
    with contextlib.suppress(FileNotFoundError, NotADirectoryError), os.scandir(root) as entries:
        for entry in entries:
            with contextlib.suppress(FileNotFoundError):
                name, status = prefix + entry.name, entry.stat(follow_symlinks=False)
                if stat.S_ISDIR(status.st_mode):
                    listing |= {name: Item(), **list_folder(Path(entry), f"{name}/")}
                elif stat.S_ISLNK(status.st_mode):
                    listing[name] = Item(target=os.readlink(entry))
                elif stat.S_ISREG(status.st_mode):
                    listing[name] = Item(status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    return listing


def _without_logs(listing: Listing) -> Listing:
    return {name: item for name, item in listing.items() if not _LOG.fullmatch(name)}


class WatchedFolder:
    def __init__(self, path: Path, *, is_saved: bool = True) -> None:
        """Unless it `is_saved`, all that it holds counts as new."""
        self.path = path
        self._seen, self._changed_at = list_folder(path), time.monotonic()
        self._saved = self._taken = self._seen if is_saved else {}
        self._saved_at = time.monotonic()

    def quiet_seconds(self, being_written: Collection[str]) -> float | None:
        """How long it has been as it is. None while one of its files is open for writing."""
        before, self._seen = self._seen, list_folder(self.path)
        if _without_logs(before) != _without_logs(self._seen):
            self._changed_at = time.monotonic()
        root, quiet = f"{os.path.realpath(self.path)}/", time.monotonic() - self._changed_at
        is_open = any(path.startswith(root) and not _LOG.fullmatch(path) for path in being_written)
        return None if is_open and quiet < _IDLE_SECONDS else quiet

    def has_unsaved_state(self) -> bool:
        """As of the last look."""
        if time.monotonic() - self._saved_at >= _LOG_SECONDS:
            return self._seen != self._saved
        return _without_logs(self._seen) != _without_logs(self._saved)

    def take(self, *, afresh: bool) -> Changes:
        """The changes since the last `mark_saved`, as they are now or as of the last look."""
        self._taken = list_folder(self.path) if afresh else self._seen
        written = {name: item for name, item in self._taken.items() if self._saved.get(name) != item}
        return Changes(written, self._saved.keys() - self._taken.keys())

    def is_as_taken(self) -> bool:
        return _without_logs(list_folder(self.path)) == _without_logs(self._taken)

    def mark_saved(self) -> None:
        self._saved, self._saved_at = self._taken, time.monotonic()

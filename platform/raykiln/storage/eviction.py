"""What a cache holds, and how an entry leaves it while jobs use the others."""

import contextlib
import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import PurePosixPath

from filelock import FileLock, Timeout

from raykiln.storage.cache import VERSIONS_FILE, use_mark
from raykiln.storage.store import Store, Usage

_LEAVING_FILE = ".leaving.json"
"""The name of an entry's list of versions while the entry is being removed."""
_PARTIAL = re.compile(r"\.(?P<key>.+)\.partial")
_UPLOAD = re.compile(r"(?P<key>.+)-[0-9a-f]{8}")


@dataclass(frozen=True)
class Entry:
    store: Store
    key: str
    usage: Usage
    """Its time is that of its last use."""
    marked_at: float
    sealed: bool | None
    """Whether `cached` would take it. None for what that did not make, which is checked in full at each use."""

    def evict(self) -> bool:
        """False if a job is building it, or has used it since it was listed."""
        area, name = self.store.parent, self.store.name
        if self.sealed is None:
            if unused := self._is_unused():
                area.remove_all([name, use_mark(self.key)])
            return unused
        if area.remote:
            return self._evict_from_bucket()
        with contextlib.suppress(Timeout), FileLock(area.path(f".{self.key}.lock"), timeout=0, fallback_to_soft=False):
            return self._evict_from_disk()
        return False

    def _is_unused(self) -> bool:
        # A bucket gives the time in whole seconds here, and more exactly in a listing.
        return self.store.parent.modified(use_mark(self.key)) <= self.marked_at

    def _evict_from_disk(self) -> bool:
        """A job marks an entry and then checks its seal. This does the reverse, so one of them sees the other."""
        area, partial = self.store.parent, f".{self.key}.partial"
        if self.store.name != partial:
            with contextlib.suppress(FileNotFoundError):
                self.store.path(VERSIONS_FILE).rename(self.store.path(_LEAVING_FILE))
                if not self._is_unused():
                    self.store.path(_LEAVING_FILE).rename(self.store.path(VERSIONS_FILE))
                    return False
            area.remove_all([partial])
            with contextlib.suppress(FileNotFoundError):
                self.store.root.rename(area.path(partial))
            area.remove(use_mark(self.key))
        area.remove_all([partial])
        return True

    def _evict_from_bucket(self) -> bool:
        area, name, pointer = self.store.parent, self.store.name, f"{self.key}.json"
        if current := area.read_note(pointer, str) == name:
            area.remove(pointer)
        if not self._is_unused():
            if current:
                with contextlib.suppress(FileExistsError):
                    area.write_json(pointer, name, exclusive=True)
            return False
        # The seal goes last, as it shows that the files are Raykiln's.
        self.store.remove_all(sorted(self.store.names_from(""), key=VERSIONS_FILE.__eq__))
        if not area.exists(pointer):
            area.remove(use_mark(self.key))
        return True


def entries_in(cache: Store, files: Mapping[str, Usage], plain_areas: Collection[str]) -> list[Entry]:
    """`files` are the cache's. Whatever bears no sign of Raykiln's is left out, as a cache may be anyone's folder.

    Directly in each of `plain_areas`, all that is named by a digest is an entry.
    """
    totals: dict[tuple[str, str, bool | None], Usage] = defaultdict(Usage)
    for name, usage in files.items():
        if found := _entry_of(PurePosixPath(name), files, plain_areas, cache.remote):
            totals[found] += usage
    entries = []
    for (folder, key, sealed), usage in totals.items():
        mark = files.get(str(PurePosixPath(folder).with_name(use_mark(key))), Usage())
        entries.append(Entry(cache / folder, key, usage + mark, mark.modified, sealed))
    return entries


def _entry_of(
    file: PurePosixPath, files: Collection[str], plain_areas: Collection[str], remote: bool
) -> tuple[str, str, bool | None] | None:
    if ".." in file.parts or file.is_absolute():  # A bucket takes any key.
        return None
    if file.parts[0] in plain_areas:
        named = len(file.parts) > 1 and re.fullmatch(r"[0-9a-f]{16,64}", file.parts[1])
        return ("/".join(file.parts[:2]), file.parts[1], None) if named else None
    for folder in reversed(file.parents[:-1]):
        has_seal = f"{folder}/{VERSIONS_FILE}" in files
        if remote:
            upload = _UPLOAD.fullmatch(folder.name)
            if upload and (has_seal or str(folder.with_name(use_mark(upload["key"]))) in files):
                return str(folder), upload["key"], has_seal and str(folder.with_name(f"{upload['key']}.json")) in files
        elif (partial := _PARTIAL.fullmatch(folder.name)) and str(folder.with_name(f".{partial['key']}.lock")) in files:
            return str(folder), partial["key"], False
        elif has_seal or f"{folder}/{_LEAVING_FILE}" in files:
            return str(folder), folder.name, has_seal
    return None

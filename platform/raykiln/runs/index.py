"""Which runs a storage holds, without reading every record each time.

The index only chooses runs. Whatever is shown of one is read from its folder. The storage's own listing says which
folders there are, and each entry stands alone, so an index that is old, lost or another writer's costs only reads.

On a disk, an entry holds while `run.json` is the same file. A bucket would take a request for each run to tell that.
There an entry holds what no resume changes, and its status and tags count only once the run has succeeded.
"""

import contextlib
import hashlib
import itertools
import json
import os
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from pydantic import TypeAdapter

from raykiln.errors import DamagedFile, InputError, StorageUnavailable
from raykiln.runs.folder import NEW_RUNS, RECORD_FILE, UNPACKING_FILE, RunFolder, new_run_note
from raykiln.runs.record import Record, Status
from raykiln.spec.secrets import shareable
from raykiln.storage.home import home
from raykiln.storage.outages import side_by_side
from raykiln.storage.store import Store

T = TypeVar("T")
Item = TypeVar("Item")

FEW_RUNS = 100
"""So many records are quick to read. A storage with no more has no index."""
SHARED_FILE = ".index/runs-1.json"
_AT_ONCE = 16
_TICK_SECONDS = 2.0
"""A file that is younger may be written again, and keep its times."""
_CLOCK_SECONDS = 86400.0
"""How far a new run's `created_at` may lie behind this machine's clock."""


@dataclass(frozen=True)
class Unreadable:
    """A run whose record cannot be read."""

    folder: RunFolder
    error: Exception

    def setting(self, key: str) -> str | None:
        """From its job, if that can still be read."""
        value = stored_settings(self.folder).get(key)
        return None if value is None else str(value)


class Entry(NamedTuple):
    folder: str
    version: str
    """Changes when its tags may have. Empty if that cannot be told."""
    id: str
    name: str
    kind: str
    owner: str | None
    parent: str | None
    created_at: float
    status: Status
    """As it was written, and so without regard to the driver's life."""
    ended_at: float | None
    tags: dict[str, str] | None = None
    """None until a search has needed them."""
    mlflow_run: str | None = None
    """A guess: `mlflow.json` changes on its own."""


_SAVED = TypeAdapter(tuple[float, list[Entry]])


def stored_settings(folder: RunFolder) -> dict[str, Any]:
    """The run's job as it was last submitted, secrets of an earlier release included. Empty if it cannot be read."""
    try:
        # Through JSON, as the numbers of a document are of classes that remember how they were written.
        return folder.resolved_job() or json.loads(json.dumps(folder.job_document().values))
    except StorageUnavailable:
        raise
    except (InputError, OSError):
        return {}


def tags_in(settings: dict[str, Any]) -> dict[str, str]:
    tags = settings.get("tags")
    return {name: str(each) for name, each in shareable(tags).items()} if isinstance(tags, dict) else {}


def is_there(folder: RunFolder) -> bool:
    """Whether it is a run, if only a damaged one. One that is being submitted has no record yet, and no log either."""
    store = folder.store
    if store.exists(RECORD_FILE):
        return True
    return store.exists("logs") and store.exists("control") and not store.exists(UNPACKING_FILE)


def read_run(folder: RunFolder, read: Callable[[RunFolder], T]) -> T | Unreadable | None:
    """What `read` gives, or why it cannot. None if the folder is no run, or not one for this account to see."""
    store = folder.store
    try:
        try:
            return read(folder)
        except (DamagedFile, NotADirectoryError):
            return read(folder) if is_there(folder) else None  # A new run may have its record by now.
    except StorageUnavailable:
        raise
    except (InputError, OSError) as error:
        return None if _is_private(store) else Unreadable(folder, error)


def _is_private(store: Store) -> bool:
    """Whether it is another account's folder, and closed to this one."""
    with contextlib.suppress(OSError):
        return not store.remote and not os.access(store.root, os.R_OK) and store.root.stat().st_uid != os.getuid()
    return False


def read_each(storage: Store, read: Callable[[Item], T], items: Iterable[Item]) -> list[T]:
    """Side by side in a bucket, where each request waits for the network."""
    return side_by_side(read, items, _AT_ONCE) if storage.remote else list(map(read, items))


class RunIndex:
    """The runs of one storage, as of now. Use it in a `with` block, whose end saves what was read."""

    def __init__(self, storage: Store, *, rescan: bool = False) -> None:
        self.storage, self._rescan = storage, rescan
        self.unreadable: list[Unreadable] = []
        self._entries: dict[str, Entry] = {}
        self._fresh: set[str] = set()
        self._reads = 0

    def __enter__(self) -> "RunIndex":
        self._listed_at, names = time.time(), self.storage.names()
        self._kept = len(names) > FEW_RUNS
        saved_at, saved = self._load(names) if self._kept and not self._rescan else (0.0, {})
        present = set(names)
        self._entries = {name: entry for name, entry in saved.items() if name in present}
        outdated = self._outdated_in_bucket(saved_at) if self.storage.remote else self._outdated_on_disk()
        self._read([name for name in names if name not in self._entries or name in outdated])
        return self

    def __exit__(self, *_: object) -> None:
        if self._kept and self._reads:
            data = json.dumps([self._listed_at, list(self._entries.values())]).encode()
            # For a machine that has no index yet. Of two who write at once, either one's is right.
            worth_sharing = self.storage.remote and self._reads > 2 * FEW_RUNS
            for store, name in [self._own_file(), *[(self.storage, SHARED_FILE)] * worth_sharing]:
                with contextlib.suppress(OSError):  # One who may only read still gets the answer.
                    store.write(name, data, durable=False)

    def entries(self) -> list[Entry]:
        """Newest first."""
        return sorted(self._entries.values(), key=lambda entry: (-entry.created_at, entry.folder))

    def folder(self, entry: Entry) -> RunFolder:
        return RunFolder(self.storage / entry.folder)

    def confirmed(self, entries: list[Entry]) -> list[Entry]:
        """As their records are now. One that does not open any more moves to `unreadable`."""
        self._read([entry.folder for entry in entries if entry.folder not in self._fresh])
        return self._now(entries)

    def with_status(self, entries: list[Entry]) -> list[Entry]:
        """With the status that is written now. Only a run that has succeeded is never resumed."""
        if self.storage.remote:
            self.confirmed([entry for entry in entries if entry.status != "succeeded"])
        return self._now(entries)

    def with_tags(self, entries: list[Entry]) -> list[Entry]:
        def read(entry: Entry) -> Entry:
            settings = stored_settings(self.folder(entry))
            return entry._replace(tags=tags_in(settings) if settings else None)

        self._update(read, [entry for entry in self.with_status(entries) if entry.tags is None])
        return self._now(entries)

    def correct(self, entry: Entry, record: Record) -> None:
        """Take note of a record that was read for another purpose."""
        if (entry.id, entry.created_at) != (record.id, record.created_at) or (
            entry.status == "succeeded" != record.status
        ):
            self.confirmed([entry])

    def mirrored_as(self, mlflow_run: str) -> RunFolder | None:
        """The run that has this id in MLflow. Likely ones are read first: the last to have it, then those with none."""

        def read(entry: Entry) -> Entry:
            state = read_run(self.folder(entry), RunFolder.mirror_state)
            return entry._replace(mlflow_run=None if isinstance(state, Unreadable | None) else state.run_id)

        entries = self.entries()
        likely = [entry for entry in entries if entry.mlflow_run == mlflow_run]
        others = sorted(
            (entry for entry in entries if entry.mlflow_run != mlflow_run), key=lambda entry: bool(entry.mlflow_run)
        )
        for batch in (likely, *(others[start : start + FEW_RUNS] for start in range(0, len(others), FEW_RUNS))):
            self._update(read, batch)
            if found := [entry for entry in self._now(batch) if entry.mlflow_run == mlflow_run]:
                return self.folder(found[0])
        return next((each.folder for each in self.unreadable if each.folder.mirror_state().run_id == mlflow_run), None)

    def _now(self, entries: list[Entry]) -> list[Entry]:
        return [self._entries[entry.folder] for entry in entries if entry.folder in self._entries]

    def _update(self, read: Callable[[Entry], Entry], entries: list[Entry]) -> None:
        self._entries |= {entry.folder: entry for entry in read_each(self.storage, read, entries)}
        self._reads += len(entries)

    def _read(self, names: list[str]) -> None:
        folders = (RunFolder(self.storage / name) for name in names)
        found = read_each(self.storage, lambda folder: read_run(folder, self._entry_of), folders)
        for name, each in zip(names, found, strict=True):
            before = self._entries.pop(name, None)  # So the entries lie in the order in which they were read.
            if isinstance(each, Unreadable):
                self.unreadable.append(each)
            elif each:
                tags = before.tags if before and each.version and before.version == each.version else None
                self._entries[name] = each._replace(tags=tags, mlflow_run=before.mlflow_run) if before else each
            self._reads += bool(before) or isinstance(each, Entry)
        self._fresh.update(names)

    def _entry_of(self, folder: RunFolder) -> Entry:
        # The file's version is taken first, so that it is never newer than what was read.
        version = "" if self.storage.remote else self._file_version(folder.store.name)
        record = folder.record()
        if self.storage.remote:
            version = f"{record.created_at} {record.attempts[-1].number}"
        facts = (record.id, record.name, record.kind, record.user, record.parent, record.created_at)
        return Entry(folder.store.name, version, *facts, record.status, record.ended_at)

    def _file_version(self, name: str) -> str:
        with contextlib.suppress(OSError):
            # NFS answers a plain stat from its cache, and asks the server when a file is opened.
            descriptor = os.open(f"{self.storage}/{name}/{RECORD_FILE}", os.O_RDONLY)
            try:
                status = os.fstat(descriptor)
            finally:
                os.close(descriptor)
            if self._listed_at - status.st_ctime >= _TICK_SECONDS:
                return f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
        return ""

    def _outdated_on_disk(self) -> set[str]:
        entries = self._entries.items()
        return {name for name, entry in entries if not entry.version or entry.version != self._file_version(name)}

    def _outdated_in_bucket(self, saved_at: float) -> set[str]:
        """The folders that a new run has taken over. Those read longest ago come too, for what was done by hand."""
        if not self._entries:
            return set()
        notes = (self.storage / NEW_RUNS).names(after=new_run_note(saved_at - _CLOCK_SECONDS, ""))
        newest = {note.partition("-")[2]: note for note in notes}
        known = (self._entries[name] for name in newest if name in self._entries)
        taken = {each.folder for each in known if new_run_note(each.created_at, each.folder) != newest[each.folder]}
        return taken | set(itertools.islice(self._entries, FEW_RUNS))

    def _load(self, names: list[str]) -> tuple[float, dict[str, Entry]]:
        saved_at, entries = _saved(*self._own_file())
        if self.storage.remote and sum(name not in entries for name in names) > FEW_RUNS:
            shared_at, shared = _saved(self.storage, SHARED_FILE)
            return min(saved_at, shared_at), shared | entries
        return saved_at, entries

    def _own_file(self) -> tuple[Store, str]:
        server = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
        place = json.dumps([str(self.storage), self.storage.remote and server])
        return Store(home() / "cache/run-index"), f"{hashlib.sha256(place.encode()).hexdigest()[:32]}-1.json"


def clear_notes(storage: Store) -> None:
    """Those of runs that are gone. A run's folder is there before its note, and so is listed after it."""
    if storage.remote and (notes := (storage / NEW_RUNS).names()):
        present = set(storage.names())
        gone = [note for note in notes if note.partition("-")[2] not in present]
        read_each(storage, (storage / NEW_RUNS).remove, gone)


def _saved(store: Store, name: str) -> tuple[float, dict[str, Entry]]:
    """When that index listed the storage, and its entries by folder."""
    with contextlib.suppress(OSError):
        if saved := store.read_note(name, _SAVED.validate_python):
            return saved[0], {entry.folder: entry for entry in saved[1]}
    return time.time(), {}

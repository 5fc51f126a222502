"""Remove a run with its children, so that a kill at any point leaves each of them whole or gone.

A hidden note in the storage lists them first. Then each vanishes in one step, a parent before its children, and only
then are the files deleted. The note goes last, so the next `rm` or `gc` finds what a killed one left.
"""

import contextlib
import os
import re
import secrets
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass

from pydantic import BaseModel, Field

from raykiln.errors import InputError
from raykiln.runs.folder import JOB_FILE, RECORD_FILE, UNPACKING_FILE, NewerFormat, RunFolder
from raykiln.runs.index import is_there
from raykiln.runs.lease import RENEWED_SECONDS, Lease, machine_id, process_start
from raykiln.runs.record import Record, Submission
from raykiln.storage.store import Store, naming_refusals

_START = ".removing-"


def stored_record(folder: RunFolder) -> Record | None:
    """None if it is damaged or gone."""
    try:
        return folder.record()
    except NewerFormat:
        raise
    except InputError:
        return None


def require_own_folder(folder: RunFolder) -> None:
    """Refuse a folder that may hold more than a run."""
    store = folder.store
    if store.is_link():
        target = os.path.realpath(store.root)
        raise InputError(f"{store} is a link to {target}. To remove the run, give that path. Delete the link yourself.")
    if not (folder.control.exists("leases") or (store.exists("control") and store.exists(JOB_FILE))):
        raise InputError(f"{store} is not a folder that Raykiln made for a run. If you mean it, delete it yourself.")


def family_of(folder: RunFolder) -> list[RunFolder]:
    """The run and all that it started, each before its own children. Damaged ones count, unlike in `children`."""
    family = [folder]
    for parent in family:
        record = stored_record(parent)
        run_id = record.id if record else parent.store.name
        # A copy lists its original's children, and only their records tell.
        is_original = record is not None and parent.store.read_json(RECORD_FILE)["id"] == run_id
        for child in map(parent.beside, (parent.control / "children").names()):
            if child not in family and is_there(child):
                own = stored_record(child)
                family += [child] if (own.parent == run_id if own else is_original) else []
    return family


@dataclass(frozen=True)
class Hold:
    """A lease that keeps `resume` away from a run. It lapses as a driver's does, so a kill leaves no lock."""

    folder: RunFolder
    number: int

    def renew(self) -> None:
        if not self.folder.leases.renew(self.number):
            raise _taken(self.folder)


@contextlib.contextmanager
def holding(folder: RunFolder) -> Iterator[Hold]:
    lease, record = folder.leases.newest(), stored_record(folder)
    if (lease and lease.alive()) or (record and folder.state().active):
        raise _taken(folder)
    number = max(lease.attempt if lease else 0, record.attempts[-1].number if record else 0) + 1
    # Not `claim`, whose lease names no process and would outlast a kill by half an hour.
    leases, name, pid = folder.leases.store, f"{number:06}.json", os.getpid()
    own = Lease(number, time.time() + RENEWED_SECONDS, machine_id(), pid, process_start(pid), str(leases))
    try:
        leases.write_json(name, asdict(own), exclusive=True, durable=False)
    except FileExistsError:
        raise _taken(folder) from None
    try:
        yield Hold(folder, number)
    finally:
        leases.remove(name)


def _taken(folder: RunFolder) -> InputError:
    advice = "If it was resumed, stop it. If another `rm` or `gc` has it, try again in a minute."
    return InputError(f"Run {folder.store.name} is in use. {advice}")


class Member(BaseModel, frozen=True):
    name: str = Field(pattern=r"^[^/]*[^/.][^/]*$")
    """Of its folder, which lies beside the note."""
    version: str | None
    """Of its record. A run that was resumed since, or a new one of this id, has another."""
    submission: Submission | None = None
    page: str | None = None
    """The id of its own run in MLflow."""
    created_at: float | None = None
    """It tells the run from a later one of the same id, as a pipeline makes."""

    @classmethod
    def of(cls, folder: RunFolder, submission: Submission | None, page: str | None) -> "Member":
        name, created_at = folder.store.name, record.created_at if (record := stored_record(folder)) else None
        return cls(name=name, version=_version(folder), submission=submission, page=page, created_at=created_at)


def _version(folder: RunFolder) -> str | None:
    return folder.store.version(RECORD_FILE) if folder.store.exists(RECORD_FILE) else None


class _Note(BaseModel, frozen=True):
    user: str | None
    members: list[Member] = Field(min_length=1)


@dataclass(frozen=True)
class Removing:
    storage: Store
    name: str
    user: str | None
    members: list[Member]
    """The first is the run that was named. Once that is gone, the others follow even after a kill."""

    @classmethod
    def begin(cls, storage: Store, user: str | None, members: list[Member]) -> "Removing":
        name = f"{_START}{secrets.token_hex(6)}"
        note = _Note(user=user, members=members).model_dump(mode="json")
        try:
            storage.write_json(f"{name}.json", note)
        except FileNotFoundError:  # Another command has taken the unfinished write for a killed one.
            storage.write_json(f"{name}.json", note)
        return cls(storage, name, user, members)

    @classmethod
    def left_in(cls, storage: Store) -> list["Removing"]:
        names = [name.removesuffix(".json") for name in storage.names_from(_START) if name.endswith(".json")]
        notes = {}
        for name in names:
            with contextlib.suppress(PermissionError):
                notes[name] = storage.read_note(f"{name}.json", _Note.model_validate)
        return [cls(storage, name, note.user, note.members) for name, note in notes.items() if note]

    def folder(self, member: Member) -> RunFolder:
        return RunFolder(self.storage / member.name)

    @property
    def note(self) -> Store:
        return self.storage / f"{self.name}.json"

    def is_gone(self, member: Member) -> bool:
        """Also if another run has its id now."""
        if not is_there(folder := self.folder(member)):
            return True
        record = stored_record(folder)
        return record is not None and member.created_at not in (None, record.created_at)

    def is_decided(self) -> bool:
        return self.is_gone(self.members[0])

    def untouched(self) -> list[RunFolder]:
        """The runs that are still there as they were."""
        versions = {self.folder(member): member.version for member in self.members}
        return [folder for folder, version in versions.items() if is_there(folder) and _version(folder) == version]

    def remains(self) -> list[Store]:
        """The folders of files that belong to no run any more."""
        if not self.storage.remote:
            return [self.storage / self.name]
        folders = [folder for folder in map(self.folder, self.members) if not is_there(folder)]
        return [each.store for each in folders if not _is_arriving(each)]

    def take_away(self, hold: Hold) -> None:
        """The one step in which a run goes."""
        hold.renew()
        store = hold.folder.store
        if store.remote:
            # A folder that has both of these is listed as a damaged run, so one must go in the record's request.
            smaller = min(("logs", "control"), key=lambda name: len((store / name).files()))
            store.remove_all([RECORD_FILE, UNPACKING_FILE, smaller])
            return
        with naming_refusals(self.storage.root):
            self.storage.path(self.name).mkdir(exist_ok=True)
            store.root.rename(self.storage.path(self.name) / store.name)
        self.storage.settle()

    def delete_files(self) -> None:
        for each in self.remains():
            self.storage.remove_all([each.name])

    def end(self) -> None:
        self.storage.remove(self.note.name)


def clear_strays(storage: Store) -> None:
    """A note whose writer was killed, and the files of runs whose note has been deleted."""
    for name in () if storage.remote else storage.names_from("."):
        is_unfinished = re.fullmatch(rf"\.\w+\.\{_START}\w+\.json", name)
        if is_unfinished or (re.fullmatch(rf"\{_START}\w+", name) and not storage.exists(f"{name}.json")):
            with contextlib.suppress(PermissionError):
                storage.remove(name)


def _is_arriving(folder: RunFolder) -> bool:
    """A new run has no record until just after it has its lease, and an unpacked one until it has all its files."""
    lease = folder.leases.newest()
    return bool(lease and not lease.started and lease.alive()) or folder.store.exists(UNPACKING_FILE)

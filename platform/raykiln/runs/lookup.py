"""Where runs are kept, and how a name finds one."""

import contextlib
import os
import secrets
from dataclasses import dataclass

from raykiln.errors import InputError, StorageError, nearest
from raykiln.runs.folder import RECORD_FILE, RunFolder
from raykiln.runs.record import Record
from raykiln.storage.home import home
from raykiln.storage.store import Store, open_store

PathLike = str | os.PathLike[str]


def default_storage() -> Store:
    return Store(home() / "runs")


def open_storage(location: PathLike | None = None) -> Store:
    return open_store(location or os.environ.get("RAYKILN_STORAGE") or default_storage().root)


def require_writable(store: Store) -> None:
    probe = f".probe-{secrets.token_hex(4)}"
    try:
        store.write(probe, b"", durable=False)
        try:
            with contextlib.suppress(FileExistsError):
                store.write(probe, b"again", durable=False, exclusive=True)
                raise InputError(
                    f"The server of {store} ignores If-None-Match, so two drivers could own one run. "
                    "Upgrade it, or choose another --storage."
                )
        finally:
            store.remove(probe)
    except StorageError as error:
        raise InputError(f"{error} Choose another --storage if that cannot be mended.") from None
    except OSError as error:
        raise InputError(f"{store} cannot be written to: {error.strerror}. Choose another --storage.") from None


def cache_for(storage: Store) -> Store:
    """Where prepared data goes. It lies with the runs, as every node can read those."""
    if location := os.environ.get("RAYKILN_CACHE"):
        return open_store(location)
    return Store(home() / "cache") if storage == default_storage() else storage / ".cache"


@dataclass(frozen=True)
class Unreadable:
    """A run whose record cannot be read."""

    folder: RunFolder
    error: Exception

    def setting(self, key: str) -> str | None:
        """From its job, if that can still be read."""
        with contextlib.suppress(InputError, OSError, KeyError):
            return str((self.folder.resolved_job() or self.folder.job_document().values)[key])
        return None


def all_runs(storage: Store) -> tuple[list[tuple[RunFolder, Record]], list[Unreadable]]:
    """The runs that open, newest first, and those that do not."""
    runs, unreadable = [], []
    for folder in (RunFolder(storage / name) for name in storage.names()):
        try:
            # A run that is being submitted has no record yet, and no log either.
            if folder.store.exists(RECORD_FILE) or (folder.store.exists("logs") and folder.store.exists("control")):
                runs.append((folder, folder.record()))
        except (InputError, OSError) as error:
            if not _is_private(folder.store):
                unreadable.append(Unreadable(folder, error))
    return sorted(runs, key=lambda run: -run[1].created_at), unreadable


def _is_private(store: Store) -> bool:
    """Whether it is another account's folder, and closed to this one."""
    with contextlib.suppress(OSError):
        return not store.remote and not os.access(store.root, os.R_OK) and store.root.stat().st_uid != os.getuid()
    return False


def name_in_commands(folder: RunFolder, record: Record, storage: Store) -> str:
    """The run's id if that finds it in `storage`, and else its address."""
    return record.id if folder.store == storage / record.id else str(folder.store)


def find_run(reference: PathLike, storage: Store) -> RunFolder:
    """The run with this folder, id, name (the newest of that name) or unique id prefix."""
    text = os.fspath(reference)
    could_be_inside = "://" not in text and not (storage.remote and "/" in text)
    for store in (*[storage / text] * could_be_inside, open_store(text)):
        if text and store.exists(RECORD_FILE):
            return RunFolder(store)
    if "://" in text:
        raise InputError(f"{open_store(text)} is no run. `raykiln ls --storage` lists those under a prefix.")
    runs, unreadable = all_runs(storage)
    named = [folder for folder, record in runs if record.name == text]
    # One that does not open may be the newest of the name.
    for each in unreadable:
        if (name := each.setting("name")) == text or (named and name is None):
            other = f" For the newest {text} that opens, give its id, {named[0].store.name}." if named else ""
            raise InputError(f"{text!r} may mean run {each.folder.store.name}. {str(each.error).rstrip('.')}.{other}")
    if named:
        return named[0]
    ids = {record.id: folder for folder, record in runs} | {each.folder.store.name: each.folder for each in unreadable}
    prefixed = {run_id: folder for run_id, folder in ids.items() if text and run_id.startswith(text)}
    if len(prefixed) == 1:
        return next(iter(prefixed.values()))
    if prefixed:
        raise InputError(f"{text!r} starts several runs: {', '.join(prefixed)}. Give more of the id.")
    near = nearest(text, [word for _, record in runs for word in (record.name, record.id)])
    advice = f"Did you mean {near}?" if near else "`raykiln ls` lists the runs; --storage looks elsewhere."
    raise InputError(f"No run {text!r} in {storage}. {advice}")


def find_run_of(family: str, reference: PathLike, location: PathLike | None) -> RunFolder:
    """For a kind's own commands: the run, which must be of that family."""
    folder = find_run(reference, open_storage(location))
    record = folder.record()
    if record.kind.partition(".")[0] != family:
        raise InputError(f"Run {record.id} is of kind {record.kind}. Give a run whose kind starts with {family}.")
    return folder

"""Where runs are kept, and how a name finds one."""

import contextlib
import os
import secrets

from raykiln.errors import InputError, StorageError, suggest
from raykiln.runs.folder import RECORD_FILE, RunFolder
from raykiln.runs.home import home as home
from raykiln.runs.record import Record
from raykiln.runs.store import Store, open_store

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


def all_runs(storage: Store) -> list[tuple[RunFolder, Record]]:
    """Every run that this version can open, newest first."""
    runs = []
    for name in storage.names():
        if storage.exists(f"{name}/{RECORD_FILE}"):
            with contextlib.suppress(InputError, PermissionError):
                folder = RunFolder(storage / name)
                runs.append((folder, folder.record()))
    return sorted(runs, key=lambda run: -run[1].created_at)


def find_run(reference: PathLike, storage: Store) -> RunFolder:
    """The run with this folder, id, name (the newest of that name) or unique id prefix."""
    text = os.fspath(reference)
    could_be_inside = "://" not in text and not (storage.remote and "/" in text)
    for store in (*[storage / text] * could_be_inside, open_store(text)):
        if text and store.exists(RECORD_FILE):
            return RunFolder(store)
    if "://" in text:
        raise InputError(f"{open_store(text)} is no run. `raykiln ls --storage` lists those under a prefix.")
    runs = all_runs(storage)
    if named := [folder for folder, record in runs if record.name == text]:
        return named[0]
    prefixed = {record.id: folder for folder, record in runs if text and record.id.startswith(text)}
    if len(prefixed) == 1:
        return next(iter(prefixed.values()))
    if prefixed:
        raise InputError(f"{text!r} starts several runs: {', '.join(prefixed)}. Give more of the id.")
    advice = suggest(text, [word for _, record in runs for word in (record.name, record.id)])
    advice = advice if advice.startswith("Did") else "`raykiln ls` lists the runs; --storage looks elsewhere."
    raise InputError(f"No run {text!r} in {storage}. {advice}")


def find_run_of(family: str, reference: PathLike, location: PathLike | None) -> RunFolder:
    """For a kind's own commands: the run, which must be of that family."""
    folder = find_run(reference, open_storage(location))
    record = folder.record()
    if record.kind.partition(".")[0] != family:
        raise InputError(f"Run {record.id} is of kind {record.kind}. Give a run whose kind starts with {family}.")
    return folder

"""Where runs are kept, and how a name finds one."""

import contextlib
import os
import re
import secrets

from raykiln.errors import InputError, StorageError, nearest
from raykiln.runs.folder import RECORD_FILE, RunFolder
from raykiln.runs.index import RunIndex, Unreadable, read_each, read_run
from raykiln.runs.record import Record
from raykiln.storage.home import home
from raykiln.storage.store import Store, open_store

PathLike = str | os.PathLike[str]

_MLFLOW_ID = re.compile(r"[0-9a-f]{32}")
_MLFLOW_PAGE = re.compile(rf"https?://.*/runs/({_MLFLOW_ID.pattern})(?:[/?].*)?")
_NAMED_IDS = 8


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


def all_runs(storage: Store) -> tuple[list[tuple[RunFolder, Record]], list[Unreadable]]:
    """The runs that open, newest first, and those that do not. Every record is read, and no index is used."""
    folders = [RunFolder(storage / name) for name in storage.names()]
    found = read_each(storage, lambda folder: read_run(folder, RunFolder.record), folders)
    runs = [(folder, each) for folder, each in zip(folders, found, strict=True) if isinstance(each, Record)]
    return sorted(runs, key=lambda run: -run[1].created_at), [each for each in found if isinstance(each, Unreadable)]


def name_in_commands(folder: RunFolder, record: Record, storage: Store) -> str:
    """The run's id if that finds it in `storage`, and else its address."""
    return record.id if folder.store == storage / record.id else str(folder.store)


def find_run(reference: PathLike, storage: Store) -> RunFolder:
    """The run with this folder, id, name (the newest of that name), unique id prefix, or id or page in MLflow."""
    text = os.fspath(reference)
    if page := _MLFLOW_PAGE.fullmatch(text):
        with RunIndex(storage) as index:
            return _by_mlflow_id(page[1], index)
    if text.startswith(("http://", "https://")):
        raise InputError("That address is not of a run's page in MLflow. Give one that has /runs/ID in it.")
    could_be_inside = "://" not in text and not (storage.remote and "/" in text)
    for store in (*[storage / text] * could_be_inside, open_store(text)):
        if text and store.exists(RECORD_FILE):
            return RunFolder(store)
    if "://" in text:
        raise InputError(f"{open_store(text)} is no run. `raykiln ls --storage` lists those under a prefix.")
    with RunIndex(storage) as index:
        if found := _by_name(text, index) or _by_prefix(text, index):
            return found
        if _MLFLOW_ID.fullmatch(text):
            return _by_mlflow_id(text, index)
    near = nearest(text, {word for entry in index.entries() for word in (entry.name, entry.id)})
    advice = f"Did you mean {near}?" if near else "`raykiln ls` lists the runs; --storage looks elsewhere."
    raise InputError(f"No run {text!r} in {storage}. {advice}")


def _by_name(text: str, index: RunIndex) -> RunFolder | None:
    named = (now for entry in index.entries() if entry.name == text for now in index.confirmed([entry]))
    newest = next((entry for entry in named if entry.name == text), None)
    # One that does not open may be the newest of the name.
    for each in index.unreadable:
        if (name := each.setting("name")) == text or (newest and name is None):
            other = f" For the newest {text} that opens, give its id, {newest.folder}." if newest else ""
            raise InputError(f"{text!r} may mean run {each.folder.store.name}. {str(each.error).rstrip('.')}.{other}")
    return index.folder(newest) if newest else None


def _by_prefix(text: str, index: RunIndex) -> RunFolder | None:
    if not text:
        return None
    entries = [entry for entry in index.entries() if entry.id.startswith(text)]
    ids = {
        each.id: index.folder(each) for each in (index.confirmed(entries) if len(entries) <= _NAMED_IDS else entries)
    }
    ids |= {each.folder.store.name: each.folder for each in index.unreadable}
    prefixed = [run_id for run_id in ids if run_id.startswith(text)]
    if len(prefixed) > 1:
        more = f" and {len(prefixed) - _NAMED_IDS:,} more" * (len(prefixed) > _NAMED_IDS)
        raise InputError(
            f"{text!r} starts several runs: {', '.join(prefixed[:_NAMED_IDS])}{more}. Give more of the id."
        )
    return ids[prefixed[0]] if prefixed else None


def _by_mlflow_id(mlflow_run: str, index: RunIndex) -> RunFolder:
    if found := index.mirrored_as(mlflow_run):
        return found
    raise InputError(f"No run in {index.storage} is MLflow's run {mlflow_run}. --storage or --cluster looks elsewhere.")


def find_run_of(family: str, reference: PathLike, location: PathLike | None) -> RunFolder:
    """For a kind's own commands: the run, which must be of that family."""
    folder = find_run(reference, open_storage(location))
    record = folder.record()
    if record.kind.partition(".")[0] != family:
        raise InputError(f"Run {record.id} is of kind {record.kind}. Give a run whose kind starts with {family}.")
    return folder

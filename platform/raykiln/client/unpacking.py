"""Bring an archive's runs into a storage. Nothing in it is trusted, and each run arrives whole or not at all."""

import contextlib
import json
import os
import re
import shutil
import time
from collections.abc import Iterator, Mapping
from typing import Any

from raykiln.client.packing import MODEL, TRIALS, travels
from raykiln.errors import InputError
from raykiln.runs.archive import ArchiveReader, PackedFile, in_whole_lines, is_run_id, stays_inside
from raykiln.runs.folder import NEW_RUNS, RECORD_FILE, UNPACKING_FILE, NewerFormat, RunFolder, new_run_note
from raykiln.runs.lookup import cache_for, require_writable
from raykiln.runs.record import FORMAT, NOWHERE, Record
from raykiln.runs.references import is_hub_id
from raykiln.runs.trained import CHECKSUMS_FILE
from raykiln.runs.unpacked import scratch_for
from raykiln.storage.store import CHUNK_BYTES, Store
from raykiln.terminal import command
from raykiln.tracking.contents import map_texts

_BASE_NOTE = f"{MODEL}base.json"
"""Says where the model that a language model builds on is, and in which cache."""


def unpack_into(storage: Store, archive: ArchiveReader) -> tuple[RunFolder, list[str]]:
    """The packed run, and the ids of the runs that were not there yet."""
    records = {run_id: _record_of(archive, run_id, storage) for run_id in archive.runs}
    root = RunFolder(storage / next(iter(records)))
    _require_one_family(archive, records)
    for record in records.values():
        _require_own_runs(archive, record, storage)
        _require_own_files(archive, record.id)
    first = records[root.store.name]
    if (
        first.parent
        and storage.exists(first.parent)
        and not root.beside(first.parent).control.exists(f"children/{first.id}")
    ):
        records[first.id] = first.but(parent=None)  # Here, that id is another run's.
    require_writable(storage)
    with contextlib.nullcontext() if storage.remote else scratch_for(storage, first.id) as scratch:
        # A parent comes after its children, so that it is never there without them.
        new = [record for record in reversed(records.values()) if not _is_there(storage, record)]
        if scratch is None:
            _upload(archive, new, records, storage)
        else:
            _require_room(archive, new, storage)
            _write_files(archive, new, records, scratch)
            for record in new:
                RunFolder(scratch / record.id).write_record(record)
            for record in new:
                scratch.path(record.id).rename(storage.path(record.id))
            root.store.settle()
    return root, [record.id for record in reversed(new)]


def _record_of(archive: ArchiveReader, run_id: str, storage: Store) -> Record:
    """As that of a local run which no cluster and no MLflow has had."""
    run = archive.runs[run_id]
    with _parsing(archive, run.files[RECORD_FILE]) as values:
        if values["format"] > FORMAT:
            raise NewerFormat(
                f"Run {run_id} has format version {values['format']}, and this Raykiln reads up to {FORMAT}. "
                "Upgrade Raykiln to unpack it."
            )
        record = Record.model_validate(values)
    if record.id != run_id or record.active:
        raise archive.unsafe(f"{run_id}/{RECORD_FILE} is that of another run, or of one that is going")

    def moved(text: str) -> str:
        return f"{storage / run_id}{text.removeprefix(run.dir)}" if text.startswith(f"{run.dir}/") else text

    submission = NOWHERE.model_copy(update={"local": True, "cache": str(cache_for(storage))})
    return record.but(submission=submission, result=map_texts(record.result, moved))


@contextlib.contextmanager
def _parsing(archive: ArchiveReader, file: PackedFile) -> Iterator[Any]:
    """The file's JSON value. If the block finds it of another shape, the archive is damaged."""
    data = archive.read(file)
    try:
        yield json.loads(data)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise archive.damaged(f"{file.entry} cannot be read") from None


def _require_one_family(archive: ArchiveReader, records: Mapping[str, Record]) -> None:
    first, *others = records.values()
    if first.parent is not None and (first.parent in records or not is_run_id(first.parent)):
        raise archive.unsafe(f"{first.parent!r} cannot be the parent of run {first.id}")
    earlier = {first.id}
    for record in others:
        if record.parent not in earlier:
            raise archive.unsafe(f"run {record.id} does not belong to run {first.id}")
        earlier.add(record.id)


def _require_own_runs(archive: ArchiveReader, record: Record, storage: Store) -> None:
    """A resume drives the runs that a sweep lists. One that is not in the archive was deleted, or had yet to start."""
    named = [record.result.get("best")] if record.sweep and record.result else []
    if trials := archive.runs[record.id].files.get(TRIALS):
        with _parsing(archive, trials) as values:
            named += [each["id"] for each in values]
    for run_id in named:
        if not is_run_id(run_id):
            raise archive.unsafe(f"sweep {record.id} names {run_id!r} as a trial")
        if run_id not in archive.runs and storage.exists(run_id) and _parent_of(storage / run_id) != record.id:
            raise archive.unsafe(f"sweep {record.id} names {storage / run_id} as a trial")


def _parent_of(store: Store) -> str | None:
    with contextlib.suppress(InputError):
        return RunFolder(store).record().parent
    return None


def _require_own_files(archive: ArchiveReader, run_id: str) -> None:
    """Some files name others, which a fork then writes and a sync uploads."""
    for name, file in archive.runs[run_id].files.items():
        if not travels(name):
            raise archive.unsafe(f"{run_id}/{name} does not belong in an archive")
        for path in _paths_in(archive, name.casefold(), file):
            if not stays_inside(path):
                raise archive.unsafe(f"{run_id}/{name} names {path!r}, which is outside the run")


def _paths_in(archive: ArchiveReader, name: str, file: PackedFile) -> Iterator[object]:
    if re.fullmatch(r"checkpoints/[^/]+/manifest\.json", name):
        with _parsing(archive, file) as values:
            yield from values["files"]
    elif name == MODEL + CHECKSUMS_FILE:
        with _parsing(archive, file) as values:
            yield from values
    elif name == _BASE_NOTE:
        with _parsing(archive, file) as note:
            if isinstance(note, dict) and not note.get("carried", True):
                yield note["digest"]
                if note.get("cache") or not is_hub_id(note["location"]):
                    raise archive.unsafe(f"{file.entry} names a model or a cache outside the run")
    elif name.startswith(("metrics/", "system/")):
        for lines in in_whole_lines(archive.chunks(file)):
            if len(lines) > CHUNK_BYTES and not lines.endswith(b"\n"):
                raise archive.unsafe(f"{file.entry} has a line of over {len(lines):,} bytes")
            # JSON may also spell the key with escapes, or in UTF-16.
            for line in (each for each in lines.splitlines() if b"files" in each or b"\\" in each or b"\0" in each):
                with contextlib.suppress(ValueError, KeyError, TypeError, RecursionError):  # Readers skip such a line.
                    yield from json.loads(line)["files"]


def _is_there(storage: Store, record: Record) -> bool:
    """It refuses if anything else has the run's place."""
    folder, elsewhere = RunFolder(storage / record.id), "unpack with another --storage"
    if not folder.store.exists(RECORD_FILE):
        taken = storage.exists(record.id) if storage.remote else os.path.lexists(folder.store.root)
        if taken and not (storage.remote and folder.store.exists(UNPACKING_FILE)):
            raise InputError(f"{folder.store} is there already, and is no run. Move it away, or {elsewhere}.")
        return False
    there = folder.record()
    if there.created_at != record.created_at:
        raise InputError(
            f"{storage} has another run with the id {record.id}, named {there.name}. To keep both, {elsewhere}."
        )
    if (there.ended_at, len(there.attempts)) != (record.ended_at, len(record.attempts)):
        raise InputError(
            f"{storage} has run {record.id} already, as of another time than the archive. To replace it, remove it "
            f"first with `{command('rm', str(folder.store))}`. To keep both, {elsewhere}."
        )
    return True


def _require_room(archive: ArchiveReader, new: list[Record], storage: Store) -> None:
    files = {each for record in new for each in archive.runs[record.id].files.items()}  # Twins are linked.
    if (needed := sum(file.bytes for _, file in files)) > (free := shutil.disk_usage(storage.root).free):
        raise InputError(
            f"The archive's runs take {needed / 2**20:,.0f} MiB, and {storage} has {free / 2**20:,.0f} MiB free. "
            "Make room, or give another --storage."
        )


def _write_files(archive: ArchiveReader, new: list[Record], family: Mapping[str, Record], storage: Store) -> None:
    """All but the records."""
    written: dict[tuple[PackedFile, str], Store] = {}
    for record in new:
        folder = RunFolder(storage / record.id)
        for name, file in archive.runs[record.id].files.items():
            if twin := written.get((file, name)):
                folder.store.copy_from(twin, [name], link=True)
            elif name.casefold() != RECORD_FILE:
                folder.store.write_chunks(name, archive.chunks(file), file.bytes)
                written[file, name] = folder.store
        for child in (each for each in family.values() if each.parent == record.id):
            folder.add_child(child.id)


def _upload(archive: ArchiveReader, new: list[Record], family: Mapping[str, Record], storage: Store) -> None:
    """A bucket cannot rename. There a folder is no run until it has its record, and a mark says whose it is."""

    def clear() -> None:
        for store in (storage / record.id for record in new):
            if not store.exists(RECORD_FILE):
                for name in (*store.names(), UNPACKING_FILE):
                    store.remove(name)

    clear()
    try:
        for record in new:
            (storage / record.id).write(UNPACKING_FILE, b"")
        _write_files(archive, new, family, storage)
        if lost := [record.id for record in new if not (storage / record.id).exists(UNPACKING_FILE)]:
            raise InputError(f"Another command cleared {storage / lost[0]} while it was unpacked. Unpack again.")
    except BaseException:
        with contextlib.suppress(OSError):
            clear()
        raise
    for record in new:
        (folder := RunFolder(storage / record.id)).write_record(record)
        # An index may still hold a removed run of this id.
        (storage / NEW_RUNS).write(new_run_note(time.time(), record.id), b"")
        folder.store.remove(UNPACKING_FILE)

"""Write a run and its children into an archive, without what ties them to this machine, and without their secrets."""

import contextlib
import json
import os
import pkgutil
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain
from pathlib import Path

from raykiln.checks.baselines import KINDS_FILE
from raykiln.checks.job import submitted_job
from raykiln.checks.resuming import INPUTS_FILE
from raykiln.errors import InputError
from raykiln.plugins.interface import load_kind
from raykiln.runs.archive import (
    ArchiveWriter,
    Contents,
    PackedFile,
    PackedRun,
    in_whole_lines,
    is_run_id,
    stays_inside,
)
from raykiln.runs.folder import CODE_FILE, JOB_FILE, MIRROR_FILE, RECORD_FILE, RunFolder
from raykiln.runs.index import stored_settings
from raykiln.runs.job_file import shareable_text
from raykiln.runs.record import NOWHERE, Record
from raykiln.runs.trained import CHECKSUMS_FILE, model_folder, read_checksums
from raykiln.spec.files import models_in
from raykiln.spec.secrets import shareable
from raykiln.storage.store import Store
from raykiln.tracking.contents import Withheld, map_texts

MODEL, TRIALS = "artifacts/model/", "trials.json"
_RESOLVED_JOB, _BEST_JOB = "control/resolved.json", "artifacts/best.yaml"
_LAST_CHECKPOINT = "last-checkpoint.json"
_PINS = ("settled.json", "pins")
_CONTROL = {"resolved.json", "progress", "clocks", "trial-files.json", _LAST_CHECKPOINT, *_PINS}
_CONTROL |= {CODE_FILE, INPUTS_FILE, KINDS_FILE}
"""The rest of `control/` speaks of the sender's processes, cluster and cache."""
_NOT_PACKED = "/not-packed/"
"""In place of `s3://` in the address of a model that the job names, so that nothing asks the sender's bucket for it."""
_TRIES = 10
_LOG_BYTES = 1 << 20
"""Of a log at a time. As lines of text they take over ten times as much."""


def travels(name: str) -> bool:
    """Whether this file of a run's folder may be in an archive. `items/` holds pickles, which a resume makes again."""
    top, *inner = parts = name.casefold().split("/")  # The receiver's disk may ignore case.
    if parts[-1].startswith(".") or any(part.startswith(".raykiln-") for part in parts):
        return False
    return bool(inner) and inner[0] in _CONTROL if top == "control" else top not in (MIRROR_FILE, "items")


def write_archive(path: Path, root: RunFolder, *, all_checkpoints: bool, warn: Callable[[str], None]) -> Contents:
    runs: dict[str, PackedRun] = {}
    shared: dict[Store, PackedFile] = {}
    # All records come first, so that none says more than the files that are read after it.
    family = [(folder, _closed_record(folder, warn)) for folder in (root, *root.children())]
    for folder, record in family:
        for name in set((folder.control / "children").names()) - {each.id for _, each in family}:
            warn(f"Run {name}, which run {record.id} started, is gone or damaged, and is left out.")
    addresses = {address for folder, record in family for address in _runs_and_models(folder, record)}
    addresses |= {str(root.store.parent), root.record().submission.cache}
    with contextlib.closing(ArchiveWriter(path)) as archive:
        for folder, record in family:
            packer = _Packer(archive, folder, record, addresses, shared, warn)
            runs[record.id] = PackedRun(dir=str(folder.store), files=packer.pack(all_checkpoints))
        archive.finish(contents := Contents(runs=runs))
    return contents


def _runs_and_models(folder: RunFolder, record: Record) -> list[str]:
    """Where those are that the job names. A record has its models only once they have been waited for."""
    named = [address for each in record.inputs for address in (each.model, each.location)]
    if not (record.inputs or record.status == "succeeded"):
        with contextlib.suppress(InputError):  # The kind's package need not be installed where a run is packed.
            named += models_in(submitted_job(folder)).values()
    return [*named, *(stored_settings(folder).get("after") or ())]


def _closed_record(folder: RunFolder, warn: Callable[[str], None]) -> Record:
    state, record = folder.state(), folder.record()
    if not is_run_id(record.id):
        raise InputError(f"{record.id!r} cannot be a run's id in an archive. Rename {folder.store}, with a plain name.")
    if not record.active:
        return record
    if not state.active:
        return record.ended(state.status, state.reason, state.attempts[-1].ended_at or time.time())
    if not record.parent:
        warn(f"Run {record.id} is still {record.status}, and goes on. The archive has it as stopped at this point.")
    return record.ended("stopped", "it was packed before its end", time.time())


class _Packer:
    def __init__(
        self,
        archive: ArchiveWriter,
        folder: RunFolder,
        record: Record,
        addresses: Iterable[str],
        shared: dict[Store, PackedFile],
        warn: Callable[[str], None],
    ) -> None:
        """`addresses` are the sender's storages and models. `shared` has the files from outside the runs' folders."""
        self._archive, self._folder, self._record, self._shared, self._warn = archive, folder, record, shared, warn
        self._buckets = [each.removeprefix("s3://") for each in addresses if each.startswith("s3://")]
        self._withheld = Withheld.of(folder)
        self._files: dict[str, PackedFile] = {}

    def pack(self, all_checkpoints: bool) -> dict[str, PackedFile]:
        folder = self._folder
        record = self._withheld.from_record(self._record).but(submission=NOWHERE).model_dump(mode="json")
        record["inputs"] = map_texts(record["inputs"], self._without_buckets)
        self._add(RECORD_FILE, [json.dumps(record, indent=2).encode()])
        needs = self._add_needs_of_model()
        # The journal comes last, as it must reach as far as the checkpoints and the progress say.
        self._add_all(lambda: self._checkpoint_files(all_checkpoints))
        self._add_all(self._other_files)
        self._add_all(lambda: _under("metrics", folder.metrics))
        for name, digest in read_checksums(model_folder(folder)).items():
            if (file := self._files.get(MODEL + name)) is None or (file.sha256 != digest and name not in needs):
                self._warn(f"{model_folder(folder) / name} is damaged or gone, and so it is in the archive.")
        return self._files

    def _add(self, name: str, chunks: Iterable[bytes]) -> None:
        self._files[name] = self._archive.add(f"{self._record.id}/{name}", chunks)

    def _add_all(self, list_names: Callable[[], list[str]]) -> None:
        """A live run removes old checkpoints and merges its journal meanwhile. Then what it has now is added."""
        earlier = set(self._files)
        for _ in range(_TRIES):
            with contextlib.suppress(FileNotFoundError):
                for name in (names := list(filter(travels, list_names()))):
                    if name not in self._files and self._can_travel(name):
                        chunks = self._chunks(name)
                        self._add(name, chain([next(chunks, b"")], chunks))  # One that is gone gets no entry.
                for name in self._files.keys() - earlier - set(names):
                    del self._files[name]
                return
        raise InputError(f"The files of run {self._record.id} change faster than they are read. Stop it, and pack it.")

    def _can_travel(self, name: str) -> bool:
        store = self._folder.store
        if name != name.encode(errors="replace").decode() or not stays_inside(name):
            self._warn(f"{os.fsencode(str(store / name))!r} is left out, as a zip cannot have that name.")
        elif not (store.remote or store.path(name).resolve().is_relative_to(store.root.resolve())):
            self._warn(f"{store / name} is left out, as it is a link to a file outside the run.")
        else:
            return True
        return False

    def _checkpoint_files(self, everything: bool) -> list[str]:
        """The newest, which a fork or a resume starts from, and the one that is the run's model."""
        checkpoints = self._folder.checkpoints
        if everything:
            chosen = list(checkpoints.committed())
        elif newest := checkpoints.newest_whole():
            chosen = [newest, *filter(None, [] if newest.is_model else [checkpoints.model_as_of(newest)])]
        else:
            chosen = []
        names = (f"{each.store.name}/{name}" for each in chosen for name in (*each.files, "manifest.json"))
        whole = {each.store.name for each in chosen if not each.plainly_damaged()}
        if not whole and checkpoints.ever_saved():
            if self._folder.state().active:
                raise FileNotFoundError
            self._warn(f"Every checkpoint of run {self._record.id} is damaged or gone.")
        return [f"checkpoints/{name}" for name in names if name.partition("/")[0] in whole]

    def _other_files(self) -> list[str]:
        names = [name for name in self._folder.store.files() if not name.startswith(("checkpoints/", "metrics/"))]
        # A live run may have saved another checkpoint since.
        is_live = self._folder.record().ended_at != self._record.ended_at
        return [name for name in names if not (is_live and name == f"control/{_LAST_CHECKPOINT}")]

    def _add_needs_of_model(self) -> set[str]:
        """What the model reads from another run or from the cache, such as an adapter's base, joins its own files."""
        model, carry = model_folder(self._folder), None
        with contextlib.suppress(InputError):  # The kind's package need not be installed where a run is packed.
            carry = load_kind(self._record.entry).job.CARRY_MODEL
        needs: Mapping[str, Store | bytes] = pkgutil.resolve_name(carry)(model) if carry else {}
        for name, source in needs.items():
            if isinstance(source, bytes):
                self._add(MODEL + name, [source])
            elif source in self._shared:
                self._files[MODEL + name] = self._shared[source]
            else:
                self._add(MODEL + name, source.parent.chunks(source.name))
                self._shared[source] = self._files[MODEL + name]
        if needs and (checksums := read_checksums(model)):
            checksums |= {name: self._files[MODEL + name].sha256 for name in needs}
            self._add(MODEL + CHECKSUMS_FILE, [json.dumps(checksums, indent=2).encode()])
        return set(needs)

    def _chunks(self, name: str) -> Iterator[bytes]:
        store, top = self._folder.store, name.partition("/")[0]
        if name == JOB_FILE or (name == _BEST_JOB and self._record.sweep):
            yield self._without_buckets(shareable_text(store.read(name))).encode()
        elif name == _RESOLVED_JOB:
            values = shareable(self._folder.resolved_job() or {})
            yield json.dumps(map_texts(values, self._without_buckets), indent=2).encode()
        elif name == TRIALS or (top == "control" and name.split("/")[1] in _PINS):
            yield json.dumps(map_texts(store.read_json(name), self._without_buckets)).encode()
        elif top == "logs":
            pieces = (
                each[at : at + _LOG_BYTES] for each in store.chunks(name) for at in range(0, len(each), _LOG_BYTES)
            )
            for lines in in_whole_lines(pieces, b"\n\r"):  # A progress bar may never end a line.
                yield self._withheld.from_log(lines.decode(errors="replace")).encode()
        elif top == "metrics":
            for lines in in_whole_lines(store.chunks(name)):
                yield b"".join(map(self._journal_line, lines.splitlines(keepends=True)))
        else:
            yield from store.chunks(name)

    def _journal_line(self, line: bytes) -> bytes:
        if b'"texts"' in line or b'"params"' in line or b'"tags"' in line:
            with contextlib.suppress(ValueError, AttributeError):  # A damaged line stays one.
                entry = json.loads(line)
                texts = entry.keys() & {"texts", "params", "tags"}
                entry |= {key: map_texts(entry[key], self._withheld.from_text) for key in texts}
                return f"{json.dumps(entry)}\n".encode()
        return line

    def _without_buckets(self, text: str) -> str:
        for place in self._buckets:
            # Not s3://team/runs-data for s3://team/runs.
            text = re.sub(rf"s3://(?={re.escape(place)}(?![\w.-]))", _NOT_PACKED, text)
        return text


def _under(name: str, store: Store) -> list[str]:
    return [f"{name}/{each}" for each in store.files()]

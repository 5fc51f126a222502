"""The file in which runs travel: a zip with a folder for each run, and a list of their files with checksums.

Only listed files are read, and under their listed names. So whatever a zip tool adds or renames is never written.
"""

import contextlib
import errno
import hashlib
import json
import re
import stat
import unicodedata
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath
from typing import TypeGuard

from pydantic import BaseModel, NonNegativeInt

from raykiln.errors import InputError
from raykiln.runs.folder import RECORD_FILE, NewerFormat
from raykiln.runs.stored_code import NOT_A_ZIP
from raykiln.storage.store import CHUNK_BYTES

FORMAT = 1
LIST_FILE = "raykiln-archive.json"
_MOST_READ_BYTES = 256 << 20
"""Of a file that is read whole. The list of a million files is smaller."""
_TEXT_ENDINGS = (".json", ".jsonl", ".log", ".txt", ".csv", ".yaml", ".html")
"""The rest is mostly weights, which take long to deflate and hardly shrink."""
_RUN_ID = re.compile(r"\w[\w .()+-]{0,199}")
_ENCRYPTED, _UTF8_NAME = 0x1, 0x800


class PackedFile(BaseModel, frozen=True):
    entry: str
    """Its name in the zip. Files with the same content, such as the base model of several trials, may share one."""
    bytes: NonNegativeInt
    sha256: str


class PackedRun(BaseModel, frozen=True):
    dir: str
    """Where its sender had it."""
    files: dict[str, PackedFile]


class Contents(BaseModel, frozen=True):
    format: int = FORMAT
    runs: dict[str, PackedRun]
    """By id. The first is the one that was packed, and each other comes after its parent."""


def is_run_id(text: object) -> TypeGuard[str]:
    return isinstance(text, str) and bool(_RUN_ID.fullmatch(text))


def stays_inside(name: object) -> bool:
    """Whether it names something under the folder that it is joined to."""
    return isinstance(name, str) and "\0" not in name and not {"", ".", ".."} & set(re.split(r"[/\\]", name))


def in_whole_lines(chunks: Iterable[bytes], ends: bytes = b"\n") -> Iterator[bytes]:
    """The same bytes, cut only at the ends of lines, unless a line is longer than several chunks."""
    rest = b""
    for chunk in chunks:
        data = rest + chunk
        end = max(map(data.rfind, ends)) + 1 or (len(data) if len(data) > 4 * CHUNK_BYTES else 0)
        yield data[:end]
        rest = data[end:]
    yield rest


class ArchiveWriter:
    def __init__(self, path: Path) -> None:
        self._zip = zipfile.ZipFile(path, "w", compresslevel=1)

    def add(self, entry: str, chunks: Iterable[bytes]) -> PackedFile:
        digest, size = hashlib.sha256(), 0
        self._zip.compression = zipfile.ZIP_DEFLATED if entry.endswith(_TEXT_ENDINGS) else zipfile.ZIP_STORED
        # The size is not known beforehand, as a live run's files grow.
        with self._zip.open(entry, "w", force_zip64=True) as file:
            for chunk in chunks:
                digest.update(chunk)
                size += file.write(chunk)
        return PackedFile(entry=entry, bytes=size, sha256=digest.hexdigest())

    def finish(self, contents: Contents) -> None:
        self.add(LIST_FILE, [contents.model_dump_json(indent=1).encode()])

    def close(self) -> None:
        self._zip.close()


class ArchiveReader:
    """Once it is open, every listed name stays inside its run's folder, and the zip has each file at its size."""

    def __init__(self, path: Path, shown: str) -> None:
        """`shown` names the file in messages."""
        self._shown = shown
        with self._reading("it is cut short, or is no zip file"):
            self._zip = zipfile.ZipFile(path)
        try:
            self._entries = self._entries_by_name()
            self.runs = self._contents().runs
            for run_id, run in self.runs.items():
                self._check(run_id, run)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._zip.close()

    def chunks(self, file: PackedFile) -> Iterator[bytes]:
        """It raises at the end if they are not the bytes that were packed. It never gives more than the listed size."""
        digest, size = hashlib.sha256(), 0
        for chunk in self._chunks(self._entries[_comparable(file.entry)]):
            digest.update(chunk)
            size += len(chunk)
            yield chunk
        if (digest.hexdigest(), size) != (file.sha256, file.bytes):
            raise self.damaged(f"{file.entry} has changed since it was packed")

    def read(self, file: PackedFile) -> bytes:
        self._require_small(file.entry, file.bytes)
        return b"".join(self.chunks(file))

    def damaged(self, fault: str) -> InputError:
        return InputError(f"{self._shown} is damaged: {fault}. Copy it again, or ask its sender to pack the run again.")

    def unsafe(self, fault: str) -> InputError:
        return InputError(f"{self._shown} is refused: {fault}. `raykiln pack` writes no such file, so ask who made it.")

    def _entries_by_name(self) -> dict[str, zipfile.ZipInfo]:
        """By their names under the folder that has the list, as someone may have unzipped and zipped it again."""
        entries = {_comparable(_name_of(each)): each for each in self._zip.infolist() if not each.is_dir()}
        for name, each in entries.items():
            if not stays_inside(name):
                raise self.unsafe(f"{name!r} leads outside its folder")
            if stat.S_IFMT(each.external_attr >> 16) not in (0, stat.S_IFREG):
                raise self.unsafe(f"{name!r} is a link or a device")
        lists = sorted((name for name in entries if name.rpartition("/")[2] == LIST_FILE), key=len)
        if not lists:
            raise InputError(f"{self._shown} has no {LIST_FILE}. Give a file that `raykiln pack` wrote.")
        top = lists[0].removesuffix(LIST_FILE)
        if not all(name.startswith(top) for name in lists):
            raise InputError(f"{self._shown} holds several archives. Zip each one's folder alone, and unpack those.")
        return {name.removeprefix(top): each for name, each in entries.items() if name.startswith(top)}

    def _contents(self) -> Contents:
        self._require_small(LIST_FILE, self._entries[LIST_FILE].file_size)
        text = b"".join(self._chunks(self._entries[LIST_FILE]))
        with contextlib.suppress(ValueError, KeyError, TypeError, RecursionError):
            if (version := (values := json.loads(text))["format"]) > FORMAT:
                raise NewerFormat(
                    f"{self._shown} has format version {version}, and this Raykiln reads up to {FORMAT}. "
                    "Upgrade Raykiln to unpack it."
                )
            if (contents := Contents.model_validate(values)).runs:
                return contents
        raise self.damaged(f"{LIST_FILE} cannot be read")

    def _check(self, run_id: str, run: PackedRun) -> None:
        if not is_run_id(run_id):
            raise self.unsafe(f"{run_id!r} is no run's id")
        if RECORD_FILE not in run.files:
            raise self.damaged(f"run {run_id} has no {RECORD_FILE}")
        for name, file in run.files.items():
            if not stays_inside(name):
                raise self.unsafe(f"{name!r} leads outside the folder of run {run_id}")
            if any(str(folder) in run.files for folder in PurePosixPath(name).parents):
                raise self.unsafe(f"{name!r} lies under another file")
            if (entry := self._entries.get(_comparable(file.entry))) is None:
                raise self.damaged(f"{file.entry} is missing")
            if entry.file_size != file.bytes:
                raise self.damaged(f"{file.entry} has {entry.file_size:,} bytes, and was packed with {file.bytes:,}")

    def _require_small(self, name: str, size: int) -> None:
        if size > _MOST_READ_BYTES:
            raise self.unsafe(f"{name} has {size:,} bytes")

    def _chunks(self, entry: zipfile.ZipInfo) -> Iterator[bytes]:
        # With the other methods, `zipfile` expands a whole block in memory, to whatever size.
        if entry.flag_bits & _ENCRYPTED or entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise InputError(f"{self._shown} has a password, or an unusual compression. Zip it again without either.")
        with self._reading(f"{entry.filename} cannot be read"), self._zip.open(entry) as file:
            while chunk := file.read(CHUNK_BYTES):
                yield chunk

    @contextlib.contextmanager
    def _reading(self, fault: str) -> Iterator[None]:
        try:
            yield
        except NOT_A_ZIP:
            raise self.damaged(fault) from None
        except OSError as error:
            if error.errno != errno.EINVAL:  # A damaged offset makes `zipfile` seek before the file's start.
                raise
            raise self.damaged(fault) from None


def _name_of(entry: zipfile.ZipInfo) -> str:
    """Many tools write UTF-8 without saying so, which `zipfile` then reads as code page 437."""
    with contextlib.suppress(UnicodeError):
        return entry.filename if entry.flag_bits & _UTF8_NAME else entry.filename.encode("cp437").decode()
    return entry.filename


def _comparable(name: str) -> str:
    """macOS takes accents apart, PowerShell writes backslashes, and some tools start each name with ./"""
    return unicodedata.normalize("NFC", name).replace("\\", "/").removeprefix("./")

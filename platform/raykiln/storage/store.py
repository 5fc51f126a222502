"""Files under one root. Every write is whole or absent, whenever the writer is killed."""

import contextlib
import errno
import functools
import hashlib
import itertools
import json
import os
import secrets
import shutil
import stat
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, TypeVar

from raykiln.errors import DamagedFile, InputError, StorageError

Chunk = bytes | memoryview
T = TypeVar("T")

CHUNK_BYTES = 8 << 20
_ABSENT = (errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG)
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@dataclass(frozen=True)
class Usage:
    """The room that files take, and when the newest of them was written."""

    bytes: int = 0
    modified: float = 0.0

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(self.bytes + other.bytes, max(self.modified, other.modified))


@dataclass(frozen=True)
class Store:
    """A folder. `S3Store` does the same in a bucket."""

    root: Path
    remote: ClassVar[bool] = False

    def __truediv__(self, name: str) -> "Store":
        return type(self)(self.root / name)

    def __str__(self) -> str:
        return str(self.root)

    @property
    def name(self) -> str:
        return self.root.name

    @property
    def parent(self) -> "Store":
        return type(self)(self.root.parent)

    def path(self, name: str) -> Path:
        """A file that can be opened or memory-mapped on this machine."""
        return self.root / name

    @contextlib.contextmanager
    def reading(self, name: str) -> Iterator[Path]:
        """As `path`, for a file that is needed only inside the block."""
        yield self.path(name)

    def exists(self, name: str) -> bool:
        """A fault of the file system is raised: taken for a missing manifest, it would cost a checkpoint."""
        try:
            os.stat(self.path(name))
        except ValueError:
            return False
        except OSError as error:
            if error.errno in _ABSENT:
                return False
            raise _unreadable(self / name, error) from error
        return True

    def same_place(self, other: "Store") -> bool:
        """Also if one is reached through a link or another mount."""
        with contextlib.suppress(OSError):
            return self == other or (not (self.remote or other.remote) and self.root.samefile(other.root))
        return False

    def is_copy_of(self, original: "Store") -> bool:
        """Whether `original` is another place that is still in use, and was not just moved here."""
        return not self.same_place(original) and (self.remote or original.remote or os.path.isdir(original.root))

    def names(self, after: str = "") -> list[str]:
        """What is directly in the root and sorts behind `after`, in order, without the writes that are under way."""
        try:
            return sorted(name for name in os.listdir(self.root) if name > after and not name.startswith("."))
        except (FileNotFoundError, NotADirectoryError):
            return []

    def files(self, after: str = "") -> dict[str, int]:
        """Every file under the root whose name sorts after `after`, with its size."""

        def refuse(error: OSError) -> None:
            if error.errno not in _ABSENT:
                raise _unreadable(error.filename, error) from error

        sizes = {}
        paths = (Path(folder, name) for folder, _, names in os.walk(self.root, onerror=refuse) for name in names)
        for path in sorted(paths):
            with contextlib.suppress(FileNotFoundError):
                if not path.name.startswith("."):
                    sizes[path.relative_to(self.root).as_posix()] = path.stat().st_size
        return {name: size for name, size in sizes.items() if name > after}

    def read(self, name: str, offset: int = 0, length: int | None = None) -> bytes:
        with self.path(name).open("rb") as file:
            file.seek(offset)
            return file.read(length)

    def chunks(self, name: str) -> Iterator[bytes]:
        return file_chunks(self.path(name))

    def digest(self, name: str) -> str:
        digest = hashlib.sha256()
        for chunk in self.chunks(name):
            digest.update(chunk)
        return digest.hexdigest()

    def version(self, name: str) -> str:
        """Changes whenever the file's content does."""
        return self.digest(name)

    def read_json(self, name: str) -> Any:
        """The file's value, or None if there is no such file."""
        return self.read_as(name, lambda value: value)

    def read_as(self, name: str, build: Callable[[Any], T]) -> T | None:
        """What `build` makes of a JSON file's value, or None if there is no such file."""
        try:
            return build(json.loads(self.read(name)))
        except FileNotFoundError:
            return None
        except (ValueError, TypeError, KeyError, AttributeError):
            raise DamagedFile(f"{self / name} is damaged. Restore it from a copy.") from None

    def read_note(self, name: str, build: Callable[[Any], T]) -> T | None:
        """As `read_as`, for a file that the work can do without: a damaged one gives None too."""
        with contextlib.suppress(DamagedFile):
            return self.read_as(name, build)
        return None

    @contextlib.contextmanager
    def writing(self, name: str, *, durable: bool = True, exclusive: bool = False) -> Iterator[Path]:
        """A temporary file that becomes `name` when the block ends.

        `durable` also survives a power cut. `exclusive` raises FileExistsError rather than replace a file.
        """
        target = self.path(name)
        temporary = target.with_name(f".{secrets.token_hex(6)}.{target.name}")
        with naming_refusals(target.parent):
            target.parent.mkdir(parents=True, exist_ok=True)
            try:
                yield temporary
                if durable:
                    _sync(temporary)
                (os.link if exclusive else os.replace)(temporary, target)
            finally:
                temporary.unlink(missing_ok=True)

    def write(self, name: str, data: bytes, *, durable: bool = True, exclusive: bool = False) -> None:
        with self.writing(name, durable=durable, exclusive=exclusive) as path:
            path.write_bytes(data)

    def write_chunks(self, name: str, chunks: Iterable[Chunk], size: int | None = None) -> None:
        """`size` is their sum, if it is known. A bucket chooses the size of its parts by that."""
        with self.writing(name) as path, path.open("wb") as file:
            file.writelines(chunks)

    def write_json(self, name: str, value: Any, *, durable: bool = True, exclusive: bool = False) -> None:
        self.write(name, f"{json.dumps(value, indent=2)}\n".encode(), durable=durable, exclusive=exclusive)

    def append(self, name: str, data: bytes) -> None:
        self.path(name).parent.mkdir(parents=True, exist_ok=True)
        with self.path(name).open("ab") as file:
            file.write(data)

    def copy_from(self, source: "Store", names: Iterable[str] | None = None, *, link: bool = False) -> None:
        """Copy these files, or all. With `link`, files on one disk share their bytes."""
        for name in source.files() if names is None else names:
            if link and not source.remote:
                with contextlib.suppress(OSError), self.writing(name, durable=False) as path:
                    os.link(source.path(name), path)
            if not (link and self.exists(name)):
                self.write_chunks(name, source.chunks(name))

    def lock(self, name: str) -> contextlib.AbstractContextManager[object]:
        """For a folder on this machine. The kernel frees it when its holder dies, so a killed job holds up no other."""
        from filelock import FileLock

        # Where the kernel has no locks, the library's substitute is a marker file, which can outlive its holder.
        return FileLock(self.root / name, fallback_to_soft=False)

    def write_pauses(self) -> Iterator[float]:
        """The seconds between the writes of something that grows all the time, such as a log."""
        return itertools.repeat(0.5)

    def retry_together(self, calls: Callable[[], T]) -> T:
        """Make several calls to the store. After an outage they start again, so that none acts on an old reading."""
        return calls()

    def last_outage(self) -> tuple[float, float] | None:
        """When the last one that this process saw began and ended."""
        return None

    def settle(self) -> None:
        """Make the names in the root survive a power cut, as their files do."""
        with contextlib.suppress(OSError):  # Some network file systems cannot, and need not.
            _sync(self.root)
            _sync(self.root.parent)

    def remove(self, name: str) -> None:
        """Delete a file or a folder, if it is there. Of a symbolic link, only the link goes."""
        if self.path(name).is_dir() and not self.path(name).is_symlink():
            shutil.rmtree(self.path(name), ignore_errors=True)
        else:
            self.path(name).unlink(missing_ok=True)

    def remove_all(self, names: Iterable[str]) -> None:
        """As `remove`, but it is an error if anything stays. A bucket drops the first 1,000 files in one request."""
        for name in names:
            with naming_refusals(self.root):
                self.remove(name)
            if os.path.lexists(self.root / name):
                raise StorageError(f"{self / name} cannot be deleted. Check the permissions of the folders in it.")

    def is_link(self) -> bool:
        return not self.remote and self.root.is_symlink()

    def names_from(self, start: str) -> list[str]:
        """What is directly in the root and begins so, hidden or not."""
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            return sorted(name for name in os.listdir(self.root) if name.startswith(start))
        return []

    def usage(self) -> dict[str, Usage]:
        """Of every file under the root, hidden ones too. It follows no link, and hard links share their file's size."""
        found = {}
        for folder, folders, names in os.walk(self.root):
            inside = folder[len(str(self.root)) + 1 :]
            for name in (*folders, *names):
                with contextlib.suppress(OSError):
                    if not stat.S_ISDIR((status := os.lstat(os.path.join(folder, name))).st_mode):
                        share = status.st_size // max(status.st_nlink, 1)
                        found[os.path.join(inside, name)] = Usage(share, status.st_mtime)
        return found

    def modified(self, name: str) -> float:
        """When the file was last written, or 0 if it is not there."""
        with contextlib.suppress(FileNotFoundError):
            return os.lstat(self.root / name).st_mtime
        return 0.0


def open_store(location: str | os.PathLike[str]) -> Store:
    """A folder, or `s3://bucket/prefix`."""
    text = os.fspath(location).removeprefix("file://")
    scheme, is_url, rest = text.partition("://")
    if not is_url:
        return Store(Path(os.path.abspath(os.path.expanduser(text))))
    if scheme.lower() != "s3":
        raise InputError(
            f"Runs cannot be kept on {scheme}://. Give s3://BUCKET/PREFIX, or a folder that every node mounts."
        )
    from raykiln.storage.s3 import S3Store

    return S3Store.at(rest)


def file_chunks(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        while chunk := file.read(CHUNK_BYTES):
            yield chunk


def remembered_digest(path: Path) -> str:
    """A file's SHA-256. This process reads it again only once it has been written to."""
    status = path.stat()
    return _digest_as_of(path, status.st_ino, status.st_size, status.st_mtime_ns)


@functools.cache
def _digest_as_of(path: Path, *state: int) -> str:
    return Store(path.parent).digest(path.name)


def _unreadable(place: object, error: OSError) -> StorageError:
    return StorageError(f"{place} cannot be read: {error.strerror}. Check its permissions and its mount.")


@contextlib.contextmanager
def naming_refusals(folder: Path) -> Iterator[None]:
    """Word a full or refusing disk's error. One that comes from reading another file passes as it is."""
    try:
        yield
    except OSError as error:
        concerned = Path(os.fsdecode(error.filename)) if isinstance(error.filename, str | os.PathLike) else None
        here = concerned is not None and (concerned.parent == folder or folder.is_relative_to(concerned))
        if error.errno in _NO_ROOM:
            raise StorageError(f"{folder} cannot be written to: {error.strerror}. Make room there.") from error
        if here and error.errno in (errno.EACCES, errno.EPERM, errno.EROFS, errno.EIO, errno.ENOTDIR):
            advice = "Check its permissions and its mount."
            raise StorageError(f"{folder} cannot be written to: {error.strerror}. {advice}") from error
        raise


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)

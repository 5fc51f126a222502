"""A store in an S3 bucket. It uses boto3, as `pyarrow.fs` has no conditional write, which a lease needs."""

import base64
import contextlib
import functools
import hashlib
import itertools
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, ClassVar, TypeVar

from raykiln.errors import InputError, StorageError
from raykiln.storage.cache import mark_used
from raykiln.storage.home import home
from raykiln.storage.s3_client import Refused, one_try, server
from raykiln.storage.s3_transfer import Replaced, S3Object
from raykiln.storage.store import Chunk, Store, Usage, file_chunks, naming_refusals, remembered_digest

T = TypeVar("T")

_DIGEST_FILE = ".digest.json"
_DELETED_AT_ONCE = 1000


class S3Store(Store):
    """`root` is /bucket/prefix. The server and the credentials come from the environment, as for every AWS tool."""

    remote: ClassVar[bool] = True

    @classmethod
    def at(cls, location: str) -> "S3Store":
        parts = [part for part in location.split("/") if part]
        # The text is not repeated, as it may hold a key.
        if not parts or not re.fullmatch(r"[\w.-]{3,255}", parts[0], re.ASCII) or ".." in parts or "?" in location:
            raise InputError(
                "An S3 address is s3://BUCKET/PREFIX and nothing more. Keys go in AWS_ACCESS_KEY_ID and "
                "AWS_SECRET_ACCESS_KEY, and a server other than Amazon's in AWS_ENDPOINT_URL."
            )
        return cls(Path("/", *parts))

    def __str__(self) -> str:
        return f"s3:/{self.root}"

    def path(self, name: str) -> Path:
        """A copy on this machine, which its processes share and which stays for the next run."""
        key = hashlib.sha256(f"{self / name} {self.version(name)}".encode()).hexdigest()[:32]
        folder = Store(home() / "cache/downloads" / key)
        mark_used(folder.parent, key)
        if not _is_whole(copy := folder.path(Path(name).name)):
            with naming_refusals(folder.root), folder.lock(".lock"):
                if not _is_whole(copy):
                    self._object(name).download(partial := folder.path(".partial"))
                    partial.rename(copy)
                    folder.write_json(_DIGEST_FILE, remembered_digest(copy))
        return copy

    def version(self, name: str) -> str:
        return str(self._object(name).call("head_object")["ETag"])

    @contextlib.contextmanager
    def reading(self, name: str) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(prefix="raykiln-") as scratch:
            self._object(name).download(path := Path(scratch, Path(name).name))
            yield path

    def exists(self, name: str) -> bool:
        try:
            self._object(name).call("head_object")
        except FileNotFoundError:
            return self._has_files(name)
        except Refused:
            self._has_files(name)  # The answer to a HEAD has no body, and this one may say what is wrong.
            raise
        return True

    def names(self, after: str = "") -> list[str]:
        start, keys = len(self._prefix), []
        for page in self._pages(Delimiter="/", **({"StartAfter": self._prefix + after} if after else {})):
            keys += [each["Key"] for each in page.get("Contents", ())]
            keys += [each["Prefix"] for each in page.get("CommonPrefixes", ())]
        names = {key[start:].rstrip("/") for key in keys}
        return sorted(name for name in names if name > after and not name.startswith("."))

    def files(self, after: str = "") -> dict[str, int]:
        pages = self._pages(StartAfter=self._prefix + after) if after else self._pages()
        found = (each for page in pages for each in page.get("Contents", ()) if not each["Key"].endswith("/"))
        return {each["Key"][len(self._prefix) :]: each["Size"] for each in found}

    def read(self, name: str, offset: int = 0, length: int | None = None) -> bytes:
        while True:
            with contextlib.suppress(Replaced):
                return b"".join(self._object(name).chunks(offset, length))

    def chunks(self, name: str) -> Iterator[bytes]:
        return self._object(name).chunks()

    @contextlib.contextmanager
    def writing(self, name: str, *, durable: bool = True, exclusive: bool = False) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(prefix="raykiln-") as scratch:
            with naming_refusals(Path(scratch)):
                yield (path := Path(scratch, Path(name).name))
            if exclusive:
                self.write(name, path.read_bytes(), exclusive=True)
            else:
                self.write_chunks(name, file_chunks(path), path.stat().st_size)

    def write(self, name: str, data: bytes, *, durable: bool = True, exclusive: bool = False) -> None:
        if exclusive:
            self._object(name).create(data)
        else:
            self.write_chunks(name, [data], len(data))

    def write_chunks(self, name: str, chunks: Iterable[Chunk], size: int | None = None) -> None:
        self._object(name).upload(chunks, size)

    def append(self, name: str, data: bytes) -> None:
        """Writes the whole object again, so it suits one writer and a small file."""
        self.write(name, (self.read(name) if self.exists(name) else b"") + data)

    def copy_from(self, source: Store, names: Iterable[str] | None = None, *, link: bool = False) -> None:
        for name in source.files() if names is None else names:
            if isinstance(source, S3Store):
                self._object(name).copy(source._object(name))
            else:
                self.write_chunks(name, source.chunks(name), source.path(name).stat().st_size)

    def write_pauses(self) -> Iterator[float]:
        """A bucket charges for each write. The first come soon, as someone is watching then."""
        return itertools.chain((1.0, 2.0, 4.0, 8.0), itertools.repeat(12.0))

    def retry_together(self, calls: Callable[[], T]) -> T:
        return server().call(calls)

    def last_outage(self) -> tuple[float, float] | None:
        return server().last_outage

    def settle(self) -> None:
        """An object is durable once it is written."""

    def remove(self, name: str) -> None:
        for each in (name, *(f"{name}/{inner}" for inner in self._under(name).files())):
            self._object(each).call("delete_object")

    def remove_all(self, names: Iterable[str]) -> None:
        keys = []
        for name in names:
            inside = [each["Key"] for page in self._under(name)._pages() for each in page.get("Contents", ())]
            keys += inside or [self._prefix + name]
        for start in range(0, len(keys), _DELETED_AT_ONCE):
            if errors := server().call(functools.partial(self._delete, keys[start : start + _DELETED_AT_ONCE])):
                place, cause = f"s3://{self.root.parts[1]}/{errors[0]['Key']}", errors[0].get("Code")
                raise StorageError(f"{place} cannot be deleted ({cause}). Check the policy of the bucket.")

    def names_from(self, start: str) -> list[str]:
        pages = list(self._pages(Prefix=self._prefix + start, Delimiter="/"))
        keys = [each["Key"] for page in pages for each in page.get("Contents", ())]
        keys += [each["Prefix"] for page in pages for each in page.get("CommonPrefixes", ())]
        return sorted({key[len(self._prefix) :].rstrip("/") for key in keys})

    def usage(self) -> dict[str, Usage]:
        found, start = (each for page in self._pages() for each in page.get("Contents", ())), len(self._prefix)
        return {each["Key"][start:]: Usage(each["Size"], each["LastModified"].timestamp()) for each in found}

    def modified(self, name: str) -> float:
        with contextlib.suppress(FileNotFoundError):
            return float(self._object(name).call("head_object")["LastModified"].timestamp())
        return 0.0

    def _delete(self, keys: list[str]) -> Any:
        with one_try(self) as client:
            client.meta.events.register("before-sign.s3.DeleteObjects", _add_md5, unique_id="raykiln-md5")
            objects = {"Objects": [{"Key": key} for key in keys], "Quiet": True}
            return client.delete_objects(Bucket=self.root.parts[1], Delete=objects).get("Errors")

    @property
    def _prefix(self) -> str:
        return "".join(f"{part}/" for part in self.root.parts[2:])

    def _has_files(self, name: str) -> bool:
        return any(page["KeyCount"] for page in self._under(name)._pages(MaxKeys=1))

    def _under(self, name: str) -> "S3Store":
        return S3Store(self.root / name)

    def _object(self, name: str) -> S3Object:
        return S3Object(self.root.parts[1], self._prefix + name)

    def _pages(self, **options: str | int) -> Iterator[dict[str, Any]]:
        while True:
            yield (page := server().call(functools.partial(self._page, options)))
            if not page["IsTruncated"]:
                return
            options["ContinuationToken"] = page["NextContinuationToken"]

    def _page(self, options: dict[str, str | int]) -> Any:
        with one_try(self) as client:
            return client.list_objects_v2(Bucket=self.root.parts[1], **{"Prefix": self._prefix, **options})


def _add_md5(request: Any, **_: Any) -> None:
    """botocore now sends another checksum in its place, and many servers refuse a deletion that lacks this one."""
    digest = hashlib.md5(request.body, usedforsecurity=False).digest()
    request.headers["Content-MD5"] = base64.b64encode(digest).decode()


def _is_whole(download: Path) -> bool:
    return download.exists() and Store(download.parent).read_note(_DIGEST_FILE, str) == remembered_digest(download)

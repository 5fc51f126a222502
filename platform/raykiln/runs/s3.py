"""A store in an S3 bucket. It uses boto3, as `pyarrow.fs` has no conditional write, which a lease needs."""

import contextlib
import errno
import fcntl
import functools
import hashlib
import io
import os
import re
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, ClassVar

import boto3
from boto3.s3.transfer import TransferConfig
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError, NoCredentialsError, PartialCredentialsError

from raykiln.errors import InputError, StorageError
from raykiln.runs.home import home
from raykiln.runs.store import CHUNK_BYTES, Chunk, Store, file_chunks, naming_refusals, remembered_digest

_TRANSFER = TransferConfig(multipart_chunksize=32 << 20, max_concurrency=4)
_DIGEST_FILE = ".digest.json"
_KEYS = "Check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
_ADVICE = {
    "NoSuchBucket": "Create the bucket, or correct its name.",
    "InvalidAccessKeyId": _KEYS,
    "SignatureDoesNotMatch": _KEYS,
    "ExpiredToken": "Renew the credentials.",
    "AccessDenied": "The credentials must be allowed to list, get, put and delete there.",
}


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
        if not _is_whole(copy := folder.path(Path(name).name)):
            with naming_refusals(folder.root):
                folder.root.mkdir(parents=True, exist_ok=True)
                with folder.path(".lock").open("w") as lock:
                    fcntl.flock(lock, fcntl.LOCK_EX)
                    if not _is_whole(copy):
                        self._download(name, partial := folder.path(".partial"))
                        partial.rename(copy)
                        folder.write_json(_DIGEST_FILE, remembered_digest(copy))
        return copy

    def version(self, name: str) -> str:
        with self._calling(name) as client:
            return str(client.head_object(**self._object(name))["ETag"])

    @contextlib.contextmanager
    def reading(self, name: str) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(prefix="raykiln-") as scratch:
            self._download(name, path := Path(scratch, Path(name).name))
            yield path

    def exists(self, name: str) -> bool:
        try:
            with self._calling(name) as client:
                client.head_object(**self._object(name))
        except FileNotFoundError:
            return self._has_files(name)
        except StorageError:
            self._has_files(name)  # The answer to a HEAD has no body, and this one may say what is wrong.
            raise
        return True

    def names(self) -> list[str]:
        start, keys = len(self._prefix), []
        for page in self._pages(delimiter="/"):
            keys += [each["Key"] for each in page.get("Contents", ())]
            keys += [each["Prefix"] for each in page.get("CommonPrefixes", ())]
        return sorted(name for name in {key[start:].rstrip("/") for key in keys} if name and not name.startswith("."))

    def files(self) -> dict[str, int]:
        found = (each for page in self._pages() for each in page.get("Contents", ()) if not each["Key"].endswith("/"))
        return {each["Key"][len(self._prefix) :]: each["Size"] for each in found}

    def read(self, name: str, offset: int = 0, length: int | None = None) -> bytes:
        if length == 0:
            return b""
        span = {"Range": f"bytes={offset}-{offset + length - 1 if length else ''}"} if offset or length else {}
        with self._calling(name, tolerate="InvalidRange") as client:
            return bytes(client.get_object(**self._object(name), **span)["Body"].read())
        return b""

    def chunks(self, name: str) -> Iterator[bytes]:
        with self._calling(name) as client:
            yield from client.get_object(**self._object(name))["Body"].iter_chunks(CHUNK_BYTES)

    @contextlib.contextmanager
    def writing(self, name: str, *, durable: bool = True, exclusive: bool = False) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(prefix="raykiln-") as scratch:
            with naming_refusals(Path(scratch)):
                yield (path := Path(scratch, Path(name).name))
            if exclusive:
                self.write(name, path.read_bytes(), exclusive=True)
            else:
                self.write_chunks(name, file_chunks(path))

    def write(self, name: str, data: bytes, *, durable: bool = True, exclusive: bool = False) -> None:
        try:
            with self._calling(name) as client:
                client.put_object(**self._object(name), Body=data, **({"IfNoneMatch": "*"} if exclusive else {}))
        except FileExistsError as error:
            # If an answer was lost, the client's second try has met its own first.
            tries = getattr(error.__cause__, "response", {}).get("ResponseMetadata", {}).get("RetryAttempts")
            if not tries or self.read(name) != data:
                raise

    def write_chunks(self, name: str, chunks: Iterable[Chunk]) -> None:
        with self._calling(name) as client:
            client.upload_fileobj(io.BufferedReader(_Joined(chunks)), **self._object(name), Config=_TRANSFER)

    def append(self, name: str, data: bytes) -> None:
        """Writes the whole object again, so it suits one writer and a small file."""
        self.write(name, (self.read(name) if self.exists(name) else b"") + data)

    def copy_from(self, source: Store, names: Iterable[str] | None = None, *, link: bool = False) -> None:
        for name in source.files() if names is None else names:
            if isinstance(source, S3Store):
                with self._calling(name) as client:
                    client.copy(source._object(name), **self._object(name), Config=_TRANSFER)
            else:
                self.write_chunks(name, source.chunks(name))

    def settle(self) -> None:
        """An object is durable once it is written."""

    def remove(self, name: str) -> None:
        for each in (name, *(f"{name}/{inner}" for inner in self._under(name).files())):
            with self._calling(each) as client:
                client.delete_object(**self._object(each))

    @property
    def _prefix(self) -> str:
        return "".join(f"{part}/" for part in self.root.parts[2:])

    def _has_files(self, name: str) -> bool:
        return any(page["KeyCount"] for page in self._under(name)._pages(MaxItems=1))

    def _under(self, name: str) -> "S3Store":
        return S3Store(self.root / name)

    def _object(self, name: str) -> dict[str, str]:
        return {"Bucket": self.root.parts[1], "Key": self._prefix + name}

    def _pages(self, delimiter: str = "", **limits: int) -> Iterator[dict[str, Any]]:
        wanted = {"Bucket": self.root.parts[1], "Prefix": self._prefix, "Delimiter": delimiter}
        with self._calling("") as client:
            yield from client.get_paginator("list_objects_v2").paginate(**wanted, PaginationConfig=limits)

    def _download(self, name: str, path: Path) -> None:
        with self._calling(name) as client, path.open("wb") as file:
            client.download_fileobj(**self._object(name), Fileobj=file, Config=_TRANSFER)

    @contextlib.contextmanager
    def _calling(self, name: str, tolerate: str = "") -> Iterator[Any]:
        """The client, with its errors turned into those that a folder would raise."""
        place = self / name
        try:
            yield _client(os.getpid(), tuple(each for each in os.environ.items() if each[0].startswith("AWS_")))
        except ClientError as error:
            code, message = (error.response["Error"].get(key, "") for key in ("Code", "Message"))
            if code in ("NoSuchKey", "404"):
                raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(place)) from None
            if code in ("PreconditionFailed", "ConditionalRequestConflict"):
                raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), str(place)) from error
            if code != tolerate:
                advice = _ADVICE.get(code, "Check the bucket's quota and its policy.")
                raise StorageError(f"{place} was refused: {message.rstrip('.')} ({code}). {advice}") from None
        except (NoCredentialsError, PartialCredentialsError):
            raise StorageError(f"There are no credentials for {place}. {_KEYS}") from None
        except BotoCoreError as error:
            advice = "Check AWS_ENDPOINT_URL, AWS_PROFILE and the network."
            raise StorageError(f"{place} cannot be reached ({type(error).__name__}). {advice}") from None


def _is_whole(download: Path) -> bool:
    return download.exists() and Store(download.parent).read_note(_DIGEST_FILE, str) == remembered_digest(download)


@functools.lru_cache(maxsize=4)
def _client(process: int, variables: tuple[tuple[str, str], ...]) -> Any:
    """One for each process and each set of AWS variables."""
    # Checkpoints have their own checksums, and many servers refuse the ones that boto3 would add.
    checksums = {"request_checksum_calculation": "when_required", "response_checksum_validation": "when_required"}
    retries = {"mode": "standard", "total_max_attempts": int(os.environ.get("AWS_MAX_ATTEMPTS") or 4)}
    config = Config(connect_timeout=5, retries=retries, max_pool_connections=32, **checksums)
    try:
        return boto3.Session().client("s3", config=config)
    except ValueError:
        raise InputError("AWS_ENDPOINT_URL is not an address. Write it as in http://storage:9000.") from None


class _Joined(io.RawIOBase):
    """Chunks as one file, so that they are uploaded without a copy on disk."""

    def __init__(self, chunks: Iterable[Chunk]) -> None:
        self._chunks, self._rest = filter(len, chunks), memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._rest = self._rest or memoryview(next(self._chunks, b""))
        count = min(len(buffer), len(self._rest))
        buffer[:count], self._rest = self._rest[:count], self._rest[count:]
        return count

"""Move one object's bytes, so that a broken connection costs a part of them at most.

boto3's own transfers end at the first part that runs out of tries, and cannot wait for minutes.
"""

import contextlib
import errno
import io
import itertools
import os
import secrets
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from raykiln.errors import StorageError, StorageUnavailable
from raykiln.storage.outages import BRIEF_SECONDS, side_by_side, waiting_up_to
from raykiln.storage.s3_client import Refused, one_try, server
from raykiln.storage.store import CHUNK_BYTES, Chunk

PART_BYTES = 32 << 20
MOST_PARTS, LARGEST_PART_BYTES = 10_000, 5 << 30
_AT_ONCE = 4
_READ_BYTES = 1 << 16
_WRITE_ID = "raykiln-write"
"""In an object's metadata. It tells a write whose answer was lost from another writer's, even of the same bytes."""


class Replaced(StorageUnavailable):
    """The object was written anew in the middle of a read."""


def part_sizes(size: int | None) -> Iterator[int]:
    """Equal ones, as some servers demand. For a stream of unknown size they grow."""
    if size is not None:
        return itertools.repeat(max(PART_BYTES, -(-size // MOST_PARTS)))
    return (min(PART_BYTES << (10 * index // MOST_PARTS), LARGEST_PART_BYTES) for index in itertools.count())


@dataclass(frozen=True)
class S3Object:
    bucket: str
    key: str

    def __str__(self) -> str:
        return f"s3://{self.bucket}/{self.key}"

    def call(self, operation: str, **options: Any) -> Any:
        def request() -> Any:
            with one_try(self) as client:
                return getattr(client, operation)(Bucket=self.bucket, Key=self.key, **options)

        return server().call(request)

    def chunks(self, first: int = 0, length: int | None = None, etag: str | None = None) -> Iterator[bytes]:
        with contextlib.closing(_Reader(self, first, length, etag)) as reader:
            try:
                yield from iter(lambda: server().call(reader.read), b"")
            except Refused as refusal:
                if refusal.code == "PreconditionFailed":
                    raise Replaced(f"{self} was replaced while it was read. Try again.") from None
                if refusal.code != "InvalidRange":
                    raise

    def download(self, path: Path) -> None:
        head = self.call("head_object")
        path.write_bytes(b"")

        def fetch(first: int) -> None:
            with path.open("r+b") as file:
                file.seek(first)
                file.writelines(self.chunks(first, PART_BYTES, head["ETag"]))

        side_by_side(fetch, range(0, head["ContentLength"], PART_BYTES), _AT_ONCE)

    def create(self, data: bytes) -> None:
        """Raises FileExistsError if another writer was first."""
        mark = {_WRITE_ID: secrets.token_hex(16)}
        try:
            self.call("put_object", Body=data, IfNoneMatch="*", Metadata=mark)
        except Refused as refusal:
            if refusal.code != "PreconditionFailed":
                raise
            if not self._has(mark):
                raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), str(self)) from None

    def upload(self, chunks: Iterable[Chunk], size: int | None) -> None:
        parts = _regrouped(chunks, part_sizes(size))
        if len(ahead := deque(itertools.islice(parts, 2))) < 2:
            self.call("put_object", Body=b"".join(ahead))
        else:
            bodies = itertools.chain((ahead.popleft() for _ in range(2)), parts)
            self._assemble("upload_part", ({"Body": body} for body in bodies))

    def copy(self, source: "S3Object") -> None:
        """On the server."""
        head = source.call("head_object")
        size, origin = head["ContentLength"], {"CopySource": {"Bucket": source.bucket, "Key": source.key}}
        if size <= (step := next(part_sizes(size))):
            self.call("copy_object", **origin)
        else:
            spans = (f"bytes={first}-{min(first + step, size) - 1}" for first in range(0, size, step))
            same = origin | {"CopySourceIfMatch": head["ETag"]}
            self._assemble("upload_part_copy", (same | {"CopySourceRange": span} for span in spans))

    def _assemble(self, operation: str, parts: Iterable[dict[str, Any]]) -> None:
        mark = {_WRITE_ID: secrets.token_hex(16)}
        upload = self.call("create_multipart_upload", Metadata=mark)["UploadId"]

        def send(part: dict[str, Any]) -> dict[str, Any]:
            answer = self.call(operation, UploadId=upload, **part)
            return {"PartNumber": part["PartNumber"], "ETag": answer.get("CopyPartResult", answer)["ETag"]}

        try:
            numbered = (part | {"PartNumber": number} for number, part in enumerate(parts, start=1))
            sent = side_by_side(send, numbered, _AT_ONCE)
            self.call("complete_multipart_upload", UploadId=upload, MultipartUpload={"Parts": sent})
        except BaseException as error:
            if isinstance(error, Refused) and error.code == "NoSuchUpload" and self._has(mark):
                return
            with contextlib.suppress(StorageError), waiting_up_to(BRIEF_SECONDS):
                self.call("abort_multipart_upload", UploadId=upload)
            raise

    def _has(self, mark: dict[str, str]) -> bool:
        with contextlib.suppress(FileNotFoundError):
            return mark[_WRITE_ID] in self.call("head_object")["Metadata"].values()
        return False


class _Reader:
    """After a break it asks for the rest, of the same version of the object."""

    def __init__(self, source: S3Object, first: int, length: int | None, etag: str | None) -> None:
        self._source, self._next, self._etag = source, first, etag
        self._end = None if length is None else first + length
        self._body: Any = None

    def read(self) -> bytes:
        """Empty at the end."""
        pieces: list[bytes] = []
        try:
            if self._next != self._end:
                with one_try(self._source) as client:
                    self._body = self._body or self._open(client)
                    # In small pieces, as the one that a break falls in is lost.
                    while len(pieces) < CHUNK_BYTES // _READ_BYTES and (piece := self._body.read(_READ_BYTES)):
                        pieces.append(piece)
                        self._next += len(piece)
        except StorageUnavailable:
            self.close()
            if not pieces:
                raise
        return b"".join(pieces)

    def close(self) -> None:
        if self._body:
            self._body.close()
        self._body = None

    def _open(self, client: Any) -> Any:
        options = {"IfMatch": self._etag} if self._etag else {}
        if self._next or self._end:
            options["Range"] = f"bytes={self._next}-{self._end - 1 if self._end else ''}"
        answer = client.get_object(Bucket=self._source.bucket, Key=self._source.key, **options)
        self._etag = answer["ETag"]
        if "ContentLength" in answer:
            self._end = self._next + answer["ContentLength"]
        return answer["Body"]


def _regrouped(chunks: Iterable[Chunk], sizes: Iterator[int]) -> Iterator[bytes]:
    part, size = io.BytesIO(), next(sizes)
    for chunk in chunks:
        rest = memoryview(chunk).cast("B")  # A view of an array would be cut by its rows.
        while rest:
            rest = rest[part.write(rest[: size - part.tell()]) :]
            if part.tell() == size:
                yield part.getvalue()
                part, size = io.BytesIO(), next(sizes)
    if part.tell():
        yield part.getvalue()

"""A file that a user named: its bytes or its text, and errors that give its place."""

import codecs
import contextlib
import io
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import webencodings
from xopen import xopen

from raykiln.errors import InputError

_COMPRESSIONS: dict[str, Any] = {".gz": "gz", ".bz2": "bz2", ".xz": "xz", ".zst": "zst", ".zstd": "zst", ".zip": None}
_CHUNK_BYTES = 1 << 18


@dataclass(frozen=True)
class DataFile:
    path: Path
    key: str = ""
    """The job key that named it, if a job did."""

    @property
    def compression(self) -> str:
        suffix = self.path.suffix.lower()
        return suffix if suffix in _COMPRESSIONS else ""

    @property
    def suffix(self) -> str:
        """The ending that tells the format. In an archive, the name of the file inside counts."""
        if self.compression == ".zip":
            with self.open() as member:
                return Path(member.name).suffix.lower()
        return (self.path.with_suffix("") if self.compression else self.path).suffix.lower()

    @contextlib.contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        """The file's bytes, decompressed. A failure in the block is put down to the file."""
        try:
            if packed := _COMPRESSIONS.get(self.compression):
                file: IO[bytes] = xopen(self.path, "rb", threads=0, format=packed)
            else:
                file = self._only_member() if self.compression else self.path.open("rb")
            with file:
                yield file
        except InputError:
            raise
        except (FileNotFoundError, IsADirectoryError, PermissionError) as error:
            raise self.error(f"cannot be read: {error.strerror}. Check the path.") from None
        except Exception as error:  # Each decompressor has error classes of its own, and so has Arrow.
            raise self.error(f"cannot be read ({error}). Fetch it again, unpack it, or correct its ending.") from None

    def _only_member(self) -> IO[bytes]:
        with zipfile.ZipFile(self.path) as archive:
            names = [name for name in archive.namelist() if not name.endswith("/") and "__MACOSX" not in name]
            if len(names) != 1:
                raise self.error(f"holds {len(names)} files. Unpack it, and name the files in it.")
            return archive.open(names[0])

    def setting(self, name: str) -> str:
        """A key of the reader as this file's user writes it: in a job's `data` section, or bare in a command."""
        return f"data.{name}" if self.key else name

    def error(self, message: str, line: int | None = None) -> InputError:
        return InputError.at(self.key, f"{self.path}{f':{line}' if line else ''} {message}")


def read_text(source: DataFile, encoding: str) -> Iterator[str]:
    """The file's text in chunks, with every line ending as \\n. A byte-order mark wins over `encoding`."""
    # By name, the library would follow the web's rules, under which latin-1 means cp1252.
    marked: Any = webencodings.IncrementalDecoder(webencodings.Encoding(encoding, codecs.lookup(encoding)), "strict")
    decoder, line, chunk = io.IncrementalNewlineDecoder(marked, translate=True), 1, None
    with source.open() as file:
        while chunk != b"":
            try:
                text = decoder.decode(chunk := file.read(_CHUNK_BYTES), final=not chunk)
            except UnicodeError as error:
                raise _not_decodable(source, marked.encoding.name, error, line) from None
            if "\0" in text:
                key = source.setting("encoding")
                advice = f"Save UTF-32 as UTF-8, and for UTF-16 with no byte-order mark set {key} to utf-16-le."
                line += text.count("\n", 0, text.index("\0"))
                raise source.error(f"has zero bytes. Leave it out if it is not text. {advice}", line)
            line += text.count("\n")
            yield text


def read_lines(source: DataFile, encoding: str) -> Iterator[str]:
    """Lines with their ends. Unlike `str.splitlines`, only \\n ends one."""
    parts: list[str] = []
    for text in read_text(source, encoding):
        *whole, rest = text.split("\n")
        for line in whole:
            yield "".join([*parts, line, "\n"])
            parts = []
        parts.append(rest)
    if last := "".join(parts):
        yield last


def _not_decodable(source: DataFile, codec: str, error: UnicodeError, line: int) -> InputError:
    found = ""
    if isinstance(error, UnicodeDecodeError):
        line += error.object.count(b"\n", 0, error.start)
        found = f" (byte 0x{error.object[error.start]:02X})"
    advice = f"Set {source.setting('encoding')} to its encoding, such as cp1252 or latin-1, or save it as UTF-8."
    return source.error(f"is not {codec.upper()} text{found}. {advice}", line)

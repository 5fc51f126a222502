"""The files of a job: the format of each, and its bytes or its text."""

import codecs
import contextlib
import glob
import io
import os
import sysconfig
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Literal

import webencodings
from xopen import xopen

from raykiln.errors import InputError
from raykiln.kinds.llm.data.settings import STDLIB, DataSettings
from raykiln.spec.files import match_files

Format = Literal["text", "json", "csv", "parquet", "tokens"]

_FORMATS: dict[str, Format] = {
    ".jsonl": "json",
    ".ndjson": "json",
    ".json": "json",
    ".csv": "csv",
    ".tsv": "csv",
    ".parquet": "parquet",
    ".bin": "tokens",
    ".npy": "tokens",
}
_COMPRESSIONS: dict[str, Any] = {".gz": "gz", ".bz2": "bz2", ".xz": "xz", ".zst": "zst", ".zstd": "zst", ".zip": None}
_CHUNK_BYTES = 1 << 18


@dataclass(frozen=True)
class Source:
    path: Path
    key: str
    """The job key that named it."""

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

    @property
    def format(self) -> Format:
        return _FORMATS.get(self.suffix, "text")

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
        except Exception as error:  # Each decompressor has error classes of its own, and so has Arrow.
            raise self.error(f"cannot be read ({error}). Fetch it again, unpack it, or correct its ending.") from None

    def _only_member(self) -> IO[bytes]:
        with zipfile.ZipFile(self.path) as archive:
            names = [name for name in archive.namelist() if not name.endswith("/") and "__MACOSX" not in name]
            if len(names) != 1:
                raise self.error(f"holds {len(names)} files. Unpack it, and name the files in it.")
            return archive.open(names[0])

    def error(self, message: str, line: int | None = None) -> InputError:
        return InputError.at(self.key, f"{self.path}{f':{line}' if line else ''} {message}")


def list_sources(data: DataSettings) -> tuple[list[Source], list[Source]]:
    """The training files and the validation files. A file that both name is for validation."""
    train, val = (_match(getattr(data, name), f"data.{name}") for name in ("files", "val_files"))
    held_out = {os.path.realpath(source.path) for source in val}
    train = [source for source in train if os.path.realpath(source.path) not in held_out]
    if data.files and not train:
        raise InputError.at("data.val_files", "names every training file too. Name others, or use val_fraction.")
    tokens = [source for source in train + val if source.format == "tokens"]
    if tokens and (data.dataset or len(tokens) < len(train + val)):
        raise tokens[0].error("holds token ids, and other sources hold text. Use one or the other.")
    return train, val


def _match(patterns: list[str], key: str) -> list[Source]:
    stdlib = glob.escape(sysconfig.get_path("stdlib")) + os.sep
    expanded = [stdlib + each.removeprefix(STDLIB) if each.startswith(STDLIB) else each for each in patterns]
    return [Source(path, key) for path in match_files(expanded, key)]


def read_text(source: Source, encoding: str) -> Iterator[str]:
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
                advice = "Save UTF-32 as UTF-8, and for UTF-16 with no byte-order mark set data.encoding to utf-16-le."
                line += text.count("\n", 0, text.index("\0"))
                raise source.error(f"has zero bytes. Leave it out if it is not text. {advice}", line)
            line += text.count("\n")
            yield text


def read_lines(source: Source, encoding: str) -> Iterator[str]:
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


def _not_decodable(source: Source, codec: str, error: UnicodeError, line: int) -> InputError:
    found = ""
    if isinstance(error, UnicodeDecodeError):
        line += error.object.count(b"\n", 0, error.start)
        found = f" (byte 0x{error.object[error.start]:02X})"
    advice = "Set data.encoding to its encoding, such as cp1252 or latin-1, or save it as UTF-8."
    return source.error(f"is not {codec.upper()} text{found}. {advice}", line)

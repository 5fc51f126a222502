"""The files of a job: the format of each, and its bytes or its text."""

import bz2
import codecs
import glob
import gzip
import io
import lzma
import os
import sys
import sysconfig
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Literal, cast

from raykiln.errors import InputError
from raykiln.kinds.llm.data.settings import STDLIB, DataSettings
from raykiln.spec.encoding import sniff_encoding
from raykiln.spec.files import match_files

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

DAMAGE = (OSError, EOFError, lzma.LZMAError, zlib.error, zipfile.BadZipFile, zstd.ZstdError)
"""What reading a damaged file can raise."""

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
_COMPRESSIONS = (".gz", ".bz2", ".xz", ".zst", ".zstd", ".zip")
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

    def open(self) -> IO[bytes]:
        """The file's bytes, decompressed."""
        match self.compression:
            case ".gz":
                return cast(IO[bytes], gzip.open(self.path))
            case ".bz2":
                return bz2.open(self.path)
            case ".xz":
                return lzma.open(self.path)
            case ".zst" | ".zstd":
                # Large corpora are packed with a window beyond the default limit.
                return cast(IO[bytes], zstd.open(self.path, options={zstd.DecompressionParameter.window_log_max: 31}))
            case ".zip":
                return self._only_member()
        return self.path.open("rb")

    def _only_member(self) -> IO[bytes]:
        try:
            with zipfile.ZipFile(self.path) as archive:
                names = [name for name in archive.namelist() if not name.endswith("/") and "__MACOSX" not in name]
                if len(names) == 1:
                    return archive.open(names[0])
        except (zipfile.BadZipFile, RuntimeError) as error:
            raise self.error(f"cannot be opened ({error}). Unpack it, or fetch it again.") from None
        raise self.error(f"holds {len(names)} files. Unpack it, and name the files in it.")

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


def read_bytes(source: Source) -> Iterator[bytes]:
    try:
        with source.open() as file:
            while chunk := file.read(_CHUNK_BYTES):
                yield chunk
    except DAMAGE as error:
        raise source.error(f"cannot be read ({error}). Fetch it again, or correct its ending.") from None


def read_text(source: Source, encoding: str) -> Iterator[str]:
    """The file's text in chunks, with no byte-order mark and with every line ending as \\n."""
    chunks = read_bytes(source)
    chunk = next(chunks, b"")
    codec = sniff_encoding(chunk[:4096], encoding)
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(codec)(), translate=True)
    line = 1
    while True:
        try:
            text = decoder.decode(chunk, final=not chunk)
        except UnicodeError as error:
            raise _not_decodable(source, codec, error, line) from None
        if "\0" in text:
            advice = "has zero bytes, so it is not text. Leave it out, or set data.encoding if it is UTF-16."
            raise source.error(advice, line + text.count("\n", 0, text.index("\0")))
        line += text.count("\n")
        yield text
        if not chunk:
            return
        chunk = next(chunks, b"")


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
    return source.error(f"is not {codec.removesuffix('-sig').upper()} text{found}. {advice}", line)

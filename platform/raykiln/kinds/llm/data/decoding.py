"""Bytes to text, the same whichever editor or system saved the file."""

import codecs
import io
from collections.abc import Iterator

from raykiln.errors import InputError
from raykiln.kinds.llm.data.sources import DAMAGE, Source
from raykiln.spec.encoding import sniff_encoding

_CHUNK_BYTES = 1 << 18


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

"""Gather a job's text into one memory-mapped `datasets.Dataset`, and split off the validation text."""

import hashlib
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from raykiln.errors import InputError
from raykiln.kinds.llm.data.decoding import read_bytes
from raykiln.kinds.llm.data.documents import Document, cell_text, no_such_field, read_documents
from raykiln.kinds.llm.data.settings import DataSettings
from raykiln.kinds.llm.data.sources import Source
from raykiln.offline import silence_telemetry

silence_telemetry()

import datasets  # noqa: E402

_PIECE_CHARACTERS = 1 << 15
# Tokenizers attach white space to what follows it, so a cut just before it leaves the tokens as they were.
_UP_TO_LAST_WORD_END = re.compile(r".*\S(?=\s)", re.DOTALL)
_FEATURES = {
    "text": "string",
    "characters": "int64",
    "document": "int64",
    "digest": "int64",
    "held_out": "bool",
}


def load_hub_dataset(data: DataSettings) -> Any:
    try:
        return datasets.load_dataset(data.dataset, data.subset, split=data.split)
    except Exception as error:  # `datasets` lets through the errors of the hub's client and of Arrow.
        found = " ".join(str(error).split())[:300].rstrip(".")
        advice = "Check the id, data.subset and data.split. A private one needs `env: {secrets: [HF_TOKEN]}`."
        raise InputError.at("data.dataset", f"{data.dataset} cannot be loaded: {found}. {advice}") from None


def _column(table: Any, field: str) -> Iterator[Document]:
    if field not in table.column_names:
        raise ValueError(no_such_field(field, table.column_names))
    for batch in table.select_columns([field]).iter(1000):
        yield from ([cell_text(value, field)] for value in batch[field])


def _parquet_documents(source: Source, field: str, scratch: Path) -> Iterator[Document]:
    # `datasets` takes a path as a pattern, so it is given a plain name.
    plain = scratch / "source.parquet"
    plain.unlink(missing_ok=True)
    try:
        if source.compression:
            with plain.open("wb") as unpacked:
                unpacked.writelines(read_bytes(source))
        else:
            plain.symlink_to(source.path)
        table = datasets.Dataset.from_parquet(str(plain), streaming=True, cache_dir=str(scratch))
        yield from _column(table, field)
    except (OSError, ValueError) as error:
        ours = type(error) is ValueError
        raise source.error(str(error) if ours else f"is not a Parquet file ({error}). Fetch it again.") from None


def _documents(sources: list[Source], hub_dataset: Any, data: DataSettings, scratch: Path) -> Iterator[Document]:
    if hub_dataset is not None:
        try:
            yield from _column(hub_dataset, data.text_field)
        except ValueError as error:
            raise InputError.at("data.dataset", f"{data.dataset} {error}") from None
    for source in sources:
        if source.format == "parquet":
            yield from _parquet_documents(source, data.text_field, scratch)
        else:
            yield from read_documents(source, data)


def cut_into_pieces(chunks: Iterable[str]) -> Iterator[str]:
    """A document in pieces of bounded length. Where the cuts fall depends on the text alone."""
    rest = ""
    for chunk in chunks:
        rest, start = rest + chunk, 0
        while len(rest) - start > _PIECE_CHARACTERS:
            match = _UP_TO_LAST_WORD_END.match(rest, start, start + _PIECE_CHARACTERS)
            end = match.end() if match else start + _PIECE_CHARACTERS
            yield rest[start:end]
            start = end
        rest = rest[start:]
    if rest:
        yield rest


@dataclass(frozen=True)
class SplitText:
    """Pieces of documents in reading order, cut at one character into training and validation text."""

    table: Any
    cut: int
    dropped: np.ndarray
    """For each piece, whether it is in a copy of a document that reaches the other side of the cut."""
    dropped_documents: int

    def pieces(self, *, validation: bool) -> Iterator[tuple[int, str]]:
        """(document number, text) pairs."""
        lengths = self.table.data["characters"].to_numpy()
        ends = np.cumsum(lengths)
        starts = ends - lengths
        rows = np.flatnonzero(ends > self.cut if validation else starts < self.cut)
        for first in range(0, len(rows), 256):
            part = rows[first : first + 256]
            batch = self.table[int(part[0]) : int(part[-1]) + 1]
            for row, document, text in zip(part, batch["document"], batch["text"], strict=True):
                if not self.dropped[row]:
                    inner_cut = max(0, self.cut - starts[row])
                    yield document, text[inner_cut:] if validation else text[:inner_cut]

    @property
    def characters(self) -> int:
        return int(self.table.data["characters"].to_numpy().sum())


def gather_text(
    train: list[Source], val: list[Source], hub_dataset: Any, data: DataSettings, scratch: Path
) -> SplitText:
    def rows() -> Iterator[dict[str, Any]]:
        number, text = 0, ""
        for held_out, sources, dataset in ((False, train, hub_dataset), (True, val, None)):
            for document in _documents(sources, dataset, data, scratch):
                number += 1
                digest = hashlib.blake2b(digest_size=8)
                for text in cut_into_pieces(document):
                    digest.update(text.encode())
                    so_far = int.from_bytes(digest.digest(), signed=True)
                    yield {
                        "text": text,
                        "characters": len(text),
                        "document": number,
                        "digest": so_far,
                        "held_out": held_out,
                    }
        if not text:
            raise InputError.at("data.dataset" if data.dataset else "data.files", "there is no text. Add some.")

    datasets.disable_progress_bars()
    features = datasets.Features({name: datasets.Value(kind) for name, kind in _FEATURES.items()})
    try:
        table = datasets.Dataset.from_generator(rows, features, cache_dir=str(scratch), fingerprint="text")
    except datasets.exceptions.DatasetGenerationError as error:
        raise error.__cause__ or error from None
    return _split(table, None if val else data.val_fraction)


def _split(table: Any, val_fraction: float | None) -> SplitText:
    lengths, documents, digests, held_out = (table.data[name].to_numpy() for name in list(_FEATURES)[1:])
    cut = int(lengths[~held_out].sum() * (1 - (val_fraction or 0)))

    # A piece's digest covers its document up to there, so the last piece has the whole document's.
    last_pieces = np.flatnonzero(np.diff(documents, append=-1))
    ends, digests = np.cumsum(lengths)[last_pieces], digests[last_pieces]
    starts = np.concatenate([[0], ends[:-1]])
    in_train, in_val = starts < cut, ends > cut
    copies = ~in_val & np.isin(digests, digests[in_val])
    copies |= ~in_train & np.isin(digests, digests[in_train & in_val])
    return SplitText(table, cut, np.repeat(copies, np.diff(last_pieces, prepend=-1)), int(copies.sum()))

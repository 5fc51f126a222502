"""A job's text, as pieces of documents in reading order."""

import hashlib
import itertools
import re
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from raykiln.errors import InputError
from raykiln.kinds.llm.data.chat import Chat
from raykiln.kinds.llm.data.conventions import Conventions
from raykiln.kinds.llm.data.decoding import read_bytes
from raykiln.kinds.llm.data.documents import read_documents
from raykiln.kinds.llm.data.fields import Blame, Document, no_such_field, row_documents
from raykiln.kinds.llm.data.hub import HubRepo
from raykiln.kinds.llm.data.settings import DataSettings
from raykiln.kinds.llm.data.sources import Source
from raykiln.offline import silence_telemetry

_PIECE_CHARACTERS = 1 << 15
# Tokenizers attach white space to what follows it, so a cut just before it leaves the tokens as they were.
_UP_TO_LAST_WORD_END = re.compile(r".*\S(?=\s)", re.DOTALL)

Piece = tuple[int, str]
"""A document's number, and a part of its text."""


def _datasets() -> Any:
    """It takes seconds to import, and plain files do not need it."""
    silence_telemetry()
    import datasets

    datasets.disable_progress_bars()
    return datasets


def load_hub_dataset(repo: HubRepo, data: DataSettings) -> Any:
    datasets = _datasets()
    from datasets.packaged_modules.cache.cache import Cache

    with repo.explaining("Check data.subset and data.split."):
        builder = datasets.load_dataset_builder(repo.name, data.subset, revision=repo.revision)
        # When the hub fails, `datasets` turns to the version that it downloaded last, whichever commit that is.
        if isinstance(builder, Cache) and Path(builder.cache_dir).name != repo.revision:
            raise repo.unreachable("only another commit is on this machine")
        builder.download_and_prepare()
        return builder.as_dataset(split=data.split)


def _column(table: Any, field: str, error: Blame) -> Iterator[Document]:
    if not (columns := [name for name in table.column_names if f"{field}.".startswith(f"{name}.")]):
        raise error(no_such_field(field, table.column_names))
    name = max(columns, key=len)
    for batch in table.select_columns([name]).iter(1000):
        for value in batch[name]:
            yield from row_documents({name: value}, field, error)


def _parquet_documents(source: Source, field: str, scratch: Path) -> Iterator[Document]:
    # `datasets` takes a path as a pattern, so it is given a plain name.
    plain = scratch / "source.parquet"
    try:
        if source.compression:
            with plain.open("wb") as unpacked:
                unpacked.writelines(read_bytes(source))
        else:
            plain.symlink_to(source.path)
        table = _datasets().Dataset.from_parquet(str(plain), streaming=True, cache_dir=str(scratch))
        yield from _column(table, field, source.error)
    except (OSError, ValueError) as error:
        raise source.error(f"is not a Parquet file ({error}). Fetch it again.") from None


def _documents(sources: list[Source], hub_dataset: Any, data: DataSettings) -> Iterator[Document]:
    if hub_dataset is not None:
        yield from _column(
            hub_dataset, data.text_field, lambda message: InputError.at("data.dataset", f"{data.dataset} {message}")
        )
    for source in sources:
        if source.format == "parquet":
            with tempfile.TemporaryDirectory(prefix="raykiln-parquet-") as scratch:
                yield from _parquet_documents(source, data.text_field, Path(scratch))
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


def text_pieces(
    sources: list[Source], hub_dataset: Any, data: DataSettings, conventions: Conventions
) -> Iterator[Piece]:
    for number, document in enumerate(_documents(sources, hub_dataset, data)):
        if isinstance(document, Chat) and conventions.chat_template:
            document = [document.in_template(conventions)]
        yield from ((number, piece) for piece in cut_into_pieces(document))


@dataclass(frozen=True)
class SplitText:
    """A `datasets.Dataset` of pieces in reading order, cut at one character into training and validation text."""

    table: Any
    cut: int
    dropped: np.ndarray
    """For each piece, whether it is in a copy of a document that reaches the other side of the cut."""
    dropped_documents: int

    def pieces(self, *, validation: bool) -> Iterator[Piece]:
        start = 0
        for row, dropped in zip(self.table, self.dropped, strict=True):
            inner_cut, start = max(0, self.cut - start), start + row["characters"]
            if not dropped and (part := row["text"][inner_cut:] if validation else row["text"][:inner_cut]):
                yield row["document"], part

    @property
    def characters(self) -> int:
        return int(self.table.data["characters"].to_numpy().sum())


def gather_text(
    train: list[Source], val: list[Source], hub_dataset: Any, data: DataSettings, scratch: Path
) -> SplitText:
    """One source as a table in the folder `scratch`, to look at. Jobs use `SpooledText`, whose memory is bounded."""
    from raykiln.kinds.llm.data.spool import SpooledText

    scratch.mkdir(parents=True, exist_ok=True)
    folder = Path(tempfile.mkdtemp(dir=scratch))
    text = SpooledText(train, val, hub_dataset, data, Conventions(), folder / "source")
    text.drop_copies(np.unique(text.held_out()))

    def rows() -> Iterator[dict[str, Any]]:
        start = 0
        for document, parts in itertools.groupby(text.all_pieces(), key=lambda piece: piece[0]):
            digest = hashlib.blake2b(digest_size=8)
            for _, part in parts:
                digest.update(part.encode())
                yield {
                    "text": part,
                    "characters": len(part),
                    "document": document + 1,
                    "digest": int.from_bytes(digest.digest(), signed=True),
                    "held_out": bool(val) and start >= text.cut,
                }
                start += len(part)

    table = _datasets().Dataset.from_generator(rows, cache_dir=str(folder), fingerprint="text")
    dropped = np.isin(table.data["document"].to_numpy() - 1, list(text.dropped))
    return SplitText(table, text.cut, dropped, text.dropped_documents)

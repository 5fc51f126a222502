"""A job's text as pieces of documents in reading order, and their ids, made on this machine or on the cluster."""

import functools
import os
import re
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from raykiln.engines.spreading import in_ray_tasks
from raykiln.errors import InputError
from raykiln.kinds.llm.data.corpus import id_dtype
from raykiln.kinds.llm.data.delimited import no_such_field
from raykiln.kinds.llm.data.documents import Blame, Document, read_documents, row_documents
from raykiln.kinds.llm.data.settings import DataSettings
from raykiln.kinds.llm.data.sources import Source, read_bytes
from raykiln.kinds.llm.hf.chat import Chat
from raykiln.kinds.llm.hf.conventions import Conventions
from raykiln.kinds.llm.hf.hub import HubRepo
from raykiln.kinds.llm.hf.tokenizer import Boundaries, vocab_size
from raykiln.offline import silence_telemetry

_BATCH_CHARACTERS = 1 << 20

_Batch = list[tuple[list[int], str]]
"""Each text, after the ids that go before it."""
_PIECE_CHARACTERS = 1 << 15
# Tokenizers attach white space to what follows it, so a cut just before it leaves the tokens as they were.
_UP_TO_LAST_WORD_END = re.compile(r".*\S(?=\s)", re.DOTALL)

Piece = tuple[int, str]
"""A document's number, and a part of its text."""


def in_batches(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    batch, characters = [], 0
    for piece in pieces:
        batch.append(piece)
        # Even a short string costs memory.
        if (characters := characters + len(piece[1]) + 64) >= _BATCH_CHARACTERS:
            yield batch
            batch, characters = [], 0
    if batch:
        yield batch


def encode_pieces(
    pieces: Iterable[Piece], tokenizer: Tokenizer, boundaries: Boundaries, *, on_cluster: bool = False
) -> Iterator[np.ndarray]:
    """The ids, with the boundaries of documents. They do not depend on where they were made."""
    if on_cluster:
        return in_ray_tasks(_encode_in_a_task, tokenizer.to_str(), _marked(pieces, boundaries))
    return map(_Encoder(tokenizer), _marked(pieces, boundaries))


def _marked(pieces: Iterable[Piece], boundaries: Boundaries) -> Iterator[_Batch]:
    last_document, last_text = None, None
    for batch in in_batches(pieces):
        marked = []
        for document, text in batch:
            marked.append(([] if document == last_document else boundaries.before(text, last_text), text))
            last_document, last_text = document, text
        yield marked


class _Encoder:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._dtype = tokenizer, id_dtype(vocab_size(tokenizer))

    def __call__(self, batch: _Batch) -> np.ndarray:
        ids: list[int] = []
        encodings = self._tokenizer.encode_batch_fast([text for _, text in batch], add_special_tokens=False)
        for (before, _), encoding in zip(batch, encodings, strict=True):
            ids += before
            ids += encoding.ids
        return np.array(ids, dtype=self._dtype)


@functools.lru_cache(maxsize=1)
def _encoder_of(description: str) -> _Encoder:
    return _Encoder(Tokenizer.from_str(description))


def _encode_in_a_task(description: str, batch: _Batch) -> np.ndarray:
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # There is a task for each core.
    return _encoder_of(description)(batch)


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

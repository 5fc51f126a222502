"""A job's text as pieces of documents in reading order, and their ids, made on this machine or on the cluster."""

import functools
import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from raykiln.engines.tasks.parallel_map import preflight_map
from raykiln.errors import InputError
from raykiln.kinds.llm.data.corpus import id_dtype, in_batches
from raykiln.kinds.llm.data.delimited import no_such_field
from raykiln.kinds.llm.data.documents import Blame, Document, read_documents, row_documents
from raykiln.kinds.llm.data.settings import DataSettings
from raykiln.kinds.llm.data.sources import Source
from raykiln.kinds.llm.hf.chat import Chat
from raykiln.kinds.llm.hf.conventions import Conventions
from raykiln.kinds.llm.hf.tokenizer import Boundaries, vocab_size
from raykiln.offline import silence_telemetry
from raykiln.storage.hub import HubRepo

_BATCH_CHARACTERS = 1 << 20
_TABLE_ROWS = 1000
_PIECE_CHARACTERS = 1 << 15
# Tokenizers attach white space to what follows it, so a cut just before it leaves the tokens as they were.
_UP_TO_LAST_WORD_END = re.compile(r".*\S(?=\s)", re.DOTALL)

Piece = tuple[int, str]
"""A document's number, and a part of its text."""
_Batch = list[tuple[list[int], str]]
"""Each text, after the ids that go before it."""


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


def _column_name(names: Collection[str], field: str, error: Blame) -> str:
    if not (columns := [name for name in names if f"{field}.".startswith(f"{name}.")]):
        raise error(no_such_field(field, names))
    return max(columns, key=len)


def _parquet_rows(source: Source, field: str) -> Iterator[dict[str, Any]]:
    from pyarrow import parquet

    datasets = _datasets()
    with source.open() as file:
        # Small reads of several columns go to and fro, and a compressed file can go back only by starting again.
        table = parquet.ParquetFile(file, pre_buffer=False, buffer_size=0 if source.compression else 1 << 20)
        name = _column_name(table.schema_arrow.names, field, source.error)
        # `datasets` saves objects of mixed shapes, such as chats with tool calls, as JSON, and decodes them again.
        # It is shown only this column, as it refuses types that another may have, such as a map.
        features = datasets.Features.from_arrow_schema(table.schema_arrow.empty_table().select([name]).schema)
        for batch in table.iter_batches(_TABLE_ROWS, columns=[name], use_threads=False):
            yield from ({name: value} for value in features.decode_column(batch[name].to_pylist(), name))


def _documents(sources: list[Source], hub_dataset: Any, data: DataSettings) -> Iterator[Document]:
    def hub_error(message: str) -> InputError:
        return InputError.at("data.dataset", f"{data.dataset} {message}")

    if hub_dataset is not None:
        name = _column_name(hub_dataset.column_names, data.text_field, hub_error)
        for batch in hub_dataset.select_columns([name]).iter(_TABLE_ROWS):
            for value in batch[name]:
                yield from row_documents({name: value}, data.text_field, hub_error)
    for source in sources:
        if source.format == "parquet":
            for row in _parquet_rows(source, data.text_field):
                yield from row_documents(row, data.text_field, source.error)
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


def piece_batches(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    return in_batches(pieces, lambda piece: len(piece[1]) + 64, _BATCH_CHARACTERS)  # Even a short string costs memory.


def encode_pieces(
    pieces: Iterable[Piece], tokenizer: Tokenizer, boundaries: Boundaries, *, on_cluster: bool = False
) -> Iterator[np.ndarray]:
    """The ids, with the boundaries of documents. They do not depend on where they were made."""
    if on_cluster:
        return preflight_map().stream(_encode_in_a_task, tokenizer.to_str(), _marked(pieces, boundaries))
    return map(_encoder(tokenizer), _marked(pieces, boundaries))


def _marked(pieces: Iterable[Piece], boundaries: Boundaries) -> Iterator[_Batch]:
    last_document, last_text = None, None
    for batch in piece_batches(pieces):
        marked = []
        for document, text in batch:
            marked.append(([] if document == last_document else boundaries.before(text, last_text), text))
            last_document, last_text = document, text
        yield marked


def _encoder(tokenizer: Tokenizer) -> Callable[[_Batch], np.ndarray]:
    dtype = id_dtype(vocab_size(tokenizer))

    def encode(batch: _Batch) -> np.ndarray:
        ids: list[int] = []
        encodings = tokenizer.encode_batch_fast([text for _, text in batch], add_special_tokens=False)
        for (before, _), encoding in zip(batch, encodings, strict=True):
            ids += before + encoding.ids
        return np.array(ids, dtype=dtype)

    return encode


@functools.lru_cache(maxsize=1)
def _encoder_of(description: str) -> Callable[[_Batch], np.ndarray]:
    return _encoder(Tokenizer.from_str(description))


def _encode_in_a_task(description: str, batch: _Batch) -> np.ndarray:
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # There is a task for each core.
    return _encoder_of(description)(batch)

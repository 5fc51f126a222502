"""Turn pieces of text into ids, batch by batch, on this machine's cores or on the cluster's."""

import functools
import os
from collections.abc import Iterable, Iterator

import numpy as np
from tokenizers import Tokenizer

from raykiln.engines.spreading import in_ray_tasks
from raykiln.kinds.llm.data.boundaries import Boundaries
from raykiln.kinds.llm.data.corpus import id_dtype
from raykiln.kinds.llm.data.text import Piece
from raykiln.kinds.llm.data.tokenizer import vocab_size

_BATCH_CHARACTERS = 1 << 20

_Batch = list[tuple[list[int], str]]
"""Each text, after the ids that go before it."""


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

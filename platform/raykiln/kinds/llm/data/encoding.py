"""Turn pieces of text into ids, batch by batch, on this machine's cores or on the cluster's."""

import functools
import os
from collections.abc import Iterable, Iterator

import numpy as np
from tokenizers import Tokenizer

from raykiln.engines.spreading import in_ray_tasks
from raykiln.kinds.llm.data.corpus import id_dtype
from raykiln.kinds.llm.data.text import Piece
from raykiln.kinds.llm.data.tokenizer import separator, vocab_size

_BATCH_CHARACTERS = 1 << 20

_Batch = list[tuple[bool, str]]
"""Each text, after whether a separator goes before it."""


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


def encode_pieces(pieces: Iterable[Piece], tokenizer: Tokenizer, *, on_cluster: bool = False) -> Iterator[np.ndarray]:
    """The ids, with a separator between documents. They do not depend on where they were made."""
    if on_cluster:
        return in_ray_tasks(_encode_in_a_task, tokenizer.to_str(), _marked(pieces))
    return map(_Encoder(tokenizer), _marked(pieces))


def _marked(pieces: Iterable[Piece]) -> Iterator[_Batch]:
    previous = None
    for batch in in_batches(pieces):
        before = [previous, *(document for document, _ in batch)]
        yield [(last not in (None, document), text) for last, (document, text) in zip(before, batch, strict=False)]
        previous = batch[-1][0]


class _Encoder:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._between, self._dtype = tokenizer, separator(tokenizer), id_dtype(vocab_size(tokenizer))

    def __call__(self, batch: _Batch) -> np.ndarray:
        ids: list[int] = []
        encodings = self._tokenizer.encode_batch_fast([text for _, text in batch], add_special_tokens=False)
        for (separated, _), encoding in zip(batch, encodings, strict=True):
            ids += self._between if separated else []
            ids += encoding.ids
        return np.array(ids, dtype=self._dtype)


@functools.lru_cache(maxsize=1)
def _encoder_of(description: str) -> _Encoder:
    return _Encoder(Tokenizer.from_str(description))


def _encode_in_a_task(description: str, batch: _Batch) -> np.ndarray:
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # There is a task for each core.
    return _encoder_of(description)(batch)

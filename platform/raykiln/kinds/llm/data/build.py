"""Make a corpus from text, or from token files."""

import itertools
import logging
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from raykiln.errors import InputError
from raykiln.kinds.llm.data.corpus import finish_corpus, write_ids
from raykiln.kinds.llm.data.settings import DataSettings
from raykiln.kinds.llm.data.sources import Source
from raykiln.kinds.llm.data.token_files import id_chunks, open_token_file
from raykiln.kinds.llm.data.tokenizer import character_tokenizer, separator, train_bpe, vocab_size
from raykiln.runs.store import Store

logger = logging.getLogger(__name__)

_BPE_SAMPLE_CHARACTERS = 100_000_000
_BATCH_CHARACTERS = 1 << 20
_DECODED_TOKENS = 1 << 16


def build_from_text(
    store: Store,
    train: list[Source],
    val: list[Source],
    hub_dataset: Any,
    data: DataSettings,
    tokenizer: Tokenizer | None,
) -> None:
    from raykiln.kinds.llm.data.text import gather_text

    store.path("scratch").mkdir(parents=True)
    text = gather_text(train, val, hub_dataset, data, store.path("scratch"))
    if text.dropped_documents:
        logger.warning("Left out %d copies of documents that are in the validation text.", text.dropped_documents)

    def texts(*, validation: bool) -> Iterator[str]:
        return (piece for _, piece in text.pieces(validation=validation))

    if data.text_tokenizer == "chars":
        tokenizer = character_tokenizer(itertools.chain(texts(validation=False), texts(validation=True)))
    elif tokenizer is None:
        stride = 1 + text.characters // _BPE_SAMPLE_CHARACTERS
        sample = itertools.islice(texts(validation=False), 0, None, stride)
        tokenizer = train_bpe(sample, int(data.text_tokenizer.removeprefix("bpe:")))

    vocab = vocab_size(tokenizer)
    train_tokens = write_ids(store, "train", _encode(text.pieces(validation=False), tokenizer), vocab)
    val_tokens = write_ids(store, "val", _encode(text.pieces(validation=True), tokenizer), vocab)
    val_bytes = sum(len(piece.encode()) for piece in texts(validation=True))
    store.remove("scratch")
    _require_validation(val_tokens, data)
    finish_corpus(store, vocab, tokenizer, train_tokens=train_tokens, val_tokens=val_tokens, val_bytes=val_bytes)


def _encode(pieces: Iterator[tuple[int, str]], tokenizer: Tokenizer) -> Iterator[np.ndarray]:
    between, previous = separator(tokenizer), None
    while batch := _next_batch(pieces):
        ids: list[int] = []
        encodings = tokenizer.encode_batch_fast([text for _, text in batch], add_special_tokens=False)
        for (document, _), encoding in zip(batch, encodings, strict=True):
            ids += between if previous not in (None, document) else []
            ids += encoding.ids
            previous = document
        yield np.array(ids, dtype=np.int64)


def _next_batch(pieces: Iterable[tuple[int, str]]) -> list[tuple[int, str]]:
    batch, characters = [], 0
    for piece in pieces:
        batch.append(piece)
        if (characters := characters + len(piece[1])) >= _BATCH_CHARACTERS:
            break
    return batch


def build_from_ids(
    store: Store, train: list[Source], val: list[Source], data: DataSettings, tokenizer: Tokenizer | None
) -> None:
    given_vocab = vocab_size(tokenizer) if tokenizer else data.vocab_size
    arrays = [open_token_file(source, data, given_vocab) for source in train + val]
    vocab = given_vocab or max(int(ids.max()) for ids in arrays) + 1
    total = sum(map(len, arrays))
    cut = sum(map(len, arrays[: len(train)])) if val else int(total * (1 - data.val_fraction))
    _require_validation(total - cut, data)
    write_ids(store, "train", id_chunks(arrays, 0, cut), vocab)
    write_ids(store, "val", id_chunks(arrays, cut, total), vocab)
    val_bytes = None
    if tokenizer:
        parts = (
            chunk[first : first + _DECODED_TOKENS].tolist()
            for chunk in id_chunks(arrays, cut, total)
            for first in range(0, len(chunk), _DECODED_TOKENS)
        )
        val_bytes = sum(len(tokenizer.decode(part).encode()) for part in parts)
    finish_corpus(store, vocab, tokenizer, train_tokens=cut, val_tokens=total - cut, val_bytes=val_bytes)


def _require_validation(tokens: int, data: DataSettings) -> None:
    if tokens < 2:
        key, advice = ("val_files", "Name more text") if data.val_files else ("val_fraction", "Raise it, or add text")
        message = f"leaves {tokens} validation tokens once repeated documents are left out, and 2 are needed."
        raise InputError.at(f"data.{key}", f"{message} {advice}.")

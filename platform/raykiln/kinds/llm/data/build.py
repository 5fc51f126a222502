"""Make a corpus from text, or from token files."""

import itertools
import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from raykiln.engines.spreading import on_a_cluster
from raykiln.errors import InputError
from raykiln.kinds.llm.data.corpus import Part, finish_corpus, write_ids
from raykiln.kinds.llm.data.encoding import encode_pieces
from raykiln.kinds.llm.data.settings import DataSettings, blaming
from raykiln.kinds.llm.data.sources import Source
from raykiln.kinds.llm.data.spool import SpooledText
from raykiln.kinds.llm.data.text import Piece
from raykiln.kinds.llm.data.token_files import id_chunks, open_token_file
from raykiln.kinds.llm.data.tokenizer import character_tokenizer, train_bpe, unknown_characters, vocab_size
from raykiln.runs.activity import Activity
from raykiln.runs.store import Store

logger = logging.getLogger(__name__)

_BPE_SAMPLE_CHARACTERS = 100_000_000
_CLUSTER_CHARACTERS = 8_000_000
"""Less is done before Ray's workers have started."""
_DECODED_TOKENS = 1 << 16


@dataclass(frozen=True)
class Text:
    """One source, found and ready to be read."""

    data: DataSettings
    train: list[Source]
    val: list[Source]
    hub_dataset: Any


def build_from_text(
    store: Store,
    train: list[Source],
    val: list[Source],
    hub_dataset: Any,
    data: DataSettings,
    tokenizer: Tokenizer | None,
) -> None:
    build_from_mix(store, {"": Text(data, train, val, hub_dataset)}, data, tokenizer)


def build_from_mix(store: Store, sources: Mapping[str, Text], data: DataSettings, tokenizer: Tokenizer | None) -> None:
    """The sources of a mix lie one after another in each of the two files."""
    store.path("scratch").mkdir(parents=True)
    texts: dict[str, SpooledText] = {}
    for name, each in sources.items():
        with blaming(name):
            texts[name] = SpooledText(
                each.train, each.val, each.hub_dataset, each.data, store.path(f"scratch/{len(texts)}")
            )
    held_out = np.unique(np.concatenate([text.held_out() for text in texts.values()]))
    if dropped := sum(text.drop_copies(held_out) for text in texts.values()):
        logger.warning("Left out %d copies of documents that are in the validation text.", dropped)

    tokenizer = tokenizer or _learn_tokenizer(list(texts.values()), data.text_tokenizer)
    characters, vocab = sum(text.characters for text in texts.values()), vocab_size(tokenizer)
    on_cluster = on_a_cluster() and characters > _CLUSTER_CHARACTERS
    tokenising = Activity("tokenising on the cluster" if on_cluster else "tokenising", characters)
    counts = {name: {"train_tokens": 0, "val_tokens": 0, "val_bytes": 0} for name in texts}
    unknown: set[str] = set()

    def pieces(name: str, part: Part) -> Iterator[Piece]:
        for document, text in texts[name].pieces(validation=part == "val"):
            tokenising.advance(len(text))
            unknown.update(unknown_characters(tokenizer, text))
            counts[name]["val_bytes"] += len(text.encode()) if part == "val" else 0
            yield document, text

    def chunks(part: Part) -> Iterator[np.ndarray]:
        for name in texts:
            for chunk in encode_pieces(pieces(name, part), tokenizer, on_cluster=on_cluster):
                counts[name][f"{part}_tokens"] += len(chunk)
                yield chunk

    write_ids(store, "train", chunks("train"), vocab)
    write_ids(store, "val", chunks("val"), vocab)
    store.remove("scratch")
    if unknown:
        logger.warning("Left out the characters that the tokenizer lacks: %r", "".join(sorted(unknown))[:200])
    for name, each in sources.items():
        with blaming(name):
            _require_validation(counts[name]["val_tokens"], each.data)
    totals = {key: sum(each[key] for each in counts.values()) for key in ("train_tokens", "val_tokens", "val_bytes")}
    finish_corpus(store, vocab, tokenizer, **totals, **({"mix": counts} if data.mix else {}))


def _learn_tokenizer(texts: list[SpooledText], name: str) -> Tokenizer:
    Activity("learning the tokenizer")

    def strings(*, validation: bool) -> Iterator[str]:
        return (piece for text in texts for _, piece in text.pieces(validation=validation))

    if name == "chars":
        return character_tokenizer(itertools.chain(strings(validation=False), strings(validation=True)))
    stride = 1 + sum(text.characters for text in texts) // _BPE_SAMPLE_CHARACTERS
    return train_bpe(itertools.islice(strings(validation=False), 0, None, stride), int(name.removeprefix("bpe:")))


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

"""Make a corpus of text or token files, once. It is kept under a key made of their content and the tokenizer."""

import hashlib
import itertools
import json
import logging
from collections.abc import Iterator, Mapping
from dataclasses import asdict, replace
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from raykiln.engines.tasks.parallel_map import preflight_map
from raykiln.errors import InputError
from raykiln.kinds.llm.data.corpus import DESCRIPTION_FILE, Corpus, Part, finish_corpus, write_ids
from raykiln.kinds.llm.data.overlap import merged, outside
from raykiln.kinds.llm.data.pieces import Piece, encode_pieces, load_hub_dataset
from raykiln.kinds.llm.data.settings import DataSettings, blaming
from raykiln.kinds.llm.data.sources import list_sources
from raykiln.kinds.llm.data.spool import SpooledText, Text, drop_passages, leaked_ids, nothing_left
from raykiln.kinds.llm.data.token_files import id_chunks, open_token_file
from raykiln.kinds.llm.hf.conventions import Conventions
from raykiln.kinds.llm.hf.tokenizer import (
    LARGEST_LOSS,
    Boundaries,
    character_tokenizer,
    fixed_tokenizer,
    loss_notes,
    lost_share,
    train_bpe,
    unknown_characters,
    vocab_size,
)
from raykiln.runs.checkpoints import file_digest
from raykiln.runs.logs import Activity
from raykiln.storage.cache import cached
from raykiln.storage.hub import HubRepo
from raykiln.storage.store import Store

logger = logging.getLogger(__name__)

_VERSION = 2
"""Part of the key. Raise it whenever the same input would give other files."""
_BPE_SAMPLE_CHARACTERS = 100_000_000
_BPE_SAMPLE_UNSPACED_BYTES = 20_000_000
"""The trainer holds each distinct word once, at about 90 bytes a byte. In text without spaces no word repeats."""
_UNSPACED_BYTES_PER_TOKEN = 1000
"""On DNA, a larger sample only takes longer: the text gets no shorter."""
_CLUSTER_CHARACTERS = 8_000_000
"""Less is done before Ray's workers have started."""
_DECODED_TOKENS = 1 << 16


def prepare_corpus(
    data: DataSettings, cache: Store, usual: Conventions | None = None, *, first_rules: bool = False
) -> Corpus:
    """`usual` stands in for the conventions that the tokenizer does not bring.

    `first_rules` gives the ids of version 1, which a run that began on them needs in order to resume: all quotes are
    CSV's, only whole documents are kept out of training, BPE learns from whole words, and no start token is added.
    """
    tokenizer, conventions = (None, Conventions()) if data.learns_tokenizer else fixed_tokenizer(data.tokenizer, cache)
    conventions = conventions.over(usual or Conventions())
    sources, recipes = {}, {}
    inputs: dict[str, str] = {}
    for name, settings in data.sources().items():
        with blaming(name):
            source = settings.model_copy(update={"quotes": "csv"}) if first_rules else settings
            sources[name], recipes[name], found = _find(source)
        inputs |= found
    recipe: dict[str, Any] = {"mix": list(recipes.items())} if data.mix else recipes[""]
    recipe["version"] = 1 if first_rules else _VERSION
    recipe["tokenizer"] = tokenizer.to_str() if tokenizer else data.text_tokenizer
    if tokenizer:
        marks = [asdict(Boundaries.of(tokenizer, conventions)), conventions.special_tokens(), conventions.chat_template]
        recipe["marks"] = marks
    key = hashlib.sha256(json.dumps(recipe, sort_keys=True).encode()).hexdigest()[:32]

    def build(store: Store) -> None:
        logger.info("Tokenising the text.")
        if (only := sources.get("")) and any(source.format == "tokens" for source in only.train + only.val):
            _build_from_ids(store, only, tokenizer, first_rules=first_rules)
        else:
            texts = {name: _downloaded(name, text) for name, text in sources.items()}
            _build_from_text(store, texts, data, tokenizer, conventions, first_rules=first_rules)

    store = cached(cache / "tokens", key, build)
    if tokenizer:
        label = data.tokenizer.partition("@")[0] if data.has_hub_tokenizer else data.tokenizer
        inputs[f"the tokenizer {label}"] = hashlib.sha256(tokenizer.to_str().encode()).hexdigest()
    corpus = Corpus(store, **store.read_json(DESCRIPTION_FILE), conventions=conventions, inputs=inputs)
    logger.info("%d training and %d validation tokens in %s.", corpus.train_tokens, corpus.val_tokens, store)
    return corpus


def _find(data: DataSettings) -> tuple[Text, dict[str, Any], dict[str, str]]:
    """A source, all that its ids depend on but the tokenizer, and the digest of each input. It downloads nothing."""
    train, val = list_sources(data)
    repo = HubRepo.at(data.dataset, "dataset", "data.dataset") if data.dataset else None
    digests = {source: file_digest(source.path) for source in train + val}
    if any(source.format == "tokens" for source in train):
        # A second copy of a file could put the same ids on both sides. Text is compared by document, later.
        first_copies = set({digests[source]: source for source in reversed(val + train)}.values())
        for copy in set(train + val) - first_copies:
            logger.warning("Left out %s, which is a copy of another file.", copy.path)
        train, val = ([source for source in part if source in first_copies] for part in (train, val))
    recipe = {
        "files": [[(digests[source], source.suffix, source.compression) for source in part] for part in (train, val)],
        "dataset": [str(repo), data.subset, data.split] if repo else None,
        **data.model_dump(include={"val_fraction", "text_field", "encoding", "quotes", "vocab_size", "token_dtype"}),
    }
    if data.delimiter != "auto":  # At its default it leaves the keys of stored corpora as they are.
        recipe["delimiter"] = data.delimiter
    inputs = {str(source.path): digest for source, digest in digests.items()}
    if repo:
        inputs[f"the data set {repo.name}"] = hashlib.sha256(json.dumps(recipe["dataset"]).encode()).hexdigest()
        data = data.model_copy(update={"dataset": str(repo)})
    return Text(data, train, val), recipe, inputs


def _downloaded(name: str, text: Text) -> Text:
    if not text.data.dataset:
        return text
    with blaming(name):
        repo = HubRepo.at(text.data.dataset, "dataset", "data.dataset")
        return replace(text, hub_dataset=load_hub_dataset(repo, text.data))


def _build_from_text(
    store: Store,
    sources: Mapping[str, Text],
    data: DataSettings,
    tokenizer: Tokenizer | None,
    conventions: Conventions,
    *,
    first_rules: bool = False,
) -> None:
    """The sources of a mix lie one after another in each of the two files."""
    store.path("scratch").mkdir(parents=True)
    texts: dict[str, SpooledText] = {}
    for name, each in sources.items():
        with blaming(name):
            texts[name] = SpooledText(each, conventions, store.path(f"scratch/{len(texts)}"))
    held_out = np.unique(np.concatenate([text.held_out() for text in texts.values()]))
    dropped = sum(text.drop_copies(held_out) for text in texts.values())
    notes = [f"Left out {dropped:,} copies of documents that are in the validation text."] * bool(dropped)
    notes += [] if first_rules else drop_passages(list(texts.values()))
    for name, text in texts.items():
        if text.has_val_files and text.cut and next(text.pieces(validation=False), None) is None:
            with blaming(name):
                raise nothing_left()

    tokenizer = tokenizer or _learn_tokenizer(list(texts.values()), data.text_tokenizer, whole_words=first_rules)
    boundaries = Boundaries.of(tokenizer, Conventions() if first_rules else conventions)
    boundaries = Boundaries(boundaries.end) if first_rules else boundaries
    characters, vocab = sum(text.characters for text in texts.values()), vocab_size(tokenizer)
    on_cluster = preflight_map().tasks > 0 and characters > _CLUSTER_CHARACTERS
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
            for chunk in encode_pieces(pieces(name, part), tokenizer, boundaries, on_cluster=on_cluster):
                counts[name][f"{part}_tokens"] += len(chunk)
                yield chunk

    write_ids(store, "train", chunks("train"), vocab)
    write_ids(store, "val", chunks("val"), vocab)
    lost = max(lost_share(tokenizer, (piece for _, piece in text.pieces(validation=True))) for text in texts.values())
    notes += loss_notes(lost, "val/bits_per_byte")
    store.remove("scratch")
    if unknown:
        logger.warning("Left out the characters that the tokenizer lacks: %r", "".join(sorted(unknown))[:200])
    for name, each in sources.items():
        with blaming(name):
            _require_validation(counts[name]["val_tokens"], each.data)
    totals = {key: sum(each[key] for each in counts.values()) for key in ("train_tokens", "val_tokens", "val_bytes")}
    totals["val_bytes"] = totals["val_bytes"] if lost <= LARGEST_LOSS else 0
    mix = counts if data.mix else {}
    finish_corpus(store, vocab, tokenizer, **totals, mix=mix, start_tokens=len(boundaries.start), notes=notes)


def _learn_tokenizer(texts: list[SpooledText], name: str, *, whole_words: bool) -> Tokenizer:
    Activity("learning the tokenizer")

    def strings(*, validation: bool) -> Iterator[str]:
        return (piece for text in texts for _, piece in text.pieces(validation=validation))

    if name == "chars":
        return character_tokenizer(itertools.chain(strings(validation=False), strings(validation=True)))
    stride = 1 + sum(text.characters for text in texts) // _BPE_SAMPLE_CHARACTERS
    size = int(name.removeprefix("bpe:"))

    def sample() -> Iterator[str]:
        return itertools.islice(strings(validation=False), 0, None, stride)

    if whole_words:
        return train_bpe(sample(), size, whole_words=True)
    unspaced = sum(len(piece.encode()) for piece in sample() if _is_unspaced(piece))
    every = 1 + unspaced // min(_BPE_SAMPLE_UNSPACED_BYTES, _UNSPACED_BYTES_PER_TOKEN * size)
    turns = itertools.cycle(range(every))
    return train_bpe((piece for piece in sample() if not _is_unspaced(piece) or next(turns) == 0), size)


def _is_unspaced(piece: str) -> bool:
    return 50 * (piece.count(" ") + 1) < len(piece)


def _build_from_ids(store: Store, files: Text, tokenizer: Tokenizer | None, *, first_rules: bool) -> None:
    data, train, val = files.data, files.train, files.val
    given_vocab = vocab_size(tokenizer) if tokenizer else data.vocab_size
    arrays = [open_token_file(source, data, given_vocab) for source in train + val]
    vocab = given_vocab or max(int(ids.max()) for ids in arrays) + 1
    total = sum(map(len, arrays))
    cut = sum(map(len, arrays[: len(train)])) if val else int(total * (1 - data.val_fraction))
    _require_validation(total - cut, data)
    holes, notes = (merged([]), []) if first_rules else leaked_ids(arrays, cut, named=bool(val))
    kept = (chunk for start, end in outside(holes, 0, cut) for chunk in id_chunks(arrays, start, end))
    if not (train_tokens := write_ids(store, "train", kept, vocab)) and val:
        raise nothing_left()
    write_ids(store, "val", id_chunks(arrays, cut, total), vocab)
    val_bytes = None
    if tokenizer:
        parts = (
            chunk[first : first + _DECODED_TOKENS].tolist()
            for chunk in id_chunks(arrays, cut, total)
            for first in range(0, len(chunk), _DECODED_TOKENS)
        )
        val_bytes = sum(len(tokenizer.decode(part).encode()) for part in parts)
    finish_corpus(
        store, vocab, tokenizer, train_tokens=train_tokens, val_tokens=total - cut, val_bytes=val_bytes, notes=notes
    )


def _require_validation(tokens: int, data: DataSettings) -> None:
    if tokens < 2:
        key, advice = ("val_files", "Name more text") if data.val_files else ("val_fraction", "Raise it, or add text")
        message = f"leaves {tokens} validation tokens once repeated documents are left out, and 2 are needed."
        raise InputError.at(f"data.{key}", f"{message} {advice}.")

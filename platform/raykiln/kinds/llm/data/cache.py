"""Tokenise once. A corpus is kept under a key made of the files' content and the tokenizer."""

import hashlib
import json
import logging
from dataclasses import asdict, replace
from typing import Any

from raykiln.kinds.llm.data.build import Text, build_from_ids, build_from_mix
from raykiln.kinds.llm.data.corpus import Corpus
from raykiln.kinds.llm.data.pieces import load_hub_dataset
from raykiln.kinds.llm.data.settings import DataSettings, blaming
from raykiln.kinds.llm.data.sources import list_sources
from raykiln.kinds.llm.hf.conventions import Conventions
from raykiln.kinds.llm.hf.hub import HubRepo, without_revision
from raykiln.kinds.llm.hf.tokenizer import Boundaries, fixed_tokenizer
from raykiln.runs.checkpoints import file_digest
from raykiln.storage.cache import cached
from raykiln.storage.store import Store

logger = logging.getLogger(__name__)

_VERSION = 2
"""Part of the key. Raise it whenever the same input would give other files."""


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
            sources[name], recipes[name], found = _find(
                settings.model_copy(update={"quotes": "csv"}) if first_rules else settings
            )
        inputs |= found
    recipe = {"mix": list(recipes.items())} if data.mix else recipes[""]
    recipe |= {"version": _VERSION, "tokenizer": tokenizer.to_str() if tokenizer else data.text_tokenizer}
    if tokenizer:
        marks = [asdict(Boundaries.of(tokenizer, conventions)), conventions.special_tokens(), conventions.chat_template]
        recipe["marks"] = marks
    if first_rules:
        recipe["version"] = 1
    key = hashlib.sha256(json.dumps(recipe, sort_keys=True).encode()).hexdigest()[:32]

    def build(store: Store) -> None:
        logger.info("Tokenising the text.")
        if (only := sources.get("")) and any(source.format == "tokens" for source in only.train + only.val):
            build_from_ids(store, only.train, only.val, data, tokenizer, first_rules=first_rules)
        else:
            texts = {name: _downloaded(name, text) for name, text in sources.items()}
            build_from_mix(store, texts, data, tokenizer, conventions, first_rules=first_rules)

    corpus = Corpus.open(cached(cache / "tokens", key, build))
    logger.info("%d training and %d validation tokens in %s.", corpus.train_tokens, corpus.val_tokens, corpus.store)
    if tokenizer:
        label = without_revision(data.tokenizer) if data.has_hub_tokenizer else data.tokenizer
        inputs[f"the tokenizer {label}"] = hashlib.sha256(tokenizer.to_str().encode()).hexdigest()
    return replace(corpus, conventions=conventions, inputs=inputs)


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
    return Text(data, train, val, None), recipe, inputs


def _downloaded(name: str, text: Text) -> Text:
    if not text.data.dataset:
        return text
    with blaming(name):
        repo = HubRepo.at(text.data.dataset, "dataset", "data.dataset")
        return replace(text, hub_dataset=load_hub_dataset(repo, text.data))

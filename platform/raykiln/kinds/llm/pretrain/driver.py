"""The driver's side of `llm.pretrain`."""

import contextlib
from dataclasses import replace
from typing import Any

import numpy as np

from raykiln.kinds.llm.data.build import prepare_corpus
from raykiln.kinds.llm.data.corpus import Corpus
from raykiln.kinds.llm.data.quick import too_short
from raykiln.kinds.llm.data.settings import blaming
from raykiln.kinds.llm.data.sources import list_sources
from raykiln.kinds.llm.hf.conventions import TOKENIZER_FILE, Conventions
from raykiln.kinds.llm.hf.tokenizer import fixed_tokenizer
from raykiln.kinds.llm.model.shape import AnyShape
from raykiln.kinds.llm.pretrain.plan import exact_plan
from raykiln.kinds.llm.pretrain.settings import PretrainJob, hub_pins
from raykiln.kinds.llm.start import Start, prepare_start
from raykiln.runs.pins import as_pinned
from raykiln.sdk import Attempt, InputError, Prepared, RunFolder, Store, train_on_ray
from raykiln.spec.validation import validate

_FIRST_RULES = (
    "This run goes on with the tokens that an earlier Raykiln made of its data. A new run gets other ones, and among "
    "them no passage of the validation text."
)


def preflight(job: PretrainJob, workers: int, cache: Store, begun_on: str | None = None) -> Prepared:
    """Its `data` is the corpus, or with `model.init_from` or `model.config` the corpus and the model to start from.

    `begun_on` is the fingerprint of the data that the run has been trained on so far.
    """
    corpus, start = _prepare_as_begun(job, cache, begun_on)
    for name, source in job.data.sources().items():
        if (tokens := corpus.sources()[name]["train_tokens"]) <= job.model.context:
            with blaming(name):
                raise too_short(source, f"{tokens:,} tokens", job.model.context, corpus.notes)
    plan = exact_plan(job, workers, corpus, job.shape_from(start.shape) if start else job.model.shape(corpus.vocab))
    return Prepared(plan, corpus.fingerprint, (corpus, start) if start else corpus, corpus.inputs)


def _prepare_as_begun(job: PretrainJob, cache: Store, begun_on: str | None) -> tuple[Corpus, Start | None]:
    def by_first_rules() -> tuple[Corpus, Start | None] | None:
        with contextlib.suppress(InputError):
            corpus, start = _prepare(job, cache, first_rules=True)
            if corpus.fingerprint == begun_on:
                # A model from scratch has only ever seen the end token that those rules chose.
                conventions = corpus.conventions if start else Conventions()
                return replace(corpus, conventions=conventions, notes=[_FIRST_RULES]), start
        return None

    try:
        current = _prepare(job, cache)
    except InputError:
        if earlier := begun_on and by_first_rules():
            return earlier
        raise
    return current if begun_on in (None, current[0].fingerprint) else by_first_rules() or current


def _prepare(job: PretrainJob, cache: Store, *, first_rules: bool = False) -> tuple[Corpus, Start | None]:
    if not job.model.init_from:
        corpus = prepare_corpus(job.data, cache, first_rules=first_rules)
        if job.model.config is None:
            return corpus, None
        from raykiln.kinds.llm.pretrain.configured import new_start  # It imports transformers.

        return corpus, new_start(job, corpus, cache)
    data, start = job.data, prepare_start(job.model.init_from, cache, job.model.allowed("model."), job.optimizer.blocks)
    own = str(start.store.path(TOKENIZER_FILE)) if start.store.exists(TOKENIZER_FILE) else None
    if own and data.tokenizer == "auto":
        data = data.model_copy(update={"tokenizer": own, "vocab_size": None})
    elif own and fixed_tokenizer(own)[0].get_vocab() != fixed_tokenizer(data.tokenizer, cache)[0].get_vocab():
        raise InputError.at("data.tokenizer", f"is not the tokenizer of {job.model.init_from}. Remove it, to use that.")
    elif data.learns_tokenizer and not any(each.format == "tokens" for each in list_sources(data)[0]):
        raise InputError.at("data.tokenizer", f"is needed, as {job.model.init_from} has none. Name the one it used.")
    corpus = prepare_corpus(data, cache, start.conventions, first_rules=first_rules)
    if corpus.vocab > start.shape.vocab:
        advice = "Give the tokenizer, or the ids, that the model was trained with."
        raise InputError.at(
            "data", f"has {corpus.vocab:,} kinds of token, and the model {start.shape.vocab:,}. {advice}"
        )
    return corpus, start


def validation_tokens(run: RunFolder, cache: Store) -> np.ndarray:
    try:
        job = validate(run.job_document(), PretrainJob)
        job = as_pinned(run, job, hub_pins(job))
        return _prepare_as_begun(job, cache, run.record().data_fingerprint)[0].tokens("val")
    except InputError as error:
        raise InputError(f"The run's own text cannot be read, so name some files. {error}") from None


def run(attempt: Attempt[PretrainJob]) -> dict[str, Any]:
    is_any = not isinstance(attempt.data, Corpus) and isinstance(attempt.data[1].shape, AnyShape)
    return train_on_ray(f"raykiln.kinds.llm.pretrain.{'any_task:AnyTask' if is_any else 'task:PretrainTask'}", attempt)

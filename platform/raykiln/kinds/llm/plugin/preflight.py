"""What a job needs before any worker starts: the base, the rows, and a vocabulary whose cache fits."""

import hashlib
from dataclasses import dataclass

import numpy as np

from raykiln.kinds.llm.base import Base, context_of, prepare_base
from raykiln.kinds.llm.data.pairs import Examples, Pairs, prepare_pairs
from raykiln.kinds.llm.plugin.kind import describe
from raykiln.kinds.llm.plugin.settings import PluginJob
from raykiln.kinds.llm.plugin.vocabulary import Row, Vocabulary
from raykiln.sdk import InputError, Plan, Prepared, Store
from raykiln.spec.files import blaming

_USUAL_CONTEXT = 2048
_FEWEST_STEERED = 64
_LOW_COVERAGE = 0.9
_FEW_VAL_ROWS = 10


@dataclass(frozen=True)
class Inputs:
    base: Base
    pairs: Pairs
    vocabulary: Vocabulary
    size: int
    """The number of the base's logits."""
    context: int
    max_tokens: int


def rows_of(examples: Examples) -> list[Row]:
    return [Row.of(*examples[index]) for index in range(len(examples))]


def preflight(job: PluginJob, workers: int, cache: Store) -> Prepared:
    base = prepare_base(job, cache)
    config, coder = base.config(), base.coder()
    limit = context_of(config)
    context = min(limit, _USUAL_CONTEXT) if job.context == "auto" else job.context
    if context > limit:
        raise InputError.at("context", f"is {context:,}, and the base reads at most {limit:,} tokens. Lower it.")
    pairs = prepare_pairs(job.data, coder, cache, context=context, context_key="context")
    train, val = rows_of(pairs.train), rows_of(pairs.val)
    with blaming("data.files"):
        coder.require_known(pairs.train.largest_id(), config.vocab_size)

    tokens = sum(len(row.places) for row in train + val)
    vocabulary = _fitting_vocabulary(job, train, tokens)
    steered = len(vocabulary.steered)
    covered = float(np.isin(np.concatenate([row.targets for row in train]), vocabulary.steered).mean())
    longest = max(len(row.ids) - row.answer_start for row in train)
    max_tokens = longest if job.bleu.max_tokens == "auto" else job.bleu.max_tokens
    facts = {"base": f"{base.location}, of type {config.model_type}", "plugin": describe(job)} | pairs.facts
    facts |= {"steered_tokens": steered, "steered_share": round(covered, 3)}
    facts |= {"base_pass_mib": round(4 * tokens * (steered + 2) / 2**20, 1)}
    facts |= {"weight_decay": job.train.decays(len(train)), "max_tokens": max_tokens}

    warnings = list(pairs.warnings)
    if covered < _LOW_COVERAGE:
        key = "plugin.vocabulary" if steered == job.plugin.vocabulary else "cache_mib"
        warnings.append(f"The {steered:,} tokens that the plugin steers are {covered:.0%} of the answers. Raise {key}.")
    if len(val) < _FEW_VAL_ROWS:
        found = f"Early stopping and the scores rest on {len(val)} validation row{'s' * (len(val) > 1)}"
        warnings.append(f"{found}. Add rows, or raise data.val_fraction.")
    if not coder.ends:
        warnings.append(f"The base has no end token, so each answer runs to {max_tokens:,} tokens.")
    inputs = Inputs(base, pairs, vocabulary, config.vocab_size, context, max_tokens)
    fingerprint = hashlib.sha256(f"{base.digest} {pairs.fingerprint}".encode()).hexdigest()
    return Prepared(Plan(facts, tuple(warnings)), fingerprint, inputs, pairs.parts | {"base": base.digest})


def _fitting_vocabulary(job: PluginJob, train: list[Row], tokens: int) -> Vocabulary:
    most, fitting = job.plugin.vocabulary, (job.cache_mib << 20) // (4 * tokens) - 2
    needed = len(Vocabulary.of(train, 0, min(most, _FEWEST_STEERED)).steered)
    if fitting < needed:
        problem = f"is {job.cache_mib:,}, which is too little for the base's pass over {tokens:,} tokens of answers"
        advice = f"Raise it to at least {(4 * tokens * (needed + 2) >> 20) + 1:,}, or give fewer rows."
        raise InputError.at("cache_mib", f"{problem}. {advice}")
    return Vocabulary.of(train, most, min(most, fitting))

"""The driver's side of `llm.pretrain`."""

from typing import Any

from raykiln.kinds import Prepared
from raykiln.kinds.llm.data.cache import prepare_corpus
from raykiln.kinds.llm.data.quick import too_short
from raykiln.kinds.llm.plan import exact_plan
from raykiln.kinds.llm.settings import PretrainJob
from raykiln.runs.attempt import Attempt
from raykiln.runs.store import Store


def preflight(job: PretrainJob, workers: int, cache: Store) -> Prepared:
    corpus = prepare_corpus(job.data, cache)
    if corpus.train_tokens <= job.model.context:
        raise too_short(job.data, f"{corpus.train_tokens:,} tokens", job.model.context)
    plan = exact_plan(job, workers, corpus.vocab, corpus.train_tokens, corpus.val_tokens)
    return Prepared(plan, corpus.fingerprint, corpus, corpus.inputs)


def run(attempt: Attempt[PretrainJob]) -> dict[str, Any]:
    from raykiln.engines.gradient.trainer import train_on_ray

    return train_on_ray("raykiln.kinds.llm.task:PretrainTask", attempt)

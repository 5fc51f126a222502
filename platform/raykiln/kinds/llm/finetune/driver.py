"""The driver's side of `llm.finetune`."""

import hashlib
import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from raykiln.engines.gradient.trainer import counted_in_steps
from raykiln.kinds.llm.base import Base, any_shape, base_at
from raykiln.kinds.llm.data.pairs import Examples, Pairs, prepare_pairs
from raykiln.kinds.llm.finetune.plan import context_for, model_facts
from raykiln.kinds.llm.finetune.report import ANSWERS_FILE
from raykiln.kinds.llm.finetune.settings import FinetuneJob
from raykiln.kinds.llm.memory import Device, Workload, fit, plan_facts, planned_device
from raykiln.kinds.llm.model.shape import AnyShape
from raykiln.kinds.llm.origin import blaming_init_from
from raykiln.sdk import Attempt, Plan, Prepared, Store, train_on_ray
from raykiln.spec.files import blaming


@dataclass(frozen=True)
class Inputs:
    base: Base
    shape: AnyShape
    pairs: Pairs
    shown: list[tuple[list[int], list[int]]]
    """The prompts that the report answers, each with the ids of its own answer."""


def workload(job: FinetuneJob, pairs: Pairs, shape: AnyShape, workers: int, device: Device) -> Workload:
    """For the largest micro-batch that fits even if it gets the longest rows. One long row then costs little."""
    longest = np.sort(np.concatenate([pairs.train.lengths, pairs.val.lengths]))[::-1]
    given, share = job.train.micro_batch, job.train.batch // workers
    rows = share if given == "auto" else min(share, given)
    while True:
        lines = min(rows, math.ceil(longest[:rows].sum() / longest[0]))
        work = Workload(job.train, job.optimizer, math.ceil(lines * longest[0] / min(rows, len(longest))))
        if given != "auto" or rows == 1 or fit(work, shape, workers, device).micro_batch >= rows:
            return replace(work, train=job.train.model_copy(update={"micro_batch": rows}))
        rows = math.ceil(rows / 2)


def preflight(job: FinetuneJob, workers: int, cache: Store) -> Prepared:
    with blaming_init_from():
        base = base_at(job.model.init_from, job.model.allowed("model."), cache)
        shape, coder = any_shape(base.local_files(), base.allowed, job.optimizer.blocks, job.lora), base.coder()
    pairs = prepare_pairs(job.data, coder, cache, context=context_for(job, shape), context_key="model.context")
    with blaming("data"):
        coder.require_known(pairs.train.largest_id(), shape.vocab)
    job.optimizer.require_warmup_within(steps := job.train.steps_over(len(pairs.train)))
    facts = model_facts(job, shape) | pairs.facts | {"steps": steps}
    device, warnings = planned_device(job, workers), list(pairs.warnings)
    facts |= plan_facts(workload(job, pairs, shape, workers, device), shape, workers, device)
    if (needed := facts["memory_per_worker_mib"]) > device.memory >> 20:
        advice = "Set train.activation_checkpointing, lower model.context, or take more workers."
        warnings.append(f"A worker may need {needed:,} MiB, and is taken to have {device.memory >> 20:,}. {advice}")
    tokens = facts["micro_batch"] * int(pairs.train.lengths.mean())
    plan = Plan(facts, tuple(warnings), tensor_elements=tokens * shape.width)
    fingerprint = hashlib.sha256(f"{pairs.fingerprint} {base.digest}".encode()).hexdigest()[:32]
    inputs = Inputs(base, shape, pairs, _shown(pairs.val, job.train.samples))
    return Prepared(plan, fingerprint, inputs, pairs.parts | {"the model": base.digest})


def _shown(val: Examples, count: int) -> list[tuple[list[int], list[int]]]:
    """The first answer of rows from all over the validation set, each with another prompt."""
    found: dict[tuple[int, ...], list[int]] = {}
    for index in [*range(0, len(val), max(1, len(val) // max(1, count))), *range(len(val))]:
        if len(found) == count:
            break
        ids, scored = val[index]
        start = int(scored.argmax())
        length = int(scored[start:].argmin()) or len(ids) - start
        found.setdefault(tuple(ids[:start].tolist()), ids[start : start + length].tolist())
    return [(list(prompt), answer) for prompt, answer in found.items()]


def run(attempt: Attempt[FinetuneJob]) -> dict[str, Any]:
    inputs = replace(attempt.data, base=attempt.data.base.as_named_in(attempt.folder))
    counted = counted_in_steps(replace(attempt, data=inputs), len(inputs.pairs.train))
    result = train_on_ray("raykiln.kinds.llm.finetune.task:FinetuneTask", counted)
    last = attempt.newest_checkpoint()
    assert last is not None
    remembered, coder = last.state["task"], inputs.base.coder()
    answers = zip(inputs.shown, remembered["before"], remembered["after"], strict=True)
    rows = [
        {"prompt": coder.decode(prompt), "before": before, "after": after, "wanted": coder.decode(wanted)}
        for (prompt, wanted), before, after in answers
    ]
    attempt.folder.artifacts.write_json(ANSWERS_FILE, rows)
    return result | {"baselines": {"base": {"val_loss": remembered["base_loss"]}}}

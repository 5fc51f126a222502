"""The quick check of an `llm.pretrain` job, and its plan."""

from typing import Any

from raykiln.engines.gradient.settings import micro_batches
from raykiln.errors import InputError
from raykiln.kinds.llm.data.quick import check_data, guess_vocab
from raykiln.kinds.llm.limits import MOST_PARAMETERS
from raykiln.kinds.llm.memory import memory_facts
from raykiln.kinds.llm.origin import Origin, blaming_init_from, is_hub_id
from raykiln.kinds.llm.settings import PretrainJob
from raykiln.kinds.llm.shape import PRESETS, Shape
from raykiln.plugins.interface import Plan

_MANY_EPOCHS = 8


def check(job: PretrainJob, workers: int) -> Plan:
    facts = check_data(job.data, job.model.context)
    if source := job.model.init_from:
        if job.data.tokenizer != "auto" and job.data.learns_tokenizer:
            raise InputError.at("data.tokenizer", f"would be learned anew, and {source} needs its own. Remove it.")
        if is_hub_id(source):  # The quick check does not use the network.
            return Plan({"model": f"as {source}; `check --deep` fetches it", "steps": job.train.steps} | facts)
        with blaming_init_from():
            start = Origin.at(source).shape
        return Plan(_facts(job, workers, job.shape_from(start)) | facts)
    vocab, exact = guess_vocab(job.data)
    if not exact:
        facts["assumed_vocabulary"] = vocab
    return Plan(_facts(job, workers, job.model.shape(vocab)) | facts, _preset_warnings(job))


def exact_plan(
    job: PretrainJob, workers: int, vocab: int, train_tokens: int, val_tokens: int, shape: Shape | None = None
) -> Plan:
    facts = _facts(job, workers, shape or job.model.shape(vocab))
    epochs = facts["tokens"] / train_tokens
    facts |= {
        "vocabulary": vocab,
        "train_tokens": train_tokens,
        "val_tokens": val_tokens,
        "epochs": round(epochs, 2),
    }
    warning = f"The run passes over its text {epochs:,.0f} times, and may learn it by heart."
    return Plan(facts, _preset_warnings(job) + ((warning,) if epochs > _MANY_EPOCHS else ()))


def _preset_warnings(job: PretrainJob) -> tuple[str, ...]:
    preset, given = PRESETS.get(job.model.preset or "", {}), dict(job.model)
    changed = [f"{key} {given[key]}" for key, value in preset.items() if given[key] != value and key != "context"]
    warning = f"The model is not {job.model.preset}: the job also sets {', '.join(changed)}. Remove those to get it."
    return (warning,) if changed else ()


def _facts(job: PretrainJob, workers: int, shape: Shape) -> dict[str, Any]:
    if shape.parameters() > MOST_PARAMETERS:
        found = f"has {shape.parameters():,} parameters, above the limit of {MOST_PARAMETERS:,}"
        raise InputError.at("model", f"{found}. Lower model.width, model.ffn or model.layers.")
    train, schedule, context = job.train, job.schedule(), job.model.context
    parts = micro_batches(range(train.batch // workers), job.micro_batch())
    micro_batch = max(map(len, parts))
    return {
        "model": f"{shape.family}, {shape.layers} layers, {shape.heads} heads, width {shape.width}, context {context}",
        "parameters": shape.parameters(),
        "steps": train.steps,
        "tokens": train.steps * train.batch * context,
        "micro_batch": micro_batch,
        "accumulation": len(parts),
        "zero_stage": train.zero,
        "warmup_steps": schedule.warmup_steps,
        "peak_lr": {block: float(f"{ratio * schedule.peak:.6g}") for block, ratio in job.optimizer.ratios().items()},
        **({"ratios": f"measured at step {schedule.warmup_steps}"} if job.optimizer.blockwise == "auto" else {}),
        **memory_facts(job, shape, workers, micro_batch),
    }

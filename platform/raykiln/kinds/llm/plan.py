"""The quick check of an `llm.pretrain` job, and its plan."""

from typing import Any

from raykiln.engines.gradient.settings import micro_batches, state_bytes
from raykiln.kinds import Plan
from raykiln.kinds.llm.data.quick import check_data, guess_vocab
from raykiln.kinds.llm.settings import PretrainJob
from raykiln.kinds.llm.shape import PRESETS, Shape

_PROCESS_MIB = 600
"""Python, Ray, torch and DeepSpeed."""
_MANY_EPOCHS = 8


def check(job: PretrainJob, workers: int) -> Plan:
    facts = check_data(job.data, job.model.context)
    vocab, exact = guess_vocab(job.data)
    if not exact:
        facts["assumed_vocabulary"] = vocab
    return Plan(_facts(job, workers, vocab) | facts, _preset_warnings(job))


def exact_plan(job: PretrainJob, workers: int, vocab: int, train_tokens: int, val_tokens: int) -> Plan:
    facts = _facts(job, workers, vocab)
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


def _facts(job: PretrainJob, workers: int, vocab: int) -> dict[str, Any]:
    shape, train, schedule = job.model.shape(vocab), job.train, job.schedule()
    parts = micro_batches(range(train.batch // workers), job.micro_batch())
    micro_batch = max(map(len, parts))
    activations = micro_batch * shape.context * _activation_bytes_per_token(shape, train.activation_checkpointing)
    memory = state_bytes(shape.parameters(), train.zero, workers) + activations
    return {
        "model": f"{shape.family}, {shape.layers} layers, {shape.heads} heads, width {shape.width}, "
        f"context {shape.context}",
        "parameters": shape.parameters(),
        "steps": train.steps,
        "tokens": train.steps * train.batch * shape.context,
        "micro_batch": micro_batch,
        "accumulation": len(parts),
        "zero_stage": train.zero,
        "warmup_steps": schedule.warmup_steps,
        "peak_lr": {block: float(f"{ratio * schedule.peak:.6g}") for block, ratio in job.optimizer.ratios().items()},
        "memory_per_worker_mib": round(_PROCESS_MIB + memory / 2**20),
    }


def _activation_bytes_per_token(shape: Shape, checkpointing: bool) -> int:
    """What the backward pass keeps, in fp32. The logits are held three times over."""
    layer = 12 * shape.width + (3 if shape.family == "llama" else 2) * shape.ffn
    layers = layer + shape.layers * shape.width if checkpointing else shape.layers * layer
    return 4 * (layers + 3 * shape.vocab)

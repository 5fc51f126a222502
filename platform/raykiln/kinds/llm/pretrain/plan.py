"""The quick check of an `llm.pretrain` job, and its plan. This imports nothing heavy."""

import shutil
from pathlib import Path
from typing import TYPE_CHECKING, Any

from raykiln.engines.gradient.settings import LARGEST_BUCKET, micro_batches
from raykiln.errors import InputError
from raykiln.kinds.llm.data.quick import check_data, guess_vocab
from raykiln.kinds.llm.model.shape import CHUNK_LOGITS, FEWEST_CHUNK_ROWS, LONGEST_UNFUSED_CONTEXT, PRESETS, Shape
from raykiln.kinds.llm.origin import Origin, blaming_init_from
from raykiln.kinds.llm.pretrain.settings import PretrainJob
from raykiln.plugins.interface import Plan
from raykiln.runs.references import is_ready, run_at

if TYPE_CHECKING:
    from raykiln.kinds.llm.data.corpus import Corpus

_MOST_PARAMETERS = 2 * 10**12
_MANY_EPOCHS = 8
_PROCESS_BYTES = 520 << 20
"""Python, Ray, torch and DeepSpeed."""
_MOST_GATHERED_BYTES, _MOST_JOINED_BYTES = 4e9, 1 << 28
_CPU_SLACK = 1.15
"""What the allocator holds beyond the live tensors."""


def check(job: PretrainJob, workers: int) -> Plan:
    facts = check_data(job.data, job.model.context)
    if source := job.model.init_from:
        if job.data.tokenizer != "auto" and job.data.learns_tokenizer:
            raise InputError.at("data.tokenizer", f"would be learned anew, and {source} needs its own. Remove it.")
        if not is_ready(source):
            later = "once that run has finished" if run_at(source) else "which `check --deep` fetches"
            return Plan({"model": f"as {source}, {later}", "steps": job.train.steps} | facts)
        with blaming_init_from():
            start = Origin.at(source).shape
        return Plan(_facts(job, workers, job.shape_from(start)) | facts)
    vocab, exact = guess_vocab(job.data)
    if not exact:
        facts["assumed_vocabulary"] = vocab
    return Plan(_facts(job, workers, job.model.shape(vocab)) | facts, _preset_warnings(job))


def exact_plan(job: PretrainJob, workers: int, corpus: "Corpus", shape: Shape) -> Plan:
    facts = _facts(job, workers, shape)
    epochs = facts["tokens"] / corpus.train_tokens
    facts |= {"vocabulary": corpus.vocab, "train_tokens": corpus.train_tokens, "val_tokens": corpus.val_tokens}
    facts["epochs"] = round(epochs, 2)
    if total := sum(source.weight for source in job.data.mix.values()):
        seen = {name: facts["tokens"] * source.weight / total for name, source in job.data.mix.items()}
        facts["epochs_by_source"] = {name: round(seen[name] / corpus.mix[name]["train_tokens"], 2) for name in seen}
    warning = f"The run passes over its text {epochs:,.0f} times, and may learn it by heart."
    return Plan(facts, (*_preset_warnings(job), *([warning] if epochs > _MANY_EPOCHS else []), *corpus.notes))


def _preset_warnings(job: PretrainJob) -> tuple[str, ...]:
    preset, given = PRESETS.get(job.model.preset or "", {}), dict(job.model)
    changed = [f"{key} {given[key]}" for key, value in preset.items() if given[key] != value and key != "context"]
    warning = f"The model is not {job.model.preset}: the job also sets {', '.join(changed)}. Remove those to get it."
    return (warning,) if changed else ()


def _facts(job: PretrainJob, workers: int, shape: Shape) -> dict[str, Any]:
    if shape.parameters() > _MOST_PARAMETERS:
        found = f"has {shape.parameters():,} parameters, above the limit of {_MOST_PARAMETERS:,}"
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


def memory_facts(job: PretrainJob, shape: Shape, workers: int, micro_batch: int) -> dict[str, int]:
    """A worker's peak: its resident set on a CPU, or what it allocates on its GPU. `auto` is as on this machine."""
    gpus, precision = job.resources.gpus_per_worker, job.train.precision
    on_gpu = bool(job.resources.gpu_type or shutil.which("nvidia-smi")) if gpus == "auto" else gpus > 0
    bf16 = on_gpu or _cpu_has_bf16() if precision == "auto" else precision == "bf16"
    device, host = _state_bytes(job, shape, workers)
    device += _step_bytes(job, shape, micro_batch * job.model.context, bf16=bf16, on_gpu=on_gpu)
    if on_gpu:
        return {
            "memory_per_worker_mib": round(device) >> 20,
            "host_memory_per_worker_mib": round(_PROCESS_BYTES + host) >> 20,
        }
    return {"memory_per_worker_mib": round(_PROCESS_BYTES + _CPU_SLACK * (device + host)) >> 20}


def _cpu_has_bf16() -> bool:
    info = Path("/proc/cpuinfo")
    return info.exists() and any(flag in info.read_text() for flag in ("avx512_bf16", "amx_bf16"))


def _state_bytes(job: PretrainJob, shape: Shape, workers: int) -> tuple[float, float]:
    """On the device and on the host: weights, gradients, the optimiser's state and a checkpoint's copy, all fp32."""
    whole, zero = 4 * shape.parameters(), job.train.zero
    moments_of = {"adamw": 2 * whole, "adam-mini": whole, "muon": 2 * whole - 4 * shape.hidden_weights()}
    moments = moments_of[job.optimizer.name]
    copy = (whole + moments) / workers
    if zero == 0:
        return 2 * whole + moments, copy
    weights, gradients = whole / (workers if zero == 3 else 1), whole / (workers if zero >= 2 else 1)
    bucket = min(whole, 4 * LARGEST_BUCKET) if zero >= 2 else 0
    # ZeRO-3 keeps gathered weights for the backward pass, and Muon joins the matrices that it has cut.
    gathered = min(whole, _MOST_GATHERED_BYTES) if zero == 3 else 0
    joined = min(4 * shape.hidden_weights(), _MOST_JOINED_BYTES) if job.optimizer.name == "muon" and zero == 3 else 0
    passing = bucket + gathered + joined * (workers > 1)
    # The optimiser works on its own copy of its shard of the weights.
    optimiser = (whole + moments) / workers
    if not job.train.offload:
        return weights + gradients + passing + optimiser, copy
    moved = (weights if zero == 3 else 0) + (gradients if zero >= 2 else 0)
    return weights + gradients + passing - moved, copy + optimiser + moved


def _step_bytes(job: PretrainJob, shape: Shape, tokens: int, *, bf16: bool, on_gpu: bool) -> float:
    """What the backward pass needs of one micro-batch, and the loss's work space."""
    size, context = 2 if bf16 else 4, job.model.context
    # The residual stream and the norms stay in fp32.
    streams, products = (4, 7) if shape.family == "llama" else (2, 6)
    inner = (4 if shape.family == "llama" else 2) * shape.ffn
    attention = shape.heads * context if bf16 and not on_gpu and context <= LONGEST_UNFUSED_CONTEXT else 0
    layer = tokens * (4 * streams * shape.width + size * (products * shape.width + inner + attention))
    kept = shape.layers * (4 * tokens * shape.width if job.train.activation_checkpointing else layer)
    rows = min(tokens, max(FEWEST_CHUNK_ROWS, CHUNK_LOGITS["cuda" if on_gpu else "cpu"] // shape.vocab))
    head = rows * shape.vocab * (4 + 2 * size) + shape.vocab * shape.width * (4 + 2 * size)
    casts = 2 * shape.hidden_weights() if bf16 and not job.train.activation_checkpointing else 0
    return kept + layer + head + casts

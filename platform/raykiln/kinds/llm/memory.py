"""Estimate a worker's peak memory, without torch: its resident set on a CPU, and else what it allocates on its GPU."""

import shutil
from pathlib import Path

from raykiln.engines.gradient.settings import LARGEST_BUCKET
from raykiln.kinds.llm.settings import PretrainJob
from raykiln.kinds.llm.shape import CHUNK_LOGITS, FEWEST_CHUNK_ROWS, LONGEST_UNFUSED_CONTEXT, Shape

_PROCESS_BYTES = 520 << 20
"""Python, Ray, torch and DeepSpeed."""
_MOST_GATHERED_BYTES, _MOST_JOINED_BYTES = 4e9, 1 << 28
_CPU_SLACK = 1.15
"""What the allocator holds beyond the live tensors."""


def memory_facts(job: PretrainJob, shape: Shape, workers: int, micro_batch: int) -> dict[str, int]:
    """`auto` settings are taken as they would be settled on this machine."""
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
    moments = {"adamw": 2 * whole, "adam-mini": whole, "muon": 2 * whole - 4 * shape.hidden_weights()}[
        job.optimizer.name
    ]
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

"""The memory that pretraining takes, and the ZeRO stage and micro-batch that fit it. This imports nothing heavy."""

from dataclasses import dataclass

from raykiln.engines.gradient.layout import Layout, stages_to_try
from raykiln.engines.gradient.planning import PROCESS_BYTES, Hardware, planned_hardware
from raykiln.engines.gradient.settings import micro_batches
from raykiln.kinds.llm.model.shape import (
    ATTENTION_ROWS,
    CHUNK_LOGITS,
    FEWEST_CHUNK_ROWS,
    LONGEST_UNFUSED_CONTEXT,
    PROBE_TOKENS,
    Shape,
)
from raykiln.kinds.llm.pretrain.settings import PretrainJob

_CUDA_BYTES = 1 << 30
"""What CUDA's and NCCL's libraries add to a worker's process."""
_CPU_SLACK = 1.1
"""What the allocator holds beyond the live tensors. Under stage 3 it gives them back."""
_MOST_JOINED_BYTES = 1 << 28


class Device(Hardware):
    @property
    def room(self) -> float:
        """What a job plans to fill. The rest is for the estimate's error, and on a CPU for other jobs."""
        return self.memory * (0.75 if self.is_gpu else 0.5)

    @property
    def useful_tokens(self) -> tuple[int, int]:
        """The micro-batch that keeps the device busy, and the one beyond which nothing is gained."""
        return (4096, 65_536) if self.is_gpu else (1024, 8192)


@dataclass(frozen=True)
class Fit:
    layout: Layout
    micro_batch: int
    device_bytes: float
    """A worker's peak: what it allocates on its GPU, or its resident set."""
    host_bytes: float
    probes_on_host: bool
    """Whether sharpness is measured on the CPU, as the model does not fit its device whole."""


def fit(job: PretrainJob, shape: Shape, workers: int, device: Device) -> Fit:
    """The fastest stage with room for a busy micro-batch, and the largest that then fits. What the job sets stays."""
    train, share = job.train, job.train.batch // workers
    busy, most = (min(share, max(1, tokens // job.model.context)) for tokens in device.useful_tokens)
    if train.micro_batch != "auto":
        busy = most = min(share, train.micro_batch)
    stages = stages_to_try(train)
    if job.optimizer.name == "muon" and workers > 1:  # From stage 1 on, the workers share its products.
        stages = stages[-3:]
    trials = [
        estimate(job, shape, Layout(shape.parameters(), workers, each, train.offload), busy, device) for each in stages
    ]
    # Where activations fill the memory, a slower stage would not help.
    enough = max(device.room, 1.05 * min(each.device_bytes for each in trials))
    layout = next(each.layout for each in trials if each.device_bytes <= enough)
    sizes = range(most, 1, -1) if train.micro_batch == "auto" else ()
    room = max(device.room, estimate(job, shape, layout, 1, device).device_bytes)  # The peak may be the probe's.
    fitting = (size for size in sizes if estimate(job, shape, layout, size, device).device_bytes <= room)
    size = next(fitting, 1 if train.micro_batch == "auto" else most)
    return estimate(job, shape, layout, max(map(len, micro_batches(range(share), size))), device)


def estimate(job: PretrainJob, shape: Shape, layout: Layout, micro_batch: int, device: Device) -> Fit:
    moments = {"adamw": 2, "adam-mini": 1, "muon": 2 - shape.hidden_weights() / shape.parameters()}[job.optimizer.name]
    on_device, on_host = layout.state_bytes(moments)
    if job.optimizer.name == "muon" and layout.stage == 3 and layout.workers > 1:
        on_device += min(4 * shape.hidden_weights(), _MOST_JOINED_BYTES)  # It joins the matrices that are cut.
    passing = _step_bytes(job, shape, layout, micro_batch * job.model.context, device)
    probes_on_host = layout.offload or layout.stage == 3
    if job.train.sharpness_every or job.optimizer.blockwise == "auto":
        probe = _probe_bytes(job, shape, device)
        on_host, passing = (on_host + probe, passing) if probes_on_host else (on_host, max(passing, probe))
    if device.is_gpu:
        return Fit(layout, micro_batch, on_device + passing, PROCESS_BYTES + _CUDA_BYTES + on_host, probes_on_host)
    resident = PROCESS_BYTES + (_CPU_SLACK if layout.stage < 3 else 1) * (on_device + passing + on_host)
    return Fit(layout, micro_batch, resident, resident, probes_on_host)


def _layer_bytes(shape: Shape, tokens: int, context: int, device: Device) -> float:
    """What the backward pass needs of one layer."""
    # The residual stream and the norms stay in fp32.
    streams, products = (4, 7) if shape.family == "llama" else (2, 6)
    inner = (4 if shape.family == "llama" else 2) * shape.ffn
    formed = not device.is_gpu and context <= LONGEST_UNFUSED_CONTEXT
    attention = shape.heads * min(context, (context + ATTENTION_ROWS) / 2) * formed
    return tokens * (
        4 * streams * shape.width + (2 if device.bf16 else 4) * (products * shape.width + inner + attention)
    )


def _step_bytes(job: PretrainJob, shape: Shape, layout: Layout, tokens: int, device: Device) -> float:
    """One micro-batch's activations, and the loss's work space."""
    size, recomputed = 2 if device.bf16 else 4, job.train.activation_checkpointing
    layer = _layer_bytes(shape, tokens, job.model.context, device)
    kept = shape.layers * (4 * tokens * shape.width if recomputed else layer)
    rows = min(tokens, max(FEWEST_CHUNK_ROWS, CHUNK_LOGITS["cuda" if device.is_gpu else "cpu"] // shape.vocab))
    head = rows * shape.vocab * (4 + 2 * size) + shape.vocab * shape.width * (8 + 4 * (layout.stage == 3))
    casts = 2 * shape.hidden_weights() if device.bf16 and not recomputed and layout.stage < 3 else 0
    return kept + layer + head + casts


def _probe_bytes(job: PretrainJob, shape: Shape, device: Device) -> float:
    """A plain copy of the model with its gradients, one batch in fp32, and the largest gradient in fp64."""
    tokens, plain = max(PROBE_TOKENS, job.model.context), Device(device.is_gpu, device.memory, bf16=False)
    batch = shape.layers * _layer_bytes(shape, tokens, job.model.context, plain) + 4 * 4 * tokens * shape.vocab
    return 8 * shape.parameters() + max(batch, 3 * 8 * shape.width * max(shape.vocab, shape.ffn))


def planned_device(job: PretrainJob, workers: int) -> Device:
    return Device(*planned_hardware(job, workers))

"""Save a sharded model and its optimiser with no gathering, and load them under any other sharding."""

from collections.abc import Mapping
from typing import Any

import torch
from safetensors.torch import save_file

from raykiln.engines.gradient.settings import GradientJob
from raykiln.engines.gradient.slices import WEIGHT, SliceReader, slice_key
from raykiln.engines.gradient.team import Team
from raykiln.engines.gradient.zero import ZeroEngine
from raykiln.errors import InputError
from raykiln.runs.attempt import Attempt
from raykiln.runs.checkpoints import Checkpoint, file_digest

_STEP = "step"


def save_checkpoint(
    engine: ZeroEngine, attempt: Attempt[GradientJob], team: Team, step: int, extra: Mapping[str, Any]
) -> None:
    """Every worker calls this."""
    state = engine.optimizer.state
    fields = sorted({field for values in state.values() for field in values} - {_STEP})
    tensors = {}
    for shard in engine.owned_shards():
        sources = {WEIGHT: shard.flat, **{field: state[shard.flat][field] for field in fields}}
        for field, source in sources.items():
            tensors[slice_key(field, shard.name, shard.start)] = shard.of(source).cpu()

    checkpoints = attempt.folder.checkpoints
    folder, name = checkpoints.folder(step, attempt.number), f"rank-{team.rank:05}.safetensors"
    with folder.writing(name) as path:
        save_file(tensors, path)
        digest = file_digest(path)
    files = dict(team.gather_objects((name, digest)))
    if team.leads:
        description = {"shapes": engine.shapes, "optimizer_fields": fields, **extra}
        checkpoints.commit(step, attempt.number, files, description, attempt.job.checkpoint.keep)


def load_weights(model: torch.nn.Module, checkpoint: Checkpoint) -> None:
    """Call this before DeepSpeed takes the model, so that it cuts its shards from the loaded weights."""
    shapes = {name: list(tensor.shape) for name, tensor in model.named_parameters()}
    if shapes != checkpoint.state["shapes"]:
        raise InputError(f"The model's shape is not that of {checkpoint.store}. Start a new run.")
    reader = SliceReader(checkpoint)
    for name, tensor in model.named_parameters():
        reader.read_into(tensor.detach().view(-1), WEIGHT, name)


def load_optimizer(engine: ZeroEngine, checkpoint: Checkpoint) -> None:
    fields = checkpoint.state["optimizer_fields"]
    state = engine.optimizer.state
    for flat in engine.flat_tensors():
        # A fused optimiser keeps its step count on the tensor's device, and the others accept it there.
        count = torch.tensor(float(checkpoint.step), device=flat.device)
        state[flat] = {_STEP: count, **{field: torch.zeros_like(flat) for field in fields}}
    reader = SliceReader(checkpoint)
    for shard in engine.shards():
        for field in fields:
            reader.read_into(shard.of(state[shard.flat][field]), field, shard.name, shard.start)

"""A sharded model's and optimiser's state as named slices, which load under any other sharding."""

import torch

from raykiln.engines.gradient.slices import WEIGHT, SliceReader, slice_key
from raykiln.engines.gradient.zero import ZeroEngine
from raykiln.errors import InputError
from raykiln.runs.checkpoints import Checkpoint

_STEP = "step"


def optimizer_fields(engine: ZeroEngine) -> list[str]:
    return sorted({field for values in engine.optimizer.state.values() for field in values} - {_STEP})


def owned_slices(engine: ZeroEngine) -> dict[str, torch.Tensor]:
    """Views of this worker's part of a checkpoint."""
    state, fields = engine.optimizer.state, optimizer_fields(engine)
    slices: dict[str, torch.Tensor] = {}
    for shard in engine.owned_shards():
        sources = {WEIGHT: shard.flat, **{field: state[shard.flat][field] for field in fields}}
        slices |= {slice_key(field, shard.name, shard.start): shard.of(source) for field, source in sources.items()}
    return slices


def load_weights(model: torch.nn.Module, checkpoint: Checkpoint) -> None:
    """Call this before DeepSpeed takes the model, so that it cuts its shards from the loaded weights."""
    shapes, saved = {name: list(tensor.shape) for name, tensor in model.named_parameters()}, checkpoint.state["shapes"]
    for name in shapes | saved:
        if shapes.get(name) != saved.get(name):
            found = f"{name} is {shapes.get(name, 'missing')}, and {saved.get(name, 'missing')} in {checkpoint.store}"
            raise InputError.at("model", f"has changed its shape: {found}. Restore the job, or start a new run.")
    wanted = ((tensor.detach().view(-1), WEIGHT, name, 0) for name, tensor in model.named_parameters())
    SliceReader(checkpoint).read_all(wanted)


def load_optimizer(engine: ZeroEngine, checkpoint: Checkpoint) -> None:
    fields = checkpoint.state["optimizer_fields"]
    state = engine.optimizer.state
    for flat in engine.flat_tensors():
        # A fused optimiser keeps its step count on the tensor's device, and the others accept it there.
        count = torch.tensor(float(checkpoint.step), device=flat.device)
        state[flat] = {_STEP: count, **{field: torch.zeros_like(flat) for field in fields}}
    SliceReader(checkpoint).read_all(
        (shard.of(state[shard.flat][field]), field, shard.name, shard.start)
        for shard in engine.shards()
        for field in fields
    )

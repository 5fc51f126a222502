"""A sharded model's and optimiser's state as named slices, which load under any other sharding."""

from collections.abc import Mapping
from typing import Any

import torch

from raykiln.engines.gradient.buffers import load_buffers, owner_of
from raykiln.engines.gradient.process_groups import World
from raykiln.engines.gradient.settings import GradientJob
from raykiln.engines.gradient.sharded import STEP, ShardedOptimizer
from raykiln.engines.gradient.slices import BUFFER, WEIGHT, SliceReader, slice_key
from raykiln.engines.gradient.zero import ZeroEngine
from raykiln.errors import InputError
from raykiln.runs.attempt import Attempt
from raykiln.runs.checkpoints import Checkpoint

_WHOLE = "whole"


def optimizer_fields(engine: ZeroEngine) -> list[str]:
    return sorted({field for values in engine.optimizer.state.values() for field in values} - {STEP})


def owned_slices(engine: ZeroEngine) -> dict[str, torch.Tensor]:
    """Views of this worker's part of the trained parameters, and of their optimiser's state."""
    slices: dict[str, torch.Tensor] = {}
    for shard in engine.owned_shards():
        state = {field: values for field, values in engine.optimizer.state[shard.flat].items() if field != STEP}
        for field, source in {WEIGHT: shard.flat, **state}.items():
            slices[slice_key(field, shard.name, shard.start)] = shard.of(source)
        if shard.start == 0 and shard.name in _whole_state(engine):
            slices[slice_key(_WHOLE, shard.name, 0)] = _whole_state(engine)[shard.name]
    return slices


def untrained_copies(engine: ZeroEngine, world: World) -> dict[str, torch.Tensor]:
    """The rest of this worker's part of a checkpoint, copied to the CPU: frozen parameters and buffers."""
    frozen = {slice_key(WEIGHT, each.name, each.start): each.of(each.flat) for each in engine.frozen_shards()}
    buffers = {slice_key(BUFFER, name, world.rank): copy for name, copy in engine.buffers.copies().items()}
    return {key: view.to("cpu", copy=True) for key, view in frozen.items()} | buffers


def _whole_state(engine: ZeroEngine) -> dict[str, torch.Tensor]:
    return engine.optimizer.whole_state if isinstance(engine.optimizer, ShardedOptimizer) else {}


def save_checkpoint(
    engine: ZeroEngine, attempt: Attempt[GradientJob], world: World, step: int, extra: Mapping[str, Any]
) -> None:
    """Save, and wait for it. Every worker calls this."""
    from raykiln.engines.gradient.saver import Saver

    saver = Saver(engine, attempt, world)
    saver.start(step, extra)
    saver.finish()


def load_weights(model: torch.nn.Module, checkpoint: Checkpoint) -> None:
    """Call this before DeepSpeed takes the model, so that it cuts its shards from the loaded weights."""
    shapes, saved = {name: list(tensor.shape) for name, tensor in model.named_parameters()}, checkpoint.state["shapes"]
    for name in shapes | saved:
        if shapes.get(name) != saved.get(name):
            found = f"{name} is {shapes.get(name, 'missing')}, and {saved.get(name, 'missing')} in {checkpoint.store}"
            raise InputError.at("model", f"has changed its shape: {found}. Restore the job, or start a new run.")
    wanted = ((tensor.detach().view(-1), WEIGHT, name, 0) for name, tensor in model.named_parameters())
    SliceReader(checkpoint).read_all(wanted)


def load_own_buffers(model: torch.nn.Module, checkpoint: Checkpoint, world: World) -> None:
    """On another number of workers, each begins with the leader's."""
    buffers = SliceReader(checkpoint).buffers(world.rank if len(checkpoint.files) == world.size else 0)
    modules = dict(model.named_modules(remove_duplicate=False))
    for name in buffers:
        if owner_of(name) not in modules:
            found = f"{name} is in {checkpoint.store}, and not in the model"
            raise InputError.at("model", f"has changed its shape: {found}. Restore the job, or start a new run.")
    load_buffers(model, buffers, world.device)


def load_optimizer(engine: ZeroEngine, checkpoint: Checkpoint) -> None:
    reader = SliceReader(checkpoint)
    wanted = [(values, _WHOLE, name, 0) for name, values in _whole_state(engine).items()]
    for part in engine.parts():
        saved = checkpoint.state["optimizer_fields"]
        fields = [field for field in saved if any(reader.has(field, name) for name in part.names)]
        state = {field: torch.zeros_like(part.flat) for field in fields}
        wanted += [(each.of(state[field]), field, each.name, each.start) for each in part.shards for field in fields]
        # A fused optimiser keeps its step count on the tensor's device, and the others accept it there.
        engine.optimizer.state[part.flat] = {
            STEP: torch.tensor(float(checkpoint.step), device=part.flat.device),
            **state,
        }
    # A parameter that was frozen has no state.
    reader.read_all(each for each in wanted if reader.has(each[1], each[2]))

"""A sharded model's and optimiser's state as named slices, which load under any other sharding."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from raykiln.engines.gradient.buffers import load_buffers, owner_of
from raykiln.engines.gradient.process_groups import World
from raykiln.engines.gradient.sharded import STEP, ShardedOptimizer
from raykiln.engines.gradient.slices import BUFFER, WEIGHT, SliceReader, slice_key
from raykiln.engines.gradient.tensor_file import write_tensors
from raykiln.engines.gradient.zero import ZeroEngine
from raykiln.engines.saver import Snapshot
from raykiln.errors import Diverged, InputError
from raykiln.runs.attempt import Attempt
from raykiln.runs.checkpoints import Checkpoint
from raykiln.spec.job import Job, flatten
from raykiln.storage.store import Store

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


class Snapshots:
    """Copies a worker's slices for each checkpoint."""

    def __init__(self, engine: ZeroEngine, attempt: Attempt[Job], world: World) -> None:
        self._engine, self._attempt, self._world = engine, attempt, world
        self._copies: dict[str, torch.Tensor] = {}

    def take(self, step: int, extra: Mapping[str, Any]) -> Snapshot:
        slices, on_gpu = owned_slices(self._engine), self._world.device.type == "cuda"
        if self._copies.keys() != slices.keys():
            # One block, used again each time, so that only the first checkpoint pays for fresh pages.
            sizes = [len(view) for view in slices.values()]
            dtype = functools.reduce(torch.promote_types, {view.dtype for view in slices.values()}, torch.float32)
            block = torch.empty(sum(sizes), dtype=dtype, pin_memory=on_gpu)
            self._copies = dict(zip(slices, block.split(sizes), strict=True))
        for key, view in slices.items():
            self._copies[key].copy_(view, non_blocking=True)
        if on_gpu:
            torch.cuda.synchronize(self._world.device)
        description = {"shapes": self._engine.shapes, "optimizer_fields": optimizer_fields(self._engine), **extra}
        untrained = untrained_copies(self._engine, self._world)
        return Snapshot(functools.partial(self._write, step, untrained), description)

    def _write(self, step: int, untrained: Mapping[str, torch.Tensor], folder: Store) -> dict[str, str]:
        for key, values in self._copies.items():
            if not np.isfinite(values.numpy()).all():
                field, name, _ = key.split("|")
                raise diverged(self._attempt, step, f"{name} ({field}) is not finite")
        file = f"rank-{self._world.rank:05}.safetensors"
        return {file: write_tensors(folder, file, {**self._copies, **untrained})}


def diverged(attempt: Attempt[Job], step: int, sign: str) -> Diverged:
    """The same job would diverge again from any checkpoint, so the advice is always another job."""
    rate = dict(flatten(attempt.job.values())).get("optimizer.lr")
    advice = "Start a new run with a lower learning rate."
    if rate is not None:
        now = f", such as optimizer.lr={rate / 10:.3g}" if isinstance(rate, float) else ""
        advice = f"Start a new run with a lower optimizer.lr{now}."
        if checkpoint := attempt.newest_checkpoint():
            advice += f" With --from {attempt.folder.store.name} it begins at step {checkpoint.step} of this one."
    return Diverged(f"Training diverged: {sign} at step {step}. Those weights were not saved. {advice}")

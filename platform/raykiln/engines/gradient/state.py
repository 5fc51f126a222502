"""A sharded model's and optimiser's state as named slices, which load under any other sharding."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from raykiln.engines.gradient.buffers import load_buffers, owner_of
from raykiln.engines.gradient.process_groups import World
from raykiln.engines.gradient.sharded import STEP, Shard, ShardedOptimizer
from raykiln.engines.gradient.slices import BUFFER, WEIGHT, SliceReader, Wanted, slice_key
from raykiln.engines.gradient.tensor_file import bytes_of, write_tensors
from raykiln.engines.gradient.zero import ZeroEngine
from raykiln.engines.saver import Snapshot
from raykiln.errors import Diverged, InputError
from raykiln.runs.attempt import Attempt
from raykiln.runs.checkpoints import Checkpoint
from raykiln.spec.job import Job, flatten
from raykiln.storage.store import Store

_WHOLE = "whole"
_SMALLEST_BLOCK = 1 << 18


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


def require_same_shapes(model: torch.nn.Module, checkpoint: Checkpoint, *, saves_frozen: bool = True) -> None:
    shapes = {name: list(each.shape) for name, each in model.named_parameters() if saves_frozen or each.requires_grad}
    saved = checkpoint.state["shapes"]
    for name in shapes | saved:
        if shapes.get(name) != saved.get(name):
            found = f"{name} is {shapes.get(name, 'missing')}, and {saved.get(name, 'missing')} in {checkpoint.store}"
            raise InputError.at("model", f"has changed its shape: {found}. Restore the job, or start a new run.")


def load_weights(checkpoint: Checkpoint, world: World, stage: int, held: Sequence[Shard]) -> None:
    wanted = [(each.of(each.flat), WEIGHT, each.name, each.start) for each in held]
    _read(SliceReader(checkpoint), wanted, world, same_on_all=stage < 3)


def _read(reader: SliceReader, wanted: Sequence[Wanted], world: World, *, same_on_all: bool) -> None:
    """Of what all workers want, each reads a share from the storage, and gets the rest from the others."""
    if not same_on_all or world.size == 1:
        reader.read_all(wanted)
        return
    shares = []
    for target, field, name, start in wanted:
        share = world.share(len(target))
        shares.append((target.zero_()[share.start : share.stop], field, name, start + share.start))
    reader.read_all(shares)
    for target, *_ in wanted:
        world.add_up(bytes_of(target))


def load_own_buffers(model: torch.nn.Module, checkpoint: Checkpoint, world: World) -> None:
    """On another number of workers, each begins with the leader's."""
    buffers = SliceReader(checkpoint).buffers(world.rank if len(checkpoint.files) == world.size else 0)
    modules = dict(model.named_modules(remove_duplicate=False))
    for name in buffers:
        if owner_of(name) not in modules:
            found = f"{name} is in {checkpoint.store}, and not in the model"
            raise InputError.at("model", f"has changed its shape: {found}. Restore the job, or start a new run.")
    load_buffers(model, buffers, world.device)


def load_optimizer(engine: ZeroEngine, checkpoint: Checkpoint, world: World) -> None:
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
    _read(reader, [each for each in wanted if reader.has(each[1], each[2])], world, same_on_all=engine.stage == 0)


def host_pieces(lengths: Sequence[int], dtype: torch.dtype, *, pinned: bool) -> list[list[torch.Tensor]]:
    """Room for tensors of these lengths, each in one piece or more.

    torch rounds pinned memory up to a power of two, so the room is taken in blocks of such sizes.
    """
    count = -(-sum(lengths) // _SMALLEST_BLOCK)
    sizes = [_SMALLEST_BLOCK << bit for bit in range(count.bit_length()) if count >> bit & 1]
    free = [torch.empty(size, dtype=dtype, pin_memory=pinned) for size in sizes]
    pieces: list[list[torch.Tensor]] = [[] for _ in lengths]
    for own, missing in zip(pieces, lengths, strict=True):
        while missing:
            block = free.pop()
            own.append(block[:missing])
            free += [block[missing:]] if missing < len(block) else []
            missing -= len(own[-1])
    return pieces


class Snapshots:
    """Copies a worker's slices for each checkpoint."""

    def __init__(self, engine: ZeroEngine, attempt: Attempt[Job], world: World) -> None:
        self._engine, self._attempt, self._world = engine, attempt, world
        self._pieces: dict[str, list[torch.Tensor]] = {}

    def take(self, step: int, extra: Mapping[str, Any]) -> Snapshot:
        slices, on_gpu = owned_slices(self._engine), self._world.device.type == "cuda"
        if self._pieces.keys() != slices.keys():
            # Used again each time, so that only the first checkpoint pays for fresh pages.
            dtype = functools.reduce(torch.promote_types, {view.dtype for view in slices.values()}, torch.float32)
            pieces = host_pieces([len(view) for view in slices.values()], dtype, pinned=on_gpu)
            self._pieces = dict(zip(slices, pieces, strict=True))
        copies = {}
        for key, view in slices.items():
            (field, name, start), done = key.split("|"), 0
            for piece in self._pieces[key]:
                copies[slice_key(field, name, int(start) + done)] = piece
                piece.copy_(view[done : done + len(piece)], non_blocking=True)
                done += len(piece)
        if on_gpu:
            torch.cuda.synchronize(self._world.device)
        description = {"shapes": self._engine.shapes, "optimizer_fields": optimizer_fields(self._engine), **extra}
        untrained = untrained_copies(self._engine, self._world)
        return Snapshot(functools.partial(self._write, step, copies, untrained), description)

    def _write(
        self, step: int, copies: Mapping[str, torch.Tensor], untrained: Mapping[str, torch.Tensor], folder: Store
    ) -> dict[str, str]:
        for key, values in copies.items():
            if not np.isfinite(values.numpy()).all():
                field, name, _ = key.split("|")
                raise diverged(self._attempt, step, f"{name} ({field}) is not finite")
        file = f"rank-{self._world.rank:05}.safetensors"
        return {file: write_tensors(folder, file, {**copies, **untrained})}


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

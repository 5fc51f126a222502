"""A small Transolver in float64, alone or spread over processes."""

from dataclasses import dataclass

import torch
import torch.distributed as dist

from raykiln.kinds.mesh.model.noise import Noise
from raykiln.kinds.mesh.model.shape import Shape
from raykiln.kinds.mesh.model.tiling import sum_over_shards
from raykiln.kinds.mesh.model.transolver import Transolver

SHAPE = Shape(features=5, outputs=3, conditions=2, width=12, layers=3, heads=2, slices=5, dropout=0.2)
POINTS, KEYS = 100, [11, 2**63 + 5]


def scrambled(shape=SHAPE):
    """A model whose weights are large enough for every part to matter."""
    model, generator = Transolver(shape).double(), torch.Generator().manual_seed(1)
    for tensor in model.parameters():
        tensor.detach().add_(0.1 * torch.randn(tensor.shape, generator=generator, dtype=torch.float64))
    return model


def inputs(points=POINTS):
    """Features, conditions and targets of two samples."""
    generator = torch.Generator().manual_seed(2)
    return [torch.randn(shape, generator=generator).double() for shape in ((2, points, 5), (2, 2), (2, points, 3))]


def relative_l2(outputs, targets, group=None):
    squares = sum_over_shards(torch.stack([outputs - targets, targets]).square().sum(dim=(2, 3)), group)
    return (squares[0] / squares[1]).sqrt().mean()


def gradients(model):
    return {name: tensor.grad for name, tensor in model.named_parameters()}


@dataclass(frozen=True)
class Split:
    cuts: tuple[int, ...]
    """The shards' bounds."""
    tiles: tuple[int, ...]
    """Each shard's tile."""


def sharded_steps(world, splits):
    """For each split: this worker's samples and points, its outputs, and the gradients averaged over the workers."""
    results = []
    for split in splits:
        world = world.in_groups(len(split.tiles))
        shard, share = world.rank % world.shards, world.replica_share(2)
        samples, points = slice(share.start, share.stop), slice(*split.cuts[shard : shard + 2])
        model, (features, conditions, targets) = scrambled(), inputs()
        noise = Noise(KEYS[samples], [points.start] * len(share))
        how = {"noise": noise, "group": world.shard_group, "tile": split.tiles[shard]}
        outputs = model(features[samples, points], conditions[samples], **how)
        relative_l2(outputs, targets[samples, points], world.shard_group).backward()
        for gradient in gradients(model).values():
            dist.all_reduce(gradient)
            gradient /= world.size
        results.append((samples, points, outputs.detach(), gradients(model)))
    return results

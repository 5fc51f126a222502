"""This worker's points of some samples, as tensors."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from raykiln.engines.gradient.process_groups import World
from raykiln.kinds.mesh.data.dataset import Sample
from raykiln.kinds.mesh.data.schema import Schema
from raykiln.kinds.mesh.model.noise import Noise


@dataclass(frozen=True)
class Batch:
    features: Tensor
    """[samples, points, features], padded to the most points."""
    targets: Tensor
    """Standardised. NaN for padding, and where a point has no value."""
    conditions: Tensor | None
    real: Tensor | None
    noise: Noise
    rows: list[np.ndarray]
    """Each sample's points in their own units."""


def load_batch(samples: Sequence[Sample], keys: Sequence[int], schema: Schema, world: World) -> Batch:
    parts = [world.shard_share(sample.rows) for sample in samples]
    rows = [sample.read(part) for sample, part in zip(samples, parts, strict=True)]
    lengths = np.array([len(part) for part in parts])

    def padded(arrays: list[np.ndarray], filler: float) -> Tensor:
        values = np.full((len(arrays), lengths.max(), arrays[0].shape[1]), filler, np.float32)
        for row, array in zip(values, arrays, strict=True):
            row[: len(array)] = array
        return torch.from_numpy(values).to(world.device)

    conditions = schema.standard_conditions(np.stack([sample.condition_values() for sample in samples]))
    real = np.arange(lengths.max()) < lengths[:, None]
    return Batch(
        features=padded([schema.standard_features(each) for each in rows], 0),
        targets=padded([schema.standard_targets(each) for each in rows], np.nan),
        conditions=torch.from_numpy(conditions).to(world.device) if schema.conditions else None,
        real=None if real.all() else torch.from_numpy(real).to(world.device),
        noise=Noise(keys, [part.start for part in parts]),
        rows=rows,
    )

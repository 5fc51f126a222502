"""A worker's points of some samples, as tensors."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from raykiln.engines.gradient.process_groups import World
from raykiln.kinds.mesh.data.dataset import Sample
from raykiln.kinds.mesh.data.schema import Schema
from raykiln.kinds.mesh.model.buffers import staged
from raykiln.kinds.mesh.model.noise import Noise


@dataclass(frozen=True)
class Batch:
    features: Tensor
    """[samples, points, features], padded to the most points."""
    targets: Tensor
    """Standardised. NaN for padding, and where a point has no value."""
    conditions: Tensor | None
    real: Tensor | None
    loss_weights: Tensor
    """[samples, outputs], for the sums of squared errors over whole meshes."""
    noise: Noise

    def to(self, device: torch.device) -> "Batch":
        tensors = {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}
        moved = {name: tensor.to(device, non_blocking=True) for name, tensor in tensors.items()}
        return replace(self, noise=self.noise, **moved)


def load_batch(
    samples: Sequence[Sample], keys: Sequence[int], schema: Schema, world: World, loss: str
) -> tuple[Batch, list[np.ndarray]]:
    """The batch, still on the host, and each sample's rows in their own units."""
    parts = [world.shard_share(sample.rows) for sample in samples]
    rows = [sample.read(part) for sample, part in zip(samples, parts, strict=True)]
    lengths = np.array([len(part) for part in parts])

    def padded(arrays: list[np.ndarray], filler: float) -> Tensor:
        values = np.full((len(arrays), lengths.max(), arrays[0].shape[1]), filler, np.float32)
        for row, array in zip(values, arrays, strict=True):
            row[: len(array)] = array
        return staged(values, world.device)

    conditions = schema.standard_conditions(np.stack([sample.condition_values() for sample in samples]))
    real = np.arange(lengths.max()) < lengths[:, None]
    batch = Batch(
        features=padded([schema.standard_features(each) for each in rows], 0),
        targets=padded([schema.standard_targets(each) for each in rows], np.nan),
        conditions=staged(conditions, world.device) if schema.conditions else None,
        real=None if real.all() else staged(real, world.device),
        loss_weights=staged(_loss_weights(samples, schema, loss).astype(np.float32), world.device),
        noise=Noise(keys, [part.start for part in parts]),
    )
    return batch, rows


def _loss_weights(samples: Sequence[Sample], schema: Schema, loss: str) -> np.ndarray:
    """Each sample weighs the same, whatever its size. The cache knows its whole counts and norms."""
    columns = schema.target_columns
    counts, means, deviations = np.stack([sample.moments[:, columns] for sample in samples], axis=1)
    if loss == "mse":
        return 1 / np.maximum(1, counts)
    variances, sizes = np.square(schema.spread[columns]), deviations + counts * np.square(means)
    weights = np.empty_like(sizes)
    for field in schema.target_slices().values():
        size = sizes[:, field].sum(axis=1, keepdims=True)
        weights[:, field] = variances[field] / np.where(size > 0, size, np.inf)
    return weights

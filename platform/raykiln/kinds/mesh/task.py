"""Learning fields on meshes, as the training loop needs it."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from raykiln.engines.gradient.order import shuffled_indices
from raykiln.engines.gradient.process_groups import World
from raykiln.engines.gradient.task import Forward
from raykiln.kinds.mesh.data.dataset import Dataset, Sample
from raykiln.kinds.mesh.data.entries import AREA_COLUMNS
from raykiln.kinds.mesh.data.schema import Schema
from raykiln.kinds.mesh.model.noise import Noise, sample_key
from raykiln.kinds.mesh.model.tiling import sum_over_shards
from raykiln.kinds.mesh.model.transolver import Transolver, tile_points
from raykiln.kinds.mesh.scores import Scorer
from raykiln.kinds.mesh.settings import TransolverJob, safe_names
from raykiln.kinds.mesh.trained import Description
from raykiln.runs.attempt import Attempt
from raykiln.storage.store import Store

_PICTURE_SECONDS = 60
_PICTURE_POINTS = 30_000


@dataclass(frozen=True)
class Batch:
    """This worker's points of some samples."""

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


class TransolverTask:
    unit = "points"

    def __init__(self, attempt: Attempt[TransolverJob], world: World) -> None:
        job, train = attempt.job, attempt.job.train
        data: Dataset = attempt.data
        self._job, self._world, self._data, self._schema = job, world, data, data.schema
        self._description = Description.of(job, data)
        self._scorer = Scorer(data.schema, job.forces)
        shape = self._description.shape
        self._tile = tile_points(shape, world.device) if train.tile == "auto" else train.tile
        self._shown: np.ndarray | None = None
        self._shown_at = time.monotonic()

        self.model: torch.nn.Module = Transolver(shape, job.seed)
        self.units_per_sample = float(np.mean([sample.rows for sample in data.train]))
        # On a CPU a tile stays in the cache, so compiled steps are no faster.
        self.compilable_flops = 8 * shape.parameters() * self.units_per_sample * (world.device.type != "cpu")
        largest = max(sample.rows for sample in data.train + data.val)
        fitting = self._tile // math.ceil(largest / world.shards)
        most = max(1, fitting) if train.micro_batch == "auto" else train.micro_batch
        self.micro_batch = min(most, train.batch // world.replicas)
        # If one worker may ever need tiles, all use them always: the two ways give gradients in different orders.
        self._recompute = train.activation_checkpointing or self.micro_batch > fitting
        # A forward pass is about a quarter of a step, so validating this often takes a tenth of the run.
        val_steps = sum(sample.rows for sample in data.val) / (self.units_per_sample * train.batch)
        usual = 10 * math.ceil(max(train.steps / 20, 2.5 * val_steps) / 10)
        self.eval_every = usual if train.eval_every == "auto" else train.eval_every

    def build_optimizer(self) -> torch.optim.Optimizer:
        given, groups = self._job.optimizer, [{"name": "all", "params": list(self.model.parameters())}]
        return torch.optim.AdamW(groups, betas=given.betas, eps=given.eps, weight_decay=given.weight_decay, fused=True)

    def rates(self, step: int) -> dict[str, float]:
        return {"all": self._job.rate(step)}

    def _predict(self, forward: Forward, batch: Batch) -> Tensor:
        how = {"group": self._world.shard_group, "tile": self._tile, "recompute": self._recompute}
        outputs: Tensor = forward(batch.features, batch.conditions, noise=batch.noise, real=batch.real, **how)
        return outputs

    def loss(self, forward: Forward, step: int, rows: range) -> Tensor:
        before, seed = (step - 1) * self._job.train.batch, self._job.seed
        numbers = range(before + rows.start, before + rows.stop)
        samples = [self._data.train[index] for index in shuffled_indices(numbers, len(self._data.train), seed)]
        batch = load_batch(samples, [sample_key(seed, number) for number in numbers], self._schema, self._world)
        errors = (self._predict(forward, batch) - batch.targets.nan_to_num()) * ~batch.targets.isnan()
        squares = sum_over_shards(errors.square().sum(dim=1), self._world.shard_group)  # [samples, outputs]
        return self._mean_loss(squares, samples)

    def _mean_loss(self, squares: Tensor, samples: Sequence[Sample]) -> Tensor:
        """Each sample weighs the same, whatever its size. The cache knows its whole counts and norms."""
        columns = self._schema.target_columns
        counts, means, deviations = np.stack([sample.moments[:, columns] for sample in samples], axis=1)
        if self._job.train.loss == "mse":
            return (squares / squares.new_tensor(np.maximum(1, counts))).mean()
        variances, sizes = np.square(self._schema.spread[columns]), deviations + counts * np.square(means)
        ratios = []
        for field in self._schema.target_slices().values():
            size = sizes[:, field].sum(axis=1, keepdims=True)
            weights = variances[field] / np.where(size > 0, size, np.inf)
            ratios.append((squares[:, field] * squares.new_tensor(weights)).sum(dim=1).clamp(min=1e-20).sqrt())
        return torch.stack(ratios).mean()

    def evaluate(self, forward: Forward) -> dict[str, float]:
        world, schema, val = self._world, self._schema, self._data.val
        sums, own = np.zeros((len(val), self._scorer.width)), world.replica_share(len(val))
        for first in range(0, len(own), self.micro_batch):
            indices = own[first : first + self.micro_batch]
            keys = [self._description.noise_key] * len(indices)
            batch = load_batch([val[index] for index in indices], keys, schema, world)
            outputs = self._predict(forward, batch).cpu().numpy()
            for index, rows, output, start in zip(indices, batch.rows, outputs, batch.noise.starts, strict=True):
                predicted, truth = schema.physical(output[: len(rows)]), rows[:, schema.target_columns]
                areas = rows[:, -AREA_COLUMNS:] if val[index].surface else None
                sums[index] = self._scorer.sums(predicted, truth, areas, val[index].conditions)
                if index == 0:
                    stride = math.ceil(val[0].rows / _PICTURE_POINTS)
                    self._shown = np.hstack(
                        [each[-start % stride :: stride] for each in (rows[:, :3], truth, predicted)]
                    )
        total = np.sum(world.gather(sums.ravel().tolist()), axis=1).reshape(sums.shape)
        return {f"val/{name}": value for name, value in self._scorer.metrics(total).items()}

    def sample(self, forward: Forward, step: int) -> dict[str, bytes]:
        """Pictures of the first validation mesh: at the end, and before that once a minute at most."""
        parts = [part for part in self._world.gather_objects(self._shown) if part is not None]
        due = step == self._job.train.steps or time.monotonic() - self._shown_at >= _PICTURE_SECONDS
        if not (self._world.leads and due):
            return {}
        from raykiln.kinds.mesh.pictures import draw_field

        self._shown_at, shown = time.monotonic(), np.concatenate(parts)
        truth, predicted = np.hsplit(shown[:, 3:], 2)
        fields, source = self._schema.target_slices(), self._data.val[0].case.paths[0].name
        return {
            safe: draw_field(f"{name} on {source}, step {step}", shown[:, :3], truth[:, columns], predicted[:, columns])
            for safe, (name, columns) in zip(safe_names(list(fields)), fields.items(), strict=True)
        }

    def describe_model(self, folder: Store) -> None:
        self._description.write(folder)

"""Bring a scan of any size into the network's square or cube, and the answer back. Both commute with quarter turns."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from raykiln import sdk
from raykiln.kinds.image.pixels import as_floats, white_of
from raykiln.kinds.image.steerable.layers import along
from raykiln.kinds.image.steerable.scans import Scan

logger = logging.getLogger(__name__)

_FAR_BEYOND = 30
_LUMINANCE = np.array([[0.299, 0.587, 0.114]], np.float32)
OUTSIDE = -1
"""The label of a point of the frame that the scan does not reach."""


def _centres(count: int, extent: float) -> np.ndarray:
    return (np.arange(count) - (count - 1) / 2) * extent / count


def _resampling(old: int, old_extent: float, new: int, new_extent: float) -> Tensor:
    """[new point, old point], between two lines with one centre. It is linear, and averages when it shrinks."""
    centres, pitch = _centres(new, new_extent), new_extent / new
    weights = (1 - abs(centres[:, None] - _centres(old, old_extent)) / max(pitch, old_extent / old)).clip(0)
    covered = (0.5 + (old_extent / 2 - abs(centres)) / pitch).clip(0, 1)
    return torch.tensor(weights * (covered / weights.sum(1).clip(1e-9))[:, None], dtype=torch.float32)


class Frame(sdk.Settings):
    dimensions: int
    size: int
    background: list[float]
    """Of each channel. It becomes 0, which is what pads a scan and what a turn brings in."""
    spread: list[float]
    largest: float

    @classmethod
    def of(cls, scans: Sequence[Scan], size: int) -> "Frame":
        channels, dimensions = max(len(each.values) for each in scans), scans[0].values.ndim - 1
        blank = cls(dimensions=dimensions, size=size, background=[0] * channels, spread=[1] * channels, largest=0)
        rims, moments = [], []
        for values in map(blank.values_of, scans):
            sides = [values.take([0, -1], axis).reshape(channels, -1) for axis in range(1, values.ndim)]
            rims.append(np.median(np.concatenate(sides, 1), 1))
            flat = values.reshape(channels, -1)
            moments.append([flat.mean(1, dtype=float), flat.var(1, dtype=float), abs(flat).max(1)])
        background, (means, variances, peaks) = np.median(rims, 0), np.stack(moments, 1)
        spread = np.sqrt((variances + (means - background) ** 2).mean(0))
        found = {"background": background.tolist(), "spread": np.where(spread > 0, spread, 1).tolist()}
        return blank.model_copy(update=found | {"largest": float(peaks.max())})

    @property
    def channels(self) -> int:
        return len(self.spread)

    def values_of(self, scan: Scan) -> np.ndarray:
        values = as_floats(scan.values)
        if values.ndim - 1 != self.dimensions:
            sorts = ("an image", "volumes") if self.dimensions == 3 else ("a volume", "images")
            raise sdk.InputError(f"{scan.name} is {sorts[0]}, and the model takes {sorts[1]}. Leave it out.")
        if {len(values), self.channels} == {1, 3} and self.dimensions == 2:
            values = values.repeat(3, 0) if len(values) == 1 else np.tensordot(_LUMINANCE, values, 1)
        if len(values) != self.channels:
            raise sdk.InputError(
                f"{scan.name} has {len(values)} channels, and the model takes {self.channels}. Give those."
            )
        if not np.isfinite(values).all():
            raise sdk.InputError(f"{scan.name} has NaN or an infinity. Put the background's value there.")
        peak, is_scaled = abs(values).max(), bool(white_of(scan.values))
        found = f"{scan.name} has values up to {peak:.3g}, and the training images reach {self.largest:.3g}"
        if (self.largest and peak > _FAR_BEYOND * self.largest) or (is_scaled and self.largest > _FAR_BEYOND):
            raise sdk.InputError(f"{found}. Give it on their scale: outside NIfTI, uint8 and uint16 count as 0 to 1.")
        if 0 < peak < self.largest / _FAR_BEYOND:
            logger.warning("%s. Check that it is on their scale.", found)
        return values

    def inward(self, scan: Scan) -> Tensor:
        shape = -1, *[1] * self.dimensions
        background, spread = (np.reshape(each, shape).astype(np.float32) for each in (self.background, self.spread))
        x, extent = torch.from_numpy((self.values_of(scan) - background) / spread), scan.extent()
        for axis in range(-self.dimensions, 0):
            if (x.shape[axis], extent[axis]) != (self.size, extent.max()):
                x = along(x, axis, _resampling(x.shape[axis], extent[axis], self.size, extent.max()))
        return x

    def labels_inward(self, labels: np.ndarray, extent: Any) -> np.ndarray:
        """By the nearest point."""
        for axis, (count, own) in enumerate(zip(labels.shape, extent, strict=True)):
            nearest = np.floor((_centres(self.size, max(extent)) / own + 0.5) * count).astype(int)
            padded = np.pad(labels, [(int(each == axis),) * 2 for each in range(labels.ndim)], constant_values=OUTSIDE)
            labels = padded.take(nearest.clip(-1, count) + 1, axis)
        return labels

    def best_outward(self, logits: Tensor, shape: Sequence[int], extent: Any) -> np.ndarray:
        """The index of the best class at each of the scan's own points. One class at a time, to save memory."""
        best, highest = np.zeros(shape, np.int16), np.full(shape, -np.inf, np.float32)
        matrices = [_resampling(self.size, max(extent), *each) for each in zip(shape, extent, strict=True)]
        for index, scores in enumerate(logits.cpu()):
            for axis in range(-self.dimensions, 0):
                scores = along(scores, axis, matrices[axis])
            best[scores.numpy() > highest] = index
            highest = np.maximum(highest, scores.numpy())
        return best

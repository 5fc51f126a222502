"""How many points make a tile, and how many keep their intermediate values. The plan reads it too, without torch."""

from dataclasses import dataclass

from raykiln.kinds.mesh.model.shape import Shape

_CPU_BUDGET = 1400 << 20
"""Bytes of activations on a CPU. It keeps all of 100,000 points at the default shape, and holds a worker near 2 GiB."""

_OUTSIDE_BLOCKS = 256
"""A point's bytes, as measured, for its noise, its outputs and the loss, and the gaps that they leave in the heap."""
_TILE_TENSORS = 16
"""About how many of its widest tensors a tile holds while it is computed."""


def _widest(shape: Shape) -> int:
    return max(shape.heads * shape.slices, max(2, shape.mlp_ratio) * shape.width)


def tile_points(shape: Shape, gpu: bool, memory_bytes: int) -> int:
    """On a CPU, a tile that stays in the cache. On a GPU, an eighth of the card, which hides the kernel launches."""
    if not gpu:
        # Rows that lie a power of two apart would compete for the same sets of the cache.
        return max(512, (1 << 19) // _widest(shape) // 32 * 32) + 16
    affordable = memory_bytes // (8 * _TILE_TENSORS * 4 * _widest(shape))
    return max(1024, min(1 << 19, affordable // 1024 * 1024))


def activation_budget(gpu: bool, memory_bytes: int) -> int:
    """The bytes up to which a worker keeps intermediate values. On a CPU it shares the memory with other jobs."""
    return memory_bytes // 2 if gpu else min(_CPU_BUDGET, memory_bytes // 3)


@dataclass(frozen=True)
class Footprint:
    """A point's bytes at the peak of a step."""

    kept: int
    recomputed: int
    in_flight: int
    """Besides, while its tile is computed."""

    @classmethod
    def of(cls, shape: Shape, dense_bytes: int = 4) -> "Footprint":
        """`dense_bytes` is 2 under bf16."""
        slices, adapts = shape.heads * shape.slices, shape.adaptive_temperature
        # The fields of `steps.Assignment` and `steps.Mlp`.
        dense = 2 * shape.width + 2 * shape.mlp_ratio * shape.width
        full = slices + (1 + shape.value_projection) * shape.width + 2 * adapts * (slices + shape.heads) + 2
        # The gradients of a block's output, its mixed values and its spread states.
        always = 3 * 4 * shape.width + _OUTSIDE_BLOCKS
        return cls(
            kept=shape.layers * (dense_bytes * dense + 4 * full) + always,
            recomputed=shape.layers * 4 * (shape.width + adapts * shape.heads) + always,
            in_flight=_TILE_TENSORS * 4 * _widest(shape),
        )

    def kept_points(self, points: int, budget: int) -> int:
        """The most that can be kept, if all `points` together may take `budget` bytes."""
        return min(points, max(0, budget - points * self.recomputed) // (self.kept - self.recomputed))

    def peak_bytes(self, points: int, budget: int, tile: int) -> int:
        kept = self.kept_points(points, budget)
        return kept * self.kept + (points - kept) * self.recomputed + min(points, tile) * self.in_flight

"""One block of physics attention, as the steps that a tile of points goes through.

B is samples, T a tile's points, C the width, H heads, D = C / H and G slices. Inside the attention the
points are the last axis, so that sums over D or G run down whole vectors and no head is ever copied.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from raykiln.kinds.mesh.model.noise import negative_gumbel, uniform
from raykiln.kinds.mesh.model.shape import Shape


class Tile(NamedTuple):
    """What goes with a tile's hidden values."""

    real: Tensor | None
    """[B, T], false for padding."""
    point_words: Tensor
    channel_words: Tensor

    def cut(self, points: slice) -> "Tile":
        real = None if self.real is None else self.real[:, points].contiguous()
        return Tile(real, self.point_words[:, points].contiguous(), self.channel_words)


def _along_rows(layer: nn.Linear, values: Tensor) -> Tensor:
    """`layer` on the last axis but one."""
    batched = values.flatten(0, -3)
    mapped = torch.baddbmm(layer.bias[:, None], layer.weight.expand(len(batched), -1, -1), batched)
    return mapped.view(*values.shape[:-2], *mapped.shape[1:])


def full_precision(like: Tensor) -> torch.autocast:
    """In bf16 the noise has a few hundred values, and the sums over a large mesh lose their small terms."""
    return torch.autocast(like.device.type, enabled=False)


class Block(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape = shape
        width, head = shape.width, shape.head_width
        self.attention_norm = nn.LayerNorm(width)
        self.project = nn.Linear(width, width)
        self.project_values = nn.Linear(width, width) if shape.value_projection else None
        self.base_temperature = nn.Parameter(torch.full((shape.heads,), 0.5))
        self.temperature_hidden = nn.Linear(head, shape.slices) if shape.adaptive_temperature else None
        self.temperature_output = nn.Linear(shape.slices, 1) if shape.adaptive_temperature else None
        self.slice_logits = nn.Linear(head, shape.slices)
        self.query, self.key, self.value = (nn.Linear(head, head, bias=False) for _ in range(3))
        self.output = nn.Linear(width, width)
        self.mlp_norm = nn.LayerNorm(width)
        self.mlp_hidden = nn.Linear(width, shape.mlp_ratio * width)
        self.mlp_output = nn.Linear(shape.mlp_ratio * width, width)

    @property
    def noise_channels(self) -> int:
        """One per head and slice, then one per channel for dropout."""
        return self.shape.heads * self.shape.slices + self.shape.width

    def _heads(self, layer: nn.Linear, normed: Tensor) -> Tensor:
        projected = _along_rows(layer, normed.mT).to(layer.weight.dtype)
        return projected.view(len(normed), self.shape.heads, self.shape.head_width, normed.shape[1])

    def assign(self, hidden: Tensor, tile: Tile) -> tuple[Tensor, Tensor, Tensor]:
        """Slice weights [B, H, G, T], the values to pool [B, H, D, T], and temperatures [B, H, 1, T]."""
        normed = self.attention_norm(hidden)
        keys = self._heads(self.project, normed)
        values = keys if self.project_values is None else self._heads(self.project_values, normed)
        temperature = self.base_temperature[:, None, None]
        if self.temperature_hidden is not None and self.temperature_output is not None:
            with full_precision(hidden):
                inner = functional.gelu(_along_rows(self.temperature_hidden, keys))
                temperature = temperature + functional.gelu(_along_rows(self.temperature_output, inner))
        temperature = temperature.clamp(self.shape.min_temperature, self.shape.max_temperature)
        return self._weights(keys, temperature, tile), values, temperature

    def reassign(self, hidden: Tensor, temperature: Tensor, tile: Tile) -> Tensor:
        """The weights of `assign` again, for less work."""
        return self._weights(self._heads(self.project, self.attention_norm(hidden)), temperature, tile)

    def _weights(self, keys: Tensor, temperature: Tensor, tile: Tile) -> Tensor:
        with full_precision(keys):
            logits = _along_rows(self.slice_logits, keys)
            if self.shape.gumbel:
                words = tile.channel_words[..., : -self.shape.width]
                logits = logits - negative_gumbel(tile.point_words, words, logits.dtype).view(logits.shape)
            weights = (logits * temperature.reciprocal()).softmax(dim=2)
            return weights if tile.real is None else weights * tile.real[:, None, None]

    @staticmethod
    def pool(weights: Tensor, values: Tensor) -> Tensor:
        """Each slice's weighted sum of values, then its mass: [B, H, G, D + 1]. Tiles and shards add these up."""
        with full_precision(weights):
            return torch.cat([weights @ values.mT, weights.sum(dim=3, keepdim=True)], dim=3)

    def attend(self, sums: Tensor) -> Tensor:
        """The slices' states after attention among them, [B, H, G, D]."""
        with full_precision(sums):
            states = sums[..., :-1] / (sums[..., -1:] + 1e-5)
            scores = self.query(states) @ self.key(states).mT * self.shape.head_width**-0.5
            attended: Tensor = scores.softmax(dim=3) @ self.value(states)
            return attended

    @staticmethod
    def spread(weights: Tensor, states: Tensor) -> Tensor:
        """The states back on the points, [B, H, D, T]."""
        with full_precision(weights):
            return states.mT @ weights

    def finish(self, hidden: Tensor, spread: Tensor, tile: Tile) -> Tensor:
        """Both residual branches. [B, T, C]"""
        joined = spread.flatten(1, 2).mT
        update = torch.baddbmm(self.output.bias, joined, self.output.weight.T.expand(len(joined), -1, -1))
        if self.training and (rate := self.shape.dropout):
            kept = uniform(tile.point_words, tile.channel_words[..., -self.shape.width :], hidden.dtype) >= rate
            update = update * kept.mT / (1 - rate)
        hidden = hidden + update
        finished: Tensor = hidden + self.mlp_output(functional.gelu(self.mlp_hidden(self.mlp_norm(hidden))))
        return finished

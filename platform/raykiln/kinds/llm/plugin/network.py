"""The small models. Each reads tokens, and gives a logit for each class of the vocabulary."""

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

_ROTARY_BASE = 10_000.0


class SmallTransformer(nn.Module):
    """A causal pre-norm transformer. Rows are padded on the right, so it needs no mask."""

    def __init__(self, inputs: int, classes: int, *, layers: int, heads: int, width: int, dropout: float) -> None:
        super().__init__()
        self.embedding, self.dropout = nn.Embedding(inputs, width), nn.Dropout(dropout)
        self.blocks = nn.Sequential(*(_Block(heads, width, dropout) for _ in range(layers)))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, classes)
        nn.init.normal_(self.embedding.weight, std=0.1)
        # With logits of zero, training begins exactly at the base.
        nn.init.zeros_(self.head.weight)
        nn.init.zeros_(self.head.bias)

    def forward(self, inputs: Tensor, at: Tensor) -> Tensor:
        """The logits of the token that follows each of the places `at`, which count through the rows."""
        hidden = self.blocks(self.dropout(self.embedding(inputs)))
        return self.head(self.dropout(self.norm(hidden.flatten(0, 1)[at])))


class Bias(nn.Module):
    """The same logits at every place."""

    def __init__(self, classes: int) -> None:
        super().__init__()
        self.logits = nn.Parameter(torch.zeros(classes))

    def forward(self, inputs: Tensor, at: Tensor) -> Tensor:
        return self.logits.expand(len(at), -1)


class _Block(nn.Module):
    def __init__(self, heads: int, width: int, dropout: float) -> None:
        super().__init__()
        self.heads, self.dropout = heads, nn.Dropout(dropout)
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.out = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = scaled_dot_product_attention(_rotated(q), _rotated(k), v, is_causal=True)
        x = x + self.dropout(self.out(attended.transpose(1, 2).flatten(2)))
        return x + self.dropout(self.mlp(x))


def _rotated(x: Tensor) -> Tensor:
    """Rotary positions, which unlike learned ones exist beyond the longest training row."""
    places, half = torch.arange(x.shape[-2], device=x.device), x.shape[-1] // 2
    angles = places[:, None] * _ROTARY_BASE ** (-torch.arange(half, device=x.device) / half)
    (first, second), cos, sin = x.chunk(2, dim=-1), angles.cos(), angles.sin()
    return torch.cat([first * cos - second * sin, first * sin + second * cos], dim=-1)

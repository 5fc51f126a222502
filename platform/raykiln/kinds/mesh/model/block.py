"""The parameters of one block of physics attention."""

import torch
from torch import nn

from raykiln.kinds.mesh.model.layers import Weights, linear_weights
from raykiln.kinds.mesh.model.shape import Shape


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

    def weights(self, samples: int, dense: torch.dtype) -> Weights:
        """The parameters as the steps of a tile take them. The maps across the whole width get the type `dense`.

        The others keep theirs: in bf16 the noise has a few hundred values, and a large mesh's sums lose small terms.
        """
        full = self.base_temperature.dtype
        weights = {
            "base_temperature": self.base_temperature.repeat(samples)[:, None, None],
            "query_key_value": torch.cat([self.query.weight, self.key.weight, self.value.weight]),
        }
        for name, layer, dtype, norm in (
            ("project", self.project, dense, self.attention_norm),
            ("project_values", self.project_values, dense, self.attention_norm),
            ("temperature_hidden", self.temperature_hidden, full, None),
            ("temperature_output", self.temperature_output, full, None),
            ("slice_logits", self.slice_logits, full, None),
            ("output", self.output, dense, None),
            ("mlp_hidden", self.mlp_hidden, dense, self.mlp_norm),
            ("mlp_output", self.mlp_output, dense, None),
        ):
            if layer is not None:
                weights |= linear_weights(name, layer, dtype, after=norm)
        return weights

"""The shape of a Transolver, and the sizes that follow from it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Shape:
    features: int
    """Inputs of a point. The first `dimensions` of them are its coordinates."""
    outputs: int
    conditions: int = 0
    width: int = 64
    layers: int = 4
    heads: int = 4
    slices: int = 32
    mlp_ratio: int = 2
    adaptive_temperature: bool = True
    gumbel: bool = True
    value_projection: bool = False
    min_temperature: float = 0.01
    max_temperature: float | None = None
    dropout: float = 0.0
    dimensions: int = 3
    reference_grid: int = 0
    """Lattice points along each axis. A point's distances to them join its inputs."""

    @property
    def head_width(self) -> int:
        return self.width // self.heads

    @property
    def encoder_inputs(self) -> int:
        return self.features + int(self.reference_grid**self.dimensions)

    def parameters(self) -> int:
        width, head, slices = self.width, self.head_width, self.slices
        encoder = (self.encoder_inputs + 1) * 2 * width + (2 * width + 2) * width
        conditions = (self.conditions + 1) * width if self.conditions else 0
        projections = (3 if self.value_projection else 2) * (width + 1) * width
        temperature = self.heads + ((head + 2) * slices + 1 if self.adaptive_temperature else 0)
        mlp = (2 * width + 1) * self.mlp_ratio * width + width
        block = 4 * width + projections + temperature + (head + 1) * slices + 3 * head**2 + mlp
        return encoder + conditions + self.layers * block + 2 * width + (width + 1) * self.outputs

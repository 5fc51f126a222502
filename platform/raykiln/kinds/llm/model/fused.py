"""Train a fused projection as its queries, keys and values, which Blockwise LR and Adam-mini treat apart."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from raykiln.engines.gradient.products import Linear


@dataclass(frozen=True)
class Fused:
    """The layout of a layer's outputs: `groups` runs, each with these parts in turn."""

    groups: int
    parts: dict[str, int]
    """Each one's outputs in a group."""
    turned: bool = False
    """Whether its weight is stored as [in, out], as GPT-2's are."""

    def cut(self, whole: Tensor) -> dict[str, Tensor]:
        rows = (whole.T if self.turned and whole.ndim == 2 else whole).unflatten(0, (self.groups, -1))
        pieces = rows.split(list(self.parts.values()), dim=1)
        return {name: piece.flatten(0, 1) for name, piece in zip(self.parts, pieces, strict=True)}

    def join(self, pieces: list[Tensor]) -> Tensor:
        whole = torch.cat([each.unflatten(0, (self.groups, -1)) for each in pieces], dim=1).flatten(0, 1)
        return whole.T.contiguous() if self.turned and whole.ndim == 2 else whole


class Split(nn.Module):
    def __init__(self, whole: nn.Module, layout: Fused) -> None:
        super().__init__()
        self._groups = layout.groups
        pieces = {field: layout.cut(tensor.detach()) for field, tensor in whole.named_parameters()}
        for name, weight in pieces["weight"].items():
            self.add_module(name, part := Linear(weight.shape[1], len(weight), bias="bias" in pieces, device="meta"))
            for field, values in pieces.items():
                setattr(part, field, nn.Parameter(values[name].contiguous()))

    def forward(self, inputs: Tensor) -> Tensor:
        outputs = [part(inputs).unflatten(-1, (self._groups, -1)) for part in self.children()]
        return (torch.cat(outputs, dim=-1) if outputs[1:] else outputs[0]).flatten(-2)


def split(network: nn.Module, layouts: Mapping[str, Fused]) -> None:
    for name, layout in layouts.items():
        network.set_submodule(name, Split(network.get_submodule(name), layout))


def joined(weights: Mapping[str, Tensor], layouts: Mapping[str, Fused]) -> dict[str, Tensor]:
    """The weights of a network that was split, under the names that it had before."""
    found = dict(weights)
    for name, layout in layouts.items():
        for field in ("weight", "bias"):
            if (keys := [f"{name}.{part}.{field}" for part in layout.parts])[0] in found:
                found[f"{name}.{field}"] = layout.join([found.pop(key) for key in keys])
    return found

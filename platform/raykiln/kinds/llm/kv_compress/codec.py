"""AQUA-KV: predict a layer's keys and values from what is already stored, and quantise only the rest.

A token's keys or values in one layer, with the heads joined, are one vector of a *stream*. The streams are numbered in
the order in which they are stored: the first layer's keys, its values, the next layer's keys, and so on.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional

from raykiln.engines.gradient.products import product
from raykiln.kinds.llm.kv_compress.quantizer import Lossless, Quantizer, Stored

_FIRST_LAYER_BITS = 4
_DAMPING = 1e-3


def sources(stream: int) -> list[int]:
    """Keys follow from the keys below. Values follow from their layer's keys and the values below."""
    return [each for each in ((stream - 1, stream - 2) if stream % 2 else (stream - 2,)) if each >= 0]


def quantizers_for(widths: Sequence[int], bits: float) -> list[Quantizer]:
    """The first layer has no layer to be predicted from, so it gets more bits."""
    return [
        Quantizer(max(bits, _FIRST_LAYER_BITS) if stream < 2 else bits, width) for stream, width in enumerate(widths)
    ]


@dataclass(frozen=True)
class Predictor:
    """In 16 bits. A weight with no columns predicts a constant."""

    weight: Tensor
    bias: Tensor

    @classmethod
    def constant(cls, value: Tensor) -> Self:
        return cls(value.new_zeros(len(value), 0).half(), _in_16_bits(value))

    def __call__(self, inputs: Sequence[Tensor]) -> Tensor:
        if not self.weight.shape[1]:
            return self.bias.float()
        joined = torch.cat(list(inputs), dim=-1) if len(inputs) > 1 else inputs[0]
        outputs = product(joined.flatten(0, -2), self.weight.float().T).add_(self.bias.float())
        return outputs.view(*joined.shape[:-1], -1)

    def to(self, device: torch.device | str) -> "Predictor":
        return Predictor(self.weight.to(device), self.bias.to(device))


class Ridge:
    """Least squares from sums over batches of rows, so that its memory does not grow with them."""

    def __init__(self, inputs: int, outputs: int, device: torch.device) -> None:
        self._gram = torch.zeros(inputs + 1, inputs + 1, dtype=torch.float64, device=device)
        self._moments = torch.zeros(inputs + 1, outputs, dtype=torch.float64, device=device)

    def add(self, inputs: Sequence[Tensor], targets: Tensor) -> None:
        extended = functional.pad(torch.cat([targets[:, :0], *inputs], dim=1), (0, 1), value=1.0)
        columns = extended.T.contiguous()
        self._gram += product(columns, extended)
        self._moments += product(columns, targets)

    def mean(self) -> Tensor:
        return self._moments[-1] / self._gram[-1, -1]

    def solve(self) -> Predictor:
        damped = self._gram.clone()
        damped.diagonal().add_(_DAMPING * self._gram.diagonal().mean())
        solution = torch.linalg.solve(damped, self._moments)
        return Predictor(_in_16_bits(solution[:-1].T), _in_16_bits(solution[-1]))


def _in_16_bits(values: Tensor) -> Tensor:
    """What a clipped predictor misses goes to the quantiser, like any other error of it."""
    largest = torch.finfo(torch.float16).max
    return values.clamp(-largest, largest).half().contiguous()


@dataclass(frozen=True)
class Stage:
    """How one stream is stored."""

    predictor: Predictor
    quantizer: Quantizer | Lossless

    def encode(self, vectors: Tensor, inputs: Sequence[Tensor]) -> tuple[Stored, Tensor]:
        """What to store, and what `decode` will make of that. `inputs` are the reconstructions of its sources."""
        predicted = self.predictor(inputs)
        stored = self.quantizer.encode(vectors - predicted)
        return stored, self.quantizer.decode(stored).add_(predicted)

    def decode(self, stored: Stored, inputs: Sequence[Tensor]) -> Tensor:
        return self.quantizer.decode(stored).add_(self.predictor(inputs))


def stages_for(predictors: Sequence[Predictor], bits: float) -> list[Stage]:
    quantizers = quantizers_for([len(each.bias) for each in predictors], bits)
    return [Stage(*pair) for pair in zip(predictors, quantizers, strict=True)]


def bits_per_value(widths: Sequence[int], bits: float) -> float:
    """Of a compressed token, with the first layer's extra bits and the scales."""
    return sum(each.bits_per_vector for each in quantizers_for(widths, bits)) / sum(widths)


def predictor_bytes(predictors: Sequence[Predictor]) -> int:
    return sum(each.weight.nbytes + each.bias.nbytes for each in predictors)

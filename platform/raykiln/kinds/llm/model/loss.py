"""The output head, with a cross-entropy that never holds all the logits at once."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from raykiln.engines.gradient.products import Linear, product
from raykiln.kinds.llm.model.shape import CHUNK_LOGITS, FEWEST_CHUNK_ROWS

IGNORED = -100
"""A target that does not count in the loss."""


def _softmax(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """The probabilities in the logits' own type, and each target's log-probability in fp32."""
    logs = logits.log_softmax(dim=1, dtype=torch.promote_types(logits.dtype, torch.float32))
    picked = logs.gather(1, targets)
    return logs.exp_().to(logits.dtype), picked


class _ChunkedLoss(torch.autograd.Function):
    """Each chunk's gradients are formed while its logits are there, so nothing is computed twice."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, softmax: Callable[..., Any], training: bool
    ) -> Tensor:
        device = hidden.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
        most = CHUNK_LOGITS["cpu" if device == "cpu" else "cuda"]
        counts, size = (targets != IGNORED)[:, None], max(FEWEST_CHUNK_ROWS, most // len(weight))
        inputs, matrix, ids = hidden.to(dtype) * counts, weight.to(dtype), targets.clamp(min=0)[:, None]
        total, places = weight.new_zeros(()), torch.arange(size, device=hidden.device)[:, None]
        to_hidden, to_weight = torch.empty_like(hidden), None
        for first in range(0, len(hidden), size):
            rows = slice(first, first + size)
            slopes, picked = softmax(product(inputs[rows], matrix.T), ids[rows])
            total -= (picked * counts[rows]).sum()
            if training:
                # p - 1 is formed in fp32: in bf16 it would round to 0 once the model is sure.
                # On a CPU, `scatter_` would take the whole chunk to fp32 and back.
                slopes[places[: len(slopes)], ids[rows]] = picked.expm1().to(dtype)
                to_hidden[rows] = product(slopes, matrix) * counts[rows]
            if training and ctx.needs_input_grad[1]:
                part = product(slopes.T, inputs[rows])  # The sum keeps its layout, which may be transposed.
                to_weight = part.to(weight.dtype) if to_weight is None else to_weight.add_(part)
        ctx.gradients = (to_hidden, to_weight)
        return total

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        (to_hidden, to_weight), ctx.gradients = ctx.gradients, None
        return to_hidden.mul_(scale), None if to_weight is None else to_weight.mul_(scale), None, None, None


def chunked_loss(hidden: Tensor, weight: Tensor, targets: Tensor, softmax: Callable[..., Any] = _softmax) -> Tensor:
    """The summed cross-entropy of the logits `hidden @ weight.T`, in nats."""
    total: Tensor = _ChunkedLoss.apply(
        hidden.flatten(0, -2), weight, targets.flatten(), softmax, torch.is_grad_enabled()
    )
    return total


class Head(Linear):
    """The loss is inside the module's call, as that is when ZeRO-3 has gathered its weight."""

    def __init__(self, width: int, vocab: int) -> None:
        super().__init__(width, vocab, bias=False)
        self.softmax: Callable[..., Any] = _softmax

    def forward(self, hidden: Tensor, targets: Tensor | None = None) -> Tensor:
        """Logits or, given `targets`, the summed cross-entropy in nats."""
        if targets is None:
            return super().forward(hidden)
        return chunked_loss(hidden, self.weight, targets, self.softmax)

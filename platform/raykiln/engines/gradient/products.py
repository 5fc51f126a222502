"""Matrix products by the faster library for this CPU.

torch gives fp32 products to Intel's MKL, which leaves an AMD processor's AVX-512 unused. oneDNN uses it.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

_ON_AMD = bool(torch.backends.mkldnn.is_available() and torch.cpu.get_capabilities().get("sse4a"))
_FEWEST_MULTIPLICATIONS = 1 << 24
"""Below this, oneDNN's set-up for a product costs more than it saves."""


def _suits_onednn(left: Tensor, columns: int) -> bool:
    plain = left.is_cpu and left.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    return _ON_AMD and plain and left.numel() * columns >= _FEWEST_MULTIPLICATIONS


def _onednn_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    weight = weight if weight.T.is_contiguous() else weight.contiguous()
    output: Tensor = torch.ops.mkldnn._linear_pointwise(inputs.contiguous(), weight, bias, "none", [], "")
    return output


# As an operation of its own, since Inductor takes oneDNN's only with a weight that is constant.
torch.library.define(_NAME := "raykiln::onednn_linear", "(Tensor inputs, Tensor weight, Tensor? bias=None) -> Tensor")
torch.library.impl(_NAME, "cpu", _onednn_linear)
torch.library.register_fake(_NAME, lambda inputs, weight, bias=None: inputs.new_empty(*inputs.shape[:-1], len(weight)))
_by_onednn: Callable[..., Tensor] = torch.ops.raykiln.onednn_linear


def product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right` for two matrices, where no gradient is needed."""
    if not _suits_onednn(left, right.shape[1]):
        return left @ right
    # A transposed matrix on the left has to be copied, so the smaller one goes there.
    if not left.is_contiguous() and right.numel() < left.numel():
        return _by_onednn(right.T, left).T
    return _by_onednn(left, right.T)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(inputs, weight)
        return _by_onednn(inputs, weight, bias)

    @staticmethod
    def backward(ctx: Any, slopes: Tensor) -> tuple[Tensor | None, ...]:
        (inputs, weight), rows = ctx.saved_tensors, slopes.flatten(0, -2).contiguous()
        for_inputs, for_weight, for_bias = ctx.needs_input_grad
        return (
            product(rows, weight).view(inputs.shape) if for_inputs else None,
            product(rows.T, inputs.flatten(0, -2)) if for_weight else None,
            rows.sum(dim=0) if for_bias else None,
        )


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Outside autocast, a weight that is kept in bf16 takes the inputs' type."""
    if weight.dtype != inputs.dtype and not torch.is_autocast_enabled(inputs.device.type):
        weight = weight.to(inputs.dtype)
    if inputs.ndim < 2 or not _suits_onednn(inputs, len(weight)):
        return nn.functional.linear(inputs, weight, bias)
    output: Tensor = _Linear.apply(inputs, weight, bias)
    return output


class Linear(nn.Linear):
    def forward(self, inputs: Tensor) -> Tensor:
        return linear(inputs, self.weight, self.bias)

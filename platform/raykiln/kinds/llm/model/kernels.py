"""Attention and GELU, each in the form that is fastest on the device. The forms differ only in rounding."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from raykiln.kinds.llm.model.shape import ATTENTION_ROWS, LONGEST_UNFUSED_CONTEXT

# GELU's tanh form is x sigmoid(x (a + b x^2)).
_A = 2 * math.sqrt(2 / math.pi)
_B = 0.044715 * _A
_GELU_ELEMENTS = 1 << 16
"""For each thread. Passes over that many stay in its core's cache."""


def attend(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None) -> Tensor:
    """Each is [batch, heads, tokens, head_width], as is the result. With no mask it is causal."""
    if mask is None and queries.is_cpu and queries.requires_grad and queries.shape[2] <= LONGEST_UNFUSED_CONTEXT:
        return _attend_by_products(queries, keys, values)
    group = queries.shape[1] // keys.shape[1]
    if group > 1 and not queries.is_cpu and queries.dtype == torch.float32:
        # CUDA's fused fp32 kernel takes no grouped heads, and the other one holds the whole attention matrix.
        keys, values = keys.repeat_interleave(group, dim=1), values.repeat_interleave(group, dim=1)
    grouped = keys.shape[1] != queries.shape[1]
    return functional.scaled_dot_product_attention(
        queries, keys, values, mask, is_causal=mask is None, enable_gqa=grouped
    )


def _attend_by_products(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """In a short context a CPU's fused kernel skips none of the future, and its backward pass gains nothing by bf16."""
    batch, heads, _, head_width = queries.shape
    group, keys, values = heads // keys.shape[1], keys.flatten(0, 1), values.flatten(0, 1)
    parts, end = [], 0
    for block in queries.split(ATTENTION_ROWS, dim=2):
        start, end = end, end + block.shape[2]
        # The queries that share a key head become more rows of one matrix.
        future = block.new_full((end - start, end), -math.inf).triu(start + 1).repeat(group, 1)
        rows = block.reshape(len(keys), -1, head_width)
        scores = torch.baddbmm(future, rows, keys[:, :end].mT, alpha=head_width**-0.5)
        parts.append((scores.softmax(dim=-1) @ values[:, :end]).view(batch, heads, -1, head_width).transpose(1, 2))
    return torch.cat(parts, dim=1).transpose(1, 2)


def gelu(inputs: Tensor) -> Tensor:
    """The tanh form. On a CPU, torch's tanh takes several times as long as its sigmoid."""
    if inputs.is_cpu and torch.compiler.is_compiling():
        return inputs * torch.sigmoid(inputs * (_A + _B * inputs * inputs))
    if inputs.is_cpu and inputs.requires_grad and inputs.numel() > _GELU_ELEMENTS:
        output: Tensor = _Gelu.apply(inputs)
        return output
    return functional.gelu(inputs, approximate="tanh")


class _Gelu(torch.autograd.Function):
    """It keeps the derivative in place of the input, so the backward pass is one product."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor) -> Tensor:
        outputs, slopes = inputs.new_empty(inputs.shape), inputs.new_empty(inputs.shape)
        size = _GELU_ELEMENTS * torch.get_num_threads()
        a = inputs.new_tensor(_A, dtype=torch.promote_types(inputs.dtype, torch.float32))
        for x, output, slope in zip(*(each.flatten().split(size) for each in (inputs, outputs, slopes)), strict=True):
            x = x.to(a.dtype)
            gate = torch.addcmul(a, x, x, value=_B).mul_(x).sigmoid_()
            y = x * gate
            output.copy_(y)
            steepness = torch.addcmul(a, x, x, value=3 * _B).mul_(y)
            slope.copy_(gate.lerp_(a.new_ones(()), steepness))  # gate + steepness (1 - gate)
        ctx.save_for_backward(slopes)
        return outputs

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> Tensor:
        slopes: Tensor = ctx.saved_tensors[0]
        return scale * slopes

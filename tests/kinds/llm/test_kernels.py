"""The forms that a CPU trains with, against torch's own operations."""

from unittest import mock

import pytest
import torch
from torch.nn import functional

from raykiln.engines.gradient import products
from raykiln.kinds.llm.model.kernels import attend, gelu


def drawn(*shape, dtype=torch.float64):
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randn(shape, generator=generator).to(dtype).requires_grad_()


def with_gradients(output, inputs):
    return [output, *torch.autograd.grad(output, inputs, drawn(*output.shape, dtype=output.dtype))]


@pytest.mark.parametrize("kv_heads", [4, 2])
@pytest.mark.parametrize("tokens", [1, 64, 150])
def test_attention_by_blocks_equals_the_fused_kernel(tokens, kv_heads):
    inputs = [drawn(2, 4, tokens, 8), drawn(2, kv_heads, tokens, 8), drawn(2, kv_heads, tokens, 8).flip(-1)]
    expected = functional.scaled_dot_product_attention(*inputs, is_causal=True, enable_gqa=True)
    torch.testing.assert_close(with_gradients(attend(*inputs, None), inputs), with_gradients(expected, inputs))


@pytest.mark.parametrize(("dtype", "kv_heads"), [(torch.float32, 4), (torch.bfloat16, 2)])
def test_a_gpu_gets_attention_in_a_form_that_its_fused_kernels_take(dtype, kv_heads):
    queries, keys = (torch.empty(1, heads, 16, 8, dtype=dtype, device="meta") for heads in (4, 2))
    with mock.patch.object(functional, "scaled_dot_product_attention") as fused:
        attend(queries, keys, keys, None)
    (_, given_keys, given_values, mask), options = fused.call_args
    assert (given_keys.shape[1], given_values.shape[1], mask) == (kv_heads, kv_heads, None)
    assert options == {"is_causal": True, "enable_gqa": kv_heads < 4}


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float64, 1e-12), (torch.float32, 5e-6), (torch.bfloat16, 1e-2)]
)
def test_gelu_equals_torchs_in_both_tails(dtype, tolerance):
    inputs = (4 * drawn(3, 700, 100)).to(dtype)
    exact = inputs.double()
    found = with_gradients(gelu(inputs), [inputs])
    expected = with_gradients(functional.gelu(exact, approximate="tanh"), [exact])
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=tolerance, check_dtype=False)


def test_the_gelu_that_is_compiled_is_the_same_function():
    inputs = 4 * drawn(1000)
    with mock.patch.object(torch.compiler, "is_compiling", return_value=True):
        found = gelu(inputs)
    torch.testing.assert_close(found, functional.gelu(inputs, approximate="tanh"))


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize(("width", "outputs"), [(24, 40), (40, 24), (1, 1)])
def test_onednn_gives_a_linear_layers_values_and_gradients(monkeypatch, width, outputs, bias):
    monkeypatch.setattr(products, "_ON_AMD", True)
    monkeypatch.setattr(products, "_FEWEST_MULTIPLICATIONS", 1)
    layer, inputs = products.Linear(width, outputs, bias), drawn(7, 3, width, dtype=torch.float32).transpose(0, 1)
    wanted, found = [inputs, *layer.parameters()], layer(inputs)
    assert "_Linear" in found.grad_fn.name()
    expected = functional.linear(inputs, layer.weight, layer.bias)
    torch.testing.assert_close(with_gradients(found, wanted), with_gradients(expected, wanted))


def test_inductor_compiles_a_layer_that_uses_onednn(monkeypatch):
    monkeypatch.setattr(products, "_ON_AMD", True)
    layer, inputs = products.Linear(128, 256, bias=False), drawn(2, 256, 128, dtype=torch.float32)
    wanted, found = [inputs, layer.weight], torch.compile(layer, fullgraph=True)(inputs)
    expected = functional.linear(inputs, layer.weight)
    torch.testing.assert_close(with_gradients(found, wanted), with_gradients(expected, wanted), atol=1e-4, rtol=1e-4)

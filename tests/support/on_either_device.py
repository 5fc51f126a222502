"""Small computations that a test runs in its own process on the CPU, and in another on the simulated GPU."""

import copy
import io

import torch
from torch import nn

from raykiln.engines.devices import current_gpu


def saved_and_loaded(tensor):
    torch.save(tensor, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def value_of(code, on_gpu):
    x = torch.arange(4.0, device=current_gpu() if on_gpu else "cpu").view(2, 2)
    value = eval(code, {"copy": copy, "nn": nn, "saved_and_loaded": saved_and_loaded, "torch": torch, "x": x})
    assert value.device == x.device
    return value.tolist()


def weights_after_a_step(layer, on_gpu):
    torch.manual_seed(0)
    model, x, device = eval(layer), torch.randn(3, 2, 4), current_gpu() if on_gpu else "cpu"
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)  # Made before the move, which keeps the parameters.
    model.to(device)(x.to(device))[0].square().sum().backward()
    optimizer.step()
    return nn.utils.parameters_to_vector(model.parameters()).tolist()


def types_under_autocast():
    x = torch.ones(2, 2, device=current_gpu())
    with torch.autocast(x.device.type, torch.bfloat16):
        return (x @ x).dtype, (x @ x).softmax(0).dtype, (x + x).dtype, (x.cpu() @ x.cpu()).dtype

"""The encoder and the head on a tile of points, forward and backward, in the manner of `steps`."""

import torch
from torch import Tensor

from raykiln.kinds.mesh.model import layers
from raykiln.kinds.mesh.model.buffers import cast
from raykiln.kinds.mesh.model.layers import Weights, linear, linear_backward, linear_gradients
from raykiln.kinds.mesh.model.steps import Call


def _distances(lattice: Tensor, features: Tensor) -> Tensor:
    """[B, lattice points, T]"""
    squares = [(features[:, axis, None] - lattice[:, axis, None]).square_() for axis in range(lattice.shape[1])]
    return sum(squares[1:], squares[0]).sqrt_()


def _encoder_layers(call: Call, features: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    lattice = call.weights["lattice"]
    inputs = torch.cat([features, _distances(lattice, features)], dim=1) if len(lattice) else features
    inputs = cast(inputs, call.weights["encoder_hidden.weight"].dtype)
    inner = linear(call.weights, "encoder_hidden", inputs)
    return inputs, inner, layers.gelu(inner)


def encode(call: Call, features: Tensor) -> Tensor:
    """[B, features, T] to [B, C, T]."""
    encoded, shift = linear(call.weights, "encoder_output", _encoder_layers(call, features)[2]), call.weights["shift"]
    return torch.add(encoded, shift, out=call.allocate(encoded.shape, shift.dtype))


def encode_backward(call: Call, features: Tensor, d_hidden: Tensor, to_inputs: bool) -> tuple[Tensor | None, Weights]:
    shape, weights = call.shape, call.weights
    inputs, inner, activated = _encoder_layers(call, features)
    d_update = cast(d_hidden, inner.dtype)
    d_inner = layers.gelu_backward(linear_backward(weights, "encoder_output", d_update), inner)
    gradients = {"shift": d_hidden.sum(dim=2, keepdim=True)} | linear_gradients("encoder_output", d_update, activated)
    gradients |= linear_gradients("encoder_hidden", d_inner, inputs)
    if not to_inputs:
        return None, gradients
    d_inputs = linear_backward(weights, "encoder_hidden", d_inner).to(features.dtype)
    d_features = d_inputs[:, : shape.features]
    if len(lattice := weights["lattice"]):
        distances = _distances(lattice, features)
        pulls = torch.where(distances > 0, d_inputs[:, shape.features :] / distances, 0)
        positions = features[:, : shape.dimensions]
        d_features[:, : shape.dimensions] += positions * pulls.sum(dim=1, keepdim=True) - lattice.T @ pulls
    return d_features, gradients


def decode(call: Call, hidden: Tensor) -> Tensor:
    """[B, C, T] to [B, outputs, T]."""
    return linear(call.weights, "head", layers.standardise(hidden)[0], call.allocate)


def decode_backward(call: Call, hidden: Tensor, d_outputs: Tensor, to_inputs: bool) -> tuple[Tensor | None, Weights]:
    normed, scale = layers.standardise(hidden)
    gradients = linear_gradients("head", d_outputs, normed)
    if not to_inputs:
        return None, gradients
    d_normed = linear_backward(call.weights, "head", d_outputs, call.allocate)
    return layers.standardise_backward(d_normed, normed).mul_(scale), gradients

"""Transolver++ written straight from its equations: no tiles, no shards, every tensor whole.

It borrows a model's parameters and nothing else. The tests hold ours to it, and the benchmark times it.
"""

import torch
from torch.nn import functional


def direct_forward(model, features, conditions=None, draw_uniform=None):
    """`draw_uniform(block, shape)` gives the noise's U. The default draws it with `torch.rand`."""
    shape = model.shape
    hidden = model.encoder_output(functional.gelu(model.encoder_hidden(features))) + model.offset
    if conditions is not None:
        hidden = hidden + model.embed_conditions(conditions)[:, None]

    def split_heads(values):  # [B, N, C] -> [B, H, N, D]
        return values.unflatten(2, (shape.heads, -1)).transpose(1, 2).contiguous()

    for index, block in enumerate(model.blocks):
        normed = block.attention_norm(hidden)
        z = split_heads(block.project(normed))
        tau = block.base_temperature[:, None, None]
        if shape.adaptive_temperature:
            tau = tau + functional.gelu(block.temperature_output(functional.gelu(block.temperature_hidden(z))))
        logits = block.slice_logits(z)
        if shape.gumbel:
            u = draw_uniform(index, logits.shape) if draw_uniform else torch.rand(logits.shape, device=z.device)
            logits = logits - torch.log(-torch.log(u + 1e-8) + 1e-8)
        weights = torch.softmax(logits / tau.clamp(shape.min_temperature, shape.max_temperature), dim=-1)
        values = split_heads(block.project_values(normed)) if shape.value_projection else z
        states = (weights.mT @ values) / (weights.sum(dim=2)[..., None] + 1e-5)
        states = functional.scaled_dot_product_attention(block.query(states), block.key(states), block.value(states))
        hidden = hidden + block.output((weights @ states).transpose(1, 2).flatten(2))
        hidden = hidden + block.mlp_output(functional.gelu(block.mlp_hidden(block.mlp_norm(hidden))))
    return model.head(model.final_norm(hidden))

"""GPT-2 (Radford et al., 2019) and LLaMA (Touvron et al., 2023) as one decoder in plain PyTorch."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from raykiln.engines.gradient.products import Linear
from raykiln.kinds.llm.model.kernels import attend, gelu
from raykiln.kinds.llm.model.loss import Head
from raykiln.kinds.llm.model.shape import Shape

_INIT_STD = 0.02


@dataclass
class LayerCache:
    """The keys and values of the tokens so far, each [batch, kv_heads, tokens, head_width]."""

    keys: Tensor | None = None
    values: Tensor | None = None

    @property
    def tokens(self) -> int:
        return 0 if self.keys is None else self.keys.shape[2]

    def extend(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        self.keys = keys if self.keys is None else torch.cat([self.keys, keys], dim=2)
        self.values = values if self.values is None else torch.cat([self.values, values], dim=2)
        return self.keys, self.values


def _norm(shape: Shape) -> nn.Module:
    if shape.family == "llama":
        return nn.RMSNorm(shape.width, eps=shape.norm_eps)
    return nn.LayerNorm(shape.width, eps=shape.norm_eps, bias=shape.bias)


def _rotate(heads: Tensor, rotation: Tensor) -> Tensor:
    """RoPE, pairing each channel of the first half with its twin in the second."""
    (cos, sin), (first, second) = rotation, heads.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).to(heads.dtype)


class Attention(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.head_width = shape.head_width
        # Not one fused matrix, as Blockwise LR gives the values another rate than the queries and keys.
        self.query = Linear(shape.width, shape.width, bias=shape.bias)
        self.key = Linear(shape.width, shape.kv_heads * shape.head_width, bias=shape.bias)
        self.value = Linear(shape.width, shape.kv_heads * shape.head_width, bias=shape.bias)
        self.output = Linear(shape.width, shape.width, bias=shape.bias)

    def forward(self, hidden: Tensor, rotation: Tensor | None, cache: LayerCache | None) -> Tensor:
        queries, keys, values = (  # [batch, heads, tokens, head_width]
            project(hidden).unflatten(-1, (-1, self.head_width)).transpose(1, 2)
            for project in (self.query, self.key, self.value)
        )
        if rotation is not None:
            queries, keys = _rotate(queries, rotation), _rotate(keys, rotation)
        mask = None
        if cache is not None:
            past = cache.tokens
            keys, values = cache.extend(keys, values)
            mask = hidden.new_ones(hidden.shape[1], cache.tokens, dtype=torch.bool).tril(past)
        output: Tensor = self.output(attend(queries, keys, values, mask).transpose(1, 2).flatten(2))
        return output


class FeedForward(nn.Module):
    """SwiGLU for LLaMA, GELU for GPT-2."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.gate = Linear(shape.width, shape.ffn, bias=False) if shape.family == "llama" else None
        self.up = Linear(shape.width, shape.ffn, bias=shape.bias)
        self.down = Linear(shape.ffn, shape.width, bias=shape.bias)

    def forward(self, hidden: Tensor) -> Tensor:
        inner = gelu(self.up(hidden)) if self.gate is None else functional.silu(self.gate(hidden)) * self.up(hidden)
        output: Tensor = self.down(inner)
        return output


class Layer(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.attention_norm, self.attention = _norm(shape), Attention(shape)
        self.ffn_norm, self.ffn = _norm(shape), FeedForward(shape)

    def forward(self, hidden: Tensor, rotation: Tensor | None, cache: LayerCache | None) -> Tensor:
        hidden = hidden + self.attention(self.attention_norm(hidden), rotation, cache)
        output: Tensor = hidden + self.ffn(self.ffn_norm(hidden))
        return output


class Transformer(nn.Module):
    def __init__(
        self, shape: Shape, seed: int | None = 0, *, activation_checkpointing: bool = False, hollow: bool = False
    ) -> None:
        """With no seed the weights are left as they lie in memory. A hollow model's are on the meta device."""
        super().__init__()
        self.shape, self.activation_checkpointing = shape, activation_checkpointing
        with torch.device("meta"):  # PyTorch's own initialisation would be thrown away.
            self.embed_tokens = nn.Embedding(shape.vocab, shape.width)
            self.embed_positions = nn.Embedding(shape.context, shape.width) if shape.family == "gpt2" else None
            self.layers = nn.ModuleList(Layer(shape) for _ in range(shape.layers))
            self.final_norm = _norm(shape)
            self.lm_head = Head(shape.width, shape.vocab)
        if not hollow:
            self.to_empty(device="cpu")
        if shape.tie_embeddings:
            self.lm_head.weight = self.embed_tokens.weight
        if seed is not None and not hollow:
            for tensor, values in zip(self.parameters(), self.random_weights(seed), strict=True):
                tensor.data = values
        self._table = torch.zeros(2, 0)

    def random_weights(self, seed: int) -> Iterator[Tensor]:
        """A first value for each parameter."""
        generator = torch.Generator().manual_seed(seed)
        for name, tensor in self.named_parameters():
            if tensor.ndim == 1:
                yield torch.full(tensor.shape, 0.0 if name.endswith("bias") else 1.0)
                continue
            # As in GPT-2, what writes to the residual stream starts smaller in a deeper model.
            depth = 2 * self.shape.layers if name.endswith(("output.weight", "down.weight")) else 1
            yield torch.empty(tensor.shape).normal_(std=_INIT_STD / math.sqrt(depth), generator=generator)

    def forward(self, tokens: Tensor, targets: Tensor | None = None, cache: list[LayerCache] | None = None) -> Tensor:
        """Logits [batch, tokens, vocab] or, given `targets`, the summed cross-entropy in nats."""
        if cache == []:
            cache += [LayerCache() for _ in self.layers]
        start = cache[0].tokens if cache else 0
        end = start + tokens.shape[1]
        if end > self.shape.context:
            raise ValueError(f"{end} tokens do not fit the context of {self.shape.context}")
        hidden = self.embed_tokens(tokens)  # [batch, tokens, width]
        if self.embed_positions is not None:
            hidden = hidden + self.embed_positions(torch.arange(start, end, device=tokens.device))
        rotation = self._rotation(end, tokens.device)[:, start:end] if self.shape.family == "llama" else None
        for index, layer in enumerate(self.layers):
            if self.activation_checkpointing and self.training and torch.is_grad_enabled():
                # The other kind of checkpoint compares saved shapes, and ZeRO-3 has emptied the weights by then.
                hidden = checkpoint(layer, hidden, rotation, None, use_reentrant=True)
            else:
                hidden = layer(hidden, rotation, cache[index] if cache else None)
        output: Tensor = self.lm_head(self.final_norm(hidden), targets)
        return output

    @torch.inference_mode(False)
    def _rotation(self, tokens: int, device: torch.device) -> Tensor:
        """The table grows as it is needed: for a context of millions it would take gigabytes."""
        if self._table.shape[1] < tokens or self._table.device != device:
            self._table = _rotation_table(self.shape, min(self.shape.context, 2 * tokens)).to(device)
        return self._table

    def compile_parts(self) -> None:
        """The layers are alike, so one is compiled and all use it: the time does not grow with the depth."""
        for layer in self.layers:
            layer.compile()
        self.lm_head.softmax = torch.compile(self.lm_head.softmax)


def _rotation_table(shape: Shape, tokens: int) -> Tensor:
    """RoPE's cosines and sines, [2, tokens, head_width / 2], stretched by Hugging Face's rules for a longer context."""
    frequencies = shape.rope_base ** -(torch.arange(0, shape.head_width, 2, dtype=torch.float64) / shape.head_width)
    rule, gain = shape.rope_scaling or {}, 1.0
    slowed = frequencies / rule.get("factor", 1)
    match rule.get("rope_type"):  # `dynamic` changes nothing within the model's context.
        case "linear":
            frequencies = slowed
        case "llama3":
            turns = rule["original_max_position_embeddings"] * frequencies / math.tau
            kept = (turns - rule["low_freq_factor"]) / (rule["high_freq_factor"] - rule["low_freq_factor"])
            frequencies = slowed.lerp(frequencies, kept.clamp(0, 1))
        case "yarn":
            frequencies, gain = frequencies.lerp(slowed, _yarn_ramp(shape, rule)), _yarn_gain(rule)
    angles = torch.outer(torch.arange(tokens, dtype=torch.float64), frequencies)
    return (gain * torch.stack([angles.cos(), angles.sin()])).float()


def _yarn_ramp(shape: Shape, rule: Mapping[str, Any]) -> Tensor:
    """How far each pair of channels is slowed, from 0 to 1 (Peng et al., 2023)."""

    def pair_that_turns(times: float) -> float:
        wavelength = rule["original_max_position_embeddings"] / times
        return shape.head_width * math.log(wavelength / math.tau, shape.rope_base) / 2

    low, high = pair_that_turns(rule.get("beta_fast", 32)), pair_that_turns(rule.get("beta_slow", 1))
    if rule.get("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, shape.head_width - 1)
    return ((torch.arange(shape.head_width // 2, dtype=torch.float64) - low) / (high - low or 0.001)).clamp(0, 1)


def _yarn_gain(rule: Mapping[str, Any]) -> float:
    growth = 0.1 * math.log(max(1, rule["factor"]))
    above, below = (rule["mscale"], rule["mscale_all_dim"]) if {"mscale", "mscale_all_dim"} <= set(rule) else (1, 0)
    return float(rule.get("attention_factor", (1 + above * growth) / (1 + below * growth)))

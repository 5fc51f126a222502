"""A `transformers` cache that holds packed bits.

New tokens wait, exact, until enough have gathered, and are then compressed together. Each forward pass rebuilds the
compressed ones on its way up the layers, and holds only the reconstructions that the next layer is predicted from.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache, CacheLayerMixin, DynamicCache

from raykiln.errors import InputError
from raykiln.kinds.llm.kv_compress.codec import Stage, sources
from raykiln.kinds.llm.kv_compress.layout import Layout
from raykiln.kinds.llm.kv_compress.quantizer import Stored
from raykiln.kinds.llm.kv_compress.rotation import Turn


@dataclass(frozen=True)
class Scheme:
    """All that a cache needs besides the model's config. Caches share it."""

    layout: Layout
    stages: Sequence[Stage]
    first_tokens: int
    recent_tokens: int

    def to(self, device: torch.device | str) -> "Scheme":
        return replace(self, stages=[replace(each, predictor=each.predictor.to(device)) for each in self.stages])


@dataclass
class _Held:
    """One stream. Every tensor starts with [batch, tokens]."""

    first: Tensor
    """Exact copies of each row's first tokens, which draw much of the attention."""
    recent: Tensor
    stored: Stored = ()


class _CompressedLayer(CacheLayerMixin):  # type: ignore[misc]
    """It only holds. `CompressedCache` does the work, as each layer depends on the one below."""

    is_sliding, is_croppable, supports_early_init = False, True, False

    def __init__(self) -> None:
        super().__init__()
        self.streams: list[_Held] = []

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor, first_tokens: int = 0) -> None:
        def zeros(states: Tensor, tokens: int) -> Tensor:
            return states.new_zeros(len(states), tokens, states.shape[1], states.shape[3])

        self.streams = [_Held(zeros(each, first_tokens), zeros(each, 0)) for each in (key_states, value_states)]
        self.is_initialized = True

    def update(self, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        raise TypeError("A compressed layer depends on the one below it. Call the cache's update.")

    @property
    def compressed(self) -> int:
        return self.streams[0].stored[0].shape[1] if self.streams and self.streams[0].stored else 0

    def get_seq_length(self) -> int:
        return self.compressed + self.streams[0].recent.shape[1] if self.streams else 0

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.get_seq_length() + query_length, 0

    def get_max_length(self) -> int:
        return -1

    def reset(self) -> None:
        self.streams, self.is_initialized = [], False

    def crop(self, tokens_to_remove: int) -> None:
        kept = max(self.get_seq_length() + tokens_to_remove, 0)
        recent = kept - self.compressed
        for each in self.streams:
            each.recent = each.recent[:, : max(recent, 0)].clone()
            if recent < 0:
                each.stored = tuple(part[:, :kept].clone() for part in each.stored) if kept else ()

    def batch_select_indices(self, indices: Tensor) -> None:
        self.streams = [
            _Held(each.first[indices], each.recent[indices], tuple(part[indices] for part in each.stored))
            for each in self.streams
        ]

    reorder_cache = batch_select_indices


@dataclass
class _Walk:
    """Some tokens on their way up the layers."""

    turns: list[Turn]
    first: tuple[Tensor, Tensor, Tensor]
    """The row, the slot and the column of each of them that is among its row's first tokens."""
    reconstructions: dict[int, Tensor] = field(default_factory=dict)

    def step(self, stream: int, reconstruct: Callable[[list[Tensor]], Tensor]) -> Tensor:
        self.reconstructions[stream] = reconstruct([self.reconstructions[each] for each in sources(stream)])
        self.reconstructions.pop(stream - 2, None)
        return self.reconstructions[stream]


class CompressedCache(Cache):  # type: ignore[misc]
    """For one call of `generate`, or one conversation.

    Most models tell their cache where a padded row starts. For the others, give the prompts' `attention_mask`.
    """

    def __init__(self, config: Any, scheme: Scheme, attention_mask: Tensor | None = None) -> None:
        layers = DynamicCache(config=config).layers
        for index in scheme.layout.layers:
            layers[index] = _CompressedLayer()
        super().__init__(layers=layers)
        self._scheme = scheme
        self._padding = None if attention_mask is None else attention_mask.long().argmax(dim=1)
        self._forget()

    def _forget(self) -> None:
        self._positions = torch.zeros(0, 0, dtype=torch.int32)
        self._first_columns = torch.zeros(0, 0, dtype=torch.int64)
        """Where each row's exact first tokens belong, or -1."""
        self._long_from: int | None = None
        self._reading: _Walk | None = None
        self._writing: _Walk | None = None

    @torch.no_grad()
    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        layer, layout = self.layers[layer_idx], self._scheme.layout
        if not isinstance(layer, _CompressedLayer):
            return super().update(key_states, value_states, layer_idx, *args, **kwargs)
        stream = 2 * layout.layers.index(layer_idx)
        if not layer.is_initialized:
            self._require_shapes(stream, key_states, value_states)
            layer.lazy_initialization(key_states, value_states, self._scheme.first_tokens)
        if stream == 0:
            self._begin_pass(layer, key_states, (kwargs.get("kwargs") or {}).get("position_ids"))
        keys = self._update_stream(stream, layer.streams[0], key_states)
        values = self._update_stream(stream + 1, layer.streams[1], value_states)
        if layer_idx == layout.layers[-1]:
            self._reading = self._writing = None
        return keys, values

    def _begin_pass(self, layer: _CompressedLayer, keys: Tensor, positions: Tensor | None) -> None:
        rows, _, tokens, _ = keys.shape
        compressed, before = layer.compressed, layer.get_seq_length()
        if not before:
            self._scheme = self._scheme.to(keys.device)
            self._positions = torch.zeros(rows, 0, dtype=torch.int32, device=keys.device)
            self._first_columns = torch.full((rows, self._scheme.first_tokens), -1, device=keys.device)
        if positions is None or positions.ndim != 2:
            positions = self._positions_by_padding(rows, torch.arange(before, before + tokens, device=keys.device))
        if self._long_from is None and self._scheme.layout.is_long(positions):
            self._long_from = before
        self._positions = torch.cat([self._positions, positions.int().expand(rows, -1)], dim=1)

        self._reading = self._walk(0, compressed) if compressed else None
        self._writing, total = None, before + tokens
        if total - compressed >= self._scheme.recent_tokens:
            padding = (total - 1 - positions[:, -1:]).clamp_min(0)
            columns = padding + torch.arange(self._scheme.first_tokens, device=keys.device)
            self._first_columns = torch.where((compressed <= columns) & (columns < total), columns, self._first_columns)
            self._writing = self._walk(compressed, total)

    def _positions_by_padding(self, rows: int, columns: Tensor) -> Tensor:
        if self._padding is None and rows > 1:
            raise InputError(
                "This model does not tell its cache where each row of a batch starts. "
                "Make the cache with the prompts' mask: cache(attention_mask=inputs['attention_mask'])."
            )
        if self._padding is None:
            return columns[None]
        padding = self._padding.to(columns.device).repeat_interleave(rows // len(self._padding))  # For beams.
        return (columns - padding[:, None]).clamp_min(0)

    def _walk(self, start: int, end: int) -> _Walk:
        long_from = None if self._long_from is None else self._long_from - start
        turns = [each.at(self._positions[:, start:end], long_from) for each in self._scheme.layout.rotations]
        rows, slots = ((start <= self._first_columns) & (self._first_columns < end)).nonzero(as_tuple=True)
        return _Walk(turns, (rows, slots, self._first_columns[rows, slots] - start))

    def _update_stream(self, stream: int, held: _Held, new: Tensor) -> Tensor:
        held.recent = torch.cat([held.recent, new.transpose(1, 2)], dim=1)
        states = self._read(stream, held, self._reading) if self._reading else held.recent.transpose(1, 2)
        if self._writing:
            self._write(stream, held, self._writing)
        return states

    def _read(self, stream: int, held: _Held, walk: _Walk) -> Tensor:
        """All the tokens, as attention takes them."""
        stage, rotation = self._scheme.stages[stream], self._scheme.layout.streams[stream].rotation
        old = walk.step(stream, lambda inputs: stage.decode(held.stored, inputs)).unflatten(2, held.recent.shape[2:])
        old = old if rotation is None else walk.turns[rotation].forth(old)
        states = torch.cat([old.to(held.recent.dtype).transpose(1, 2), held.recent.transpose(1, 2)], dim=2)
        rows, slots, columns = walk.first
        states[rows, :, columns] = held.first[rows, slots]
        return states

    def _write(self, stream: int, held: _Held, walk: _Walk) -> None:
        stage, rotation = self._scheme.stages[stream], self._scheme.layout.streams[stream].rotation
        states = held.recent.float() if rotation is None else walk.turns[rotation].back(held.recent.float())

        def store(inputs: list[Tensor]) -> Tensor:
            stored, reconstruction = stage.encode(states.flatten(2), inputs)
            joined = (torch.cat(pair, dim=1) for pair in zip(held.stored, stored, strict=True))
            held.stored = tuple(joined) if held.stored else stored
            return reconstruction

        walk.step(stream, store)
        rows, slots, columns = walk.first
        held.first[rows, slots] = held.recent[rows, columns]
        held.recent = held.recent[:, :0].clone()

    def _require_shapes(self, stream: int, *states: Tensor) -> None:
        for expected, each in zip(self._scheme.layout.streams[stream:], states, strict=False):
            if (each.shape[1], each.shape[3]) != (expected.heads, expected.head_size):
                raise InputError(
                    f"The predictors are for {expected.heads} heads of size {expected.head_size}, and this model has "
                    f"{each.shape[1]} of size {each.shape[3]}. Use the model that they were calibrated on."
                )

    def reset(self) -> None:
        super().reset()
        self._forget()

    def crop(self, tokens_to_remove: int) -> None:
        """Drop the last tokens, for a negative count. Those that were compressed along with them stay so."""
        if tokens_to_remove > 0:
            raise ValueError(f"crop takes minus the number of tokens to remove, and got {tokens_to_remove}.")
        super().crop(tokens_to_remove)
        kept = self.get_seq_length(self._scheme.layout.layers[0])
        self._positions = self._positions[:, :kept]
        self._first_columns = self._first_columns.masked_fill(self._first_columns >= kept, -1)
        if self._long_from is not None and self._long_from >= kept:
            self._long_from = None

    def reorder_cache(self, beam_idx: Tensor) -> None:
        super().reorder_cache(beam_idx)
        self._select_rows(beam_idx)

    def batch_select_indices(self, indices: Tensor) -> None:
        super().batch_select_indices(indices)
        self._select_rows(indices)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.batch_select_indices(torch.arange(len(self._positions)).repeat_interleave(repeats))

    def _select_rows(self, indices: Tensor) -> None:
        if rows := len(self._positions):
            self._positions, self._first_columns = self._positions[indices], self._first_columns[indices]
            if self._padding is not None:
                padding = self._padding.to(self._positions.device)
                self._padding = padding.repeat_interleave(rows // len(padding))[indices]

    def nbytes(self) -> int:
        """The memory of every tensor that it holds. The predictors, which all caches share, are not among them."""
        own = [value for name, value in vars(self).items() if name != "_scheme"]
        return sum({each.data_ptr(): each.nbytes() for each in map(Tensor.untyped_storage, _tensors(own))}.values())


def keep_cache_in_generate(network: Any) -> None:
    """Phi-3 drops its cache where a sequence outgrows the short frequencies, and would go on with a plain one."""
    prepare = network.prepare_inputs_for_generation

    @functools.wraps(prepare)
    def with_the_same_cache(*args: Any, **kwargs: Any) -> Any:
        inputs, cache = prepare(*args, **kwargs), kwargs.get("cache")
        if isinstance(cache, CompressedCache) and inputs.get("cache") is None:
            cache.reset()
            inputs["cache"] = cache
        return inputs

    network.prepare_inputs_for_generation = with_the_same_cache


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _tensors(each)
    elif hasattr(value, "__dict__") and not callable(value):
        yield from _tensors(vars(value))

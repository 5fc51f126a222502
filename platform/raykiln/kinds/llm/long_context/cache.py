"""ParallelComp's work on keys and values: evicting tokens from a chunk, and joining chunks."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import max_pool1d

from raykiln.kinds.llm.long_context.settings import Eviction

OBSERVERS = 8
"""How many of the query's last tokens say which of a chunk's tokens matter."""
_POOL_WIDTH = 7
_EDGE_TOKENS = 100


@dataclass(frozen=True)
class Memory:
    """What a network holds of the text that it has read."""

    layers: Sequence[tuple[Tensor, Tensor]]
    """Each layer's keys and values, of shape (1, heads, entries, width). All have as many entries."""
    positions: Tensor
    """Of the entries. After an eviction they hold only for the layers with a sliding window, which alone need them."""
    next_position: int

    def __len__(self) -> int:
        return len(self.positions)

    @property
    def bytes(self) -> int:
        return sum(each.nbytes for layer in self.layers for each in layer)

    def without_first(self, count: int) -> "Memory":
        layers = [(keys[:, :, count:], values[:, :, count:]) for keys, values in self.layers]
        return Memory(layers, self.positions[count:], self.next_position)


def join(memories: Sequence[Memory]) -> Memory:
    """Keys keep their positions, which therefore repeat, and what follows comes after the longest chunk."""
    if len(memories) == 1:
        return memories[0]
    layers = [
        (torch.cat([keys for keys, _ in layer], dim=2), torch.cat([values for _, values in layer], dim=2))
        for layer in zip(*(each.layers for each in memories), strict=True)
    ]
    positions = torch.cat([each.positions for each in memories])
    return Memory(layers, positions, max(each.next_position for each in memories))


def evict(memory: Memory, attention: Sequence[Tensor], eviction: Eviction, sliding: Sequence[bool]) -> Memory:
    """Each head keeps the entries that the query attends to most, in their order, and none of its outliers.

    `attention` has each layer's weights from the query's last tokens, of shape (query heads, tokens, entries).
    """
    scores = {
        index: _importance(attention[index], keys.shape[1], eviction, index)
        for index, (keys, _) in enumerate(memory.layers)
        if not sliding[index]
    }
    # One mask serves all layers and heads, so those with fewer outliers also lose their least attended entries.
    outliers = max((int(each.isinf().sum(dim=-1).max()) for each in scores.values()), default=0)
    count = max(1, min(len(memory) - outliers, eviction.capacity or len(memory)))
    layers = []
    for index, (keys, values) in enumerate(memory.layers):
        if sliding[index]:
            # Its mask goes by position, so its heads must all keep the same entries: the last, which the query sees.
            layers.append((keys[:, :, -count:].clone(), values[:, :, -count:].clone()))
            continue
        # Pooling makes ties, and only a stable sort breaks them alike on every device.
        kept = scores[index].argsort(dim=-1, descending=True, stable=True)[:, :count].sort(dim=-1).values
        layers.append((_entries(keys, kept), _entries(values, kept)))
    return Memory(layers, memory.positions[-count:], memory.next_position)


def _entries(states: Tensor, kept: Tensor) -> Tensor:
    return states.gather(2, kept[None, :, :, None].expand(1, -1, -1, states.shape[-1]))


def _importance(attention: Tensor, heads: int, eviction: Eviction, layer: int) -> Tensor:
    """Of shape (heads, entries), and minus infinity for an outlier."""
    # Query heads that share their keys must agree on what stays, or the cache would need a copy for each.
    grouped = attention.float().unflatten(0, (heads, -1)).mean(dim=1)
    scores = max_pool1d(grouped.sum(dim=1), _POOL_WIDTH, stride=1, padding=_POOL_WIDTH // 2)
    if eviction.outliers == "none" or not (
        eviction.layers == "all" or eviction.layers[0] <= layer <= eviction.layers[1]
    ):
        return scores
    index = torch.arange(entries := scores.shape[-1], device=scores.device)
    sink, recent = index < _EDGE_TOKENS, index >= entries - _EDGE_TOKENS
    region = {"sink": sink, "recent": recent, "middle": ~(sink | recent), "all": index >= 0}[eviction.outliers]
    return scores.masked_fill(region & (grouped[:, -1] > eviction.threshold), -math.inf)

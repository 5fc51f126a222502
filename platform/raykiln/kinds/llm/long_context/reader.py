"""A network that reads text into a `Memory`, and goes on from one."""

import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from transformers import DynamicCache

from raykiln.errors import TrainingError
from raykiln.kinds.llm.long_context.architecture import FULL, SLIDING, cannot_join, sliding_windows
from raykiln.kinds.llm.long_context.cache import OBSERVERS, Memory, evict, join
from raykiln.kinds.llm.long_context.settings import Eviction

Tokens = Sequence[int]

_SLICE_TOKENS = 2048
"""Read at once. In fp32, CUDA forms the whole attention matrix of grouped heads that have no mask."""
_PROBE_TOLERANCE = {torch.float32: 0.002, torch.bfloat16: 0.3}
"""As a share of the logits' standard deviation."""


class Reader:
    def __init__(self, network: Any) -> None:
        self.network = network
        self._windows = sliding_windows(network.config.get_text_config())
        self._trims_logits = "logits_to_keep" in inspect.signature(network.forward).parameters
        self._probe()

    def encode(self, tokens: Tokens) -> Memory:
        """Read a text alone, from position 0."""
        memory = self.read(None, tokens[:_SLICE_TOKENS])[1]
        for start in range(_SLICE_TOKENS, len(tokens), _SLICE_TOKENS):
            memory = self.read(memory, tokens[start : start + _SLICE_TOKENS])[1]
        return memory

    def read(self, memory: Memory | None, tokens: Tokens, last: int = 1) -> tuple[Tensor, Memory]:
        """The logits after each of the `last` tokens, and a new memory that has the tokens too."""
        output, after = self._forward(memory, tokens, last)
        return output.logits[0, -last:].float(), after

    def losses(self, memory: Memory, tokens: Tokens, first: int) -> Tensor:
        """-log p of each token from the index `first`, which is 1 or more."""
        logits, _ = self.read(memory, tokens[:-1], len(tokens) - first)
        losses = cross_entropy(logits, torch.tensor(tokens[first:], device=logits.device), reduction="none").cpu()
        if not math.isfinite(losses.sum()):
            raise TrainingError("The base gives logits that are not finite. Check its weights, or set precision: fp32.")
        return losses

    def generate(self, memory: Memory, query: Tokens, most: int, is_done: Callable[[Tokens], bool]) -> list[int]:
        """The greedy continuation."""
        found: list[int] = []
        while len(found) < most and not (found and is_done(found)):
            logits, memory = self.read(memory, found[-1:] or query)
            found.append(int(logits.argmax()))
        return found

    def evicted(self, memory: Memory, query: Tokens, eviction: Eviction, window: int, skipped: int = 0) -> Memory:
        """What stays of a chunk for this query, after its first `skipped` entries. No position reaches `window`."""
        rest = memory.without_first(skipped)
        if not eviction.is_on:
            return rest
        weights = [each[:, :, skipped : len(memory)] for each in self._attention(memory, query)]
        return evict(rest, weights, eviction, [(each or window) < window for each in self._windows])

    def _attention(self, memory: Memory, query: Tokens) -> list[Tensor]:
        """Only eager attention gives its weights, and it is costly, so it reads just the tokens that are observed."""
        if len(query) > OBSERVERS:
            memory = self.read(memory, query[:-OBSERVERS])[1]
        usual = self.network.config._attn_implementation
        self.network.set_attn_implementation("eager")
        try:
            weights = self._forward(memory, query[-OBSERVERS:], 1, output_attentions=True)[0].attentions or ()
        finally:
            self.network.set_attn_implementation(usual)
        if len(weights) < len(memory.layers) or any(each is None for each in weights):
            raise cannot_join(self.network.config, "gives no attention weights for `eviction` to go by")
        return [each[0] for each in weights]

    @torch.no_grad()
    def _forward(self, memory: Memory | None, tokens: Tokens, last: int, **options: Any) -> tuple[Any, Memory]:
        device, start = self.network.device, memory.next_position if memory else 0
        own = torch.arange(start, start + len(tokens), device=device)
        positions = torch.cat([memory.positions, own]) if memory else own
        if memory:
            options["attention_mask"] = self._masks(positions, own)
        if self._trims_logits:
            options["logits_to_keep"] = last
        # A pass grows its cache in place. Built without the config, the cache also keeps what a window has slid past.
        cache = DynamicCache(memory.layers if memory else None)
        ids = torch.tensor([tokens], device=device)
        output = self.network(input_ids=ids, position_ids=own[None], cache=cache, use_cache=True, **options)
        layers = [(layer.keys, layer.values) for layer in cache.layers]
        return output, Memory(layers, positions, start + len(tokens))

    def _masks(self, positions: Tensor, own: Tensor) -> Tensor | dict[str, Tensor] | None:
        """A model's own sliding window counts entries, and would hide all chunks but the last. These go by position."""
        if (window := next(filter(None, self._windows), None)) is None:
            return None
        distance, dtype = (own[:, None] - positions)[None, None], self.network.dtype
        masks = {
            name: torch.zeros_like(distance, dtype=dtype).masked_fill(hidden, torch.finfo(dtype).min)
            for name, hidden in ((FULL, distance < 0), (SLIDING, (distance < 0) | (distance >= window)))
        }
        return masks[SLIDING] if all(self._windows) else masks

    def _probe(self) -> None:
        """A config cannot tell all, so hold the network itself to what joining rests on."""
        first, second, query = [10, 11, 12, 13, 14, 15], [20, 21, 22], [30, 31]
        try:
            one, other = self.encode(first), self.encode(second)
            pairs = [
                (self.read(None, first + query)[0], self.read(one, query)[0]),
                (self.read(join([one, other]), query)[0], self.read(join([other, one]), query)[0]),
            ]
        except (TypeError, AttributeError, ValueError, IndexError) as error:
            raise cannot_join(self.network.config, f"does not go on from given keys and values ({error})") from error
        if {None if keys is None else keys.shape[2] for keys, _ in one.layers} != {len(first)}:
            raise cannot_join(self.network.config, "does not cache a key and a value for each token in each layer")
        tolerance = _PROBE_TOLERANCE[self.network.dtype]
        if any((found - expected).abs().mean() > tolerance * expected.std() for expected, found in pairs):
            raise cannot_join(
                self.network.config, "gives other logits when its cache is rebuilt or put in another order"
            )

"""What a model puts into its cache: which layers are worth compressing, their shapes, and their rotations."""

import bisect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from raykiln.errors import InputError
from raykiln.kinds.llm.kv_compress.rotation import Probe, Rotation

_PROBED_TOKENS = 3
_LONGEST_PROBE = 1 << 17
_SHORT_WINDOW = 1 / 4
"""Of the context. The 16-bit cache of a shorter window is about as small as the whole context's compressed one."""


@dataclass(frozen=True)
class Stream:
    heads: int
    head_size: int
    rotation: int | None
    """Its index in the layout's rotations."""


@dataclass(frozen=True)
class Layout:
    layers: Sequence[int]
    """Those of the model that are compressed. The others keep the cache that `transformers` gives them."""
    streams: Sequence[Stream]
    """The keys and then the values of each of these."""
    rotations: Sequence[Rotation]
    long_beyond: int | None = None
    """A call that reaches beyond this position turns its tokens by the long frequencies."""
    unexplained: Sequence[int] = ()
    """The layers whose keys alone change with the position, and by no rotation that was found."""

    @property
    def widths(self) -> list[int]:
        return [each.heads * each.head_size for each in self.streams]

    def is_long(self, positions: Tensor) -> bool:
        return self.long_beyond is not None and int(positions.max()) > self.long_beyond

    @classmethod
    def from_json(cls, values: Mapping[str, Any]) -> Self:
        streams = [Stream(**each) for each in values["streams"]]
        return cls(**{**values, "streams": streams, "rotations": [Rotation(**each) for each in values["rotations"]]})


def layers_to_compress(config: Any, context: int) -> list[int]:
    """The attention layers, without those of a short sliding window unless there are no others."""
    try:
        layers = DynamicCache(config=config).layers
    except KeyError:  # A type of layer that brings its own cache.
        layers = []
    windows = {
        index: getattr(layer, "sliding_window", context)
        for index, layer in enumerate(layers)
        if type(layer) in (DynamicLayer, DynamicSlidingWindowLayer)
    }
    if not windows:
        raise unsuited(config, "none of its layers has a plain cache of keys and values")
    return [index for index, window in windows.items() if window >= _SHORT_WINDOW * context] or list(windows)


def unsuited(config: Any, because: str) -> InputError:
    advice = "Name a model with ordinary attention layers, such as a LLaMA, Qwen, Gemma or GPT-2."
    return InputError.at(
        "base", f"is a {config.model_type} model, whose cache cannot be compressed: {because}. {advice}"
    )


@torch.no_grad()
def exact_states(network: Any, layers: Sequence[int], ids: Tensor, **inputs: Any) -> list[Tensor]:
    """Each stream as the model caches it, in the shape [batch, tokens, heads, head size]."""
    cache = DynamicCache(config=network.config)
    for index in layers:
        cache.layers[index] = DynamicLayer()  # A sliding one would drop the early tokens.
    network(input_ids=ids, cache=cache, use_cache=True, logits_to_keep=1, **inputs)
    states = [each for index in layers for each in (cache.layers[index].keys, cache.layers[index].values)]
    if not all(each is not None and each.ndim == 4 and each.shape[2] == ids.shape[1] for each in states):
        raise unsuited(network.config, "it does not cache a key and a value for each token")
    return [each.transpose(1, 2) for each in states]


def measure_layout(network: Any, context: int, tokens: Sequence[int]) -> Layout:
    """`tokens` are any ids that the model has seen in training."""
    layers, last = layers_to_compress(network.config, context), min(context, _LONGEST_PROBE) - 1
    ids = torch.tensor(list(dict.fromkeys(tokens))[-_PROBED_TOKENS:], device=network.device)

    def probe(positions: Sequence[int]) -> list[Probe]:
        places = torch.tensor(sorted(set(positions)))
        grid = torch.cartesian_prod(ids, places.to(ids.device))
        states = exact_states(network, layers, grid[:, :1], position_ids=grid[:, 1:])
        return [Probe(places, each[:, 0].unflatten(0, (len(ids), -1)).float().cpu()) for each in states]

    streams, rotations, unfit = [], list[Rotation](), set()
    for number, each in enumerate(probe(_ladder(last))):
        index = None
        if not each.fits(None):
            index = next((index for index, known in enumerate(rotations) if each.fits(known)), None)
            if index is None and each.fits(found := each.rotation()):
                index, rotations = len(rotations), [*rotations, found]
            unfit |= {number} if index is None else set()
        streams.append(Stream(each.states.shape[2], each.states.shape[3], index))
    # Where the values change too, the positions were added to the input, and there is nothing to undo.
    unexplained = [layers[number // 2] for number in sorted(unfit) if number ^ 1 not in unfit]
    layout = Layout(layers, streams, rotations, unexplained=unexplained)
    if any(width % 2 for width in layout.widths):
        raise unsuited(network.config, "its keys or values have an odd width, and they are quantised in pairs")
    return _with_short_frequencies(layout, probe, last) if rotations else layout


def _ladder(last: int) -> list[int]:
    """Steps of four are small enough for an angle to tell the number of whole turns in the next one."""
    return [0, *(4**power for power in range(last.bit_length()) if 4**power < last), last]


def _with_short_frequencies(layout: Layout, probe: Callable[[Sequence[int]], list[Probe]], last: int) -> Layout:
    """The rotations were measured in the longest sequence. Find the length below which the model takes others."""

    def misfits(candidate: Layout, reach: int) -> list[int]:
        return [
            candidate.layers[number // 2]
            for number, (stream, each) in enumerate(zip(candidate.streams, probe([0, reach]), strict=True))
            if stream.rotation is not None and not each.fits(candidate.rotations[stream.rotation])
        ]

    # None of these was used to measure them, so they also test the fit.
    reaches = [position - 1 for position in _ladder(last) if position > 2]
    if not (failing := [reach for reach in reaches if misfits(layout, reach)]):
        return layout
    between = range(failing[-1], last + 1)
    beyond = between[bisect.bisect(between, False, key=lambda reach: not misfits(layout, reach)) - 1]
    probes = dict(zip((each.rotation for each in layout.streams), probe(_ladder(beyond)), strict=True))
    rotations = [
        replace(each, frequencies=probes[index].frequencies(each.partners))
        for index, each in enumerate(layout.rotations)
    ]
    layout = replace(layout, rotations=rotations, long_beyond=beyond)
    unexplained = {layer for reach in reaches if reach <= beyond for layer in misfits(layout, reach)}
    return replace(layout, unexplained=sorted({*layout.unexplained, *unexplained}))

"""Fit the predictors, one stream after another, each on the reconstructions of those before it.

The model's keys and values wait in files, so the memory holds one window and one predictor's sums at a time.
"""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from raykiln.kinds.llm.kv_compress.codec import Predictor, Ridge, Stage, quantizers_for, sources
from raykiln.kinds.llm.kv_compress.layout import Layout, exact_states
from raykiln.sdk import InputError, Store


@dataclass(frozen=True)
class StateFiles:
    """A file for each window, with its streams one after another in bf16."""

    store: Store
    widths: Sequence[int]

    def write(self, window: int, streams: Sequence[Tensor]) -> int:
        """It returns the number of tokens, which `read` needs."""
        self.store.write_chunks(str(window), (each.bfloat16().cpu().view(torch.uint8).numpy().data for each in streams))
        return len(streams[0])

    def read(self, window: int, tokens: int, stream: int) -> Tensor:
        offset, length = 2 * tokens * sum(self.widths[:stream]), 2 * tokens * self.widths[stream]
        content = bytearray(self.store.read(str(window), offset, length))
        return torch.frombuffer(content, dtype=torch.bfloat16).view(tokens, -1)


@dataclass(frozen=True)
class Calibrated:
    predictors: list[Predictor]
    means: list[Predictor]
    r2: list[float]
    """The share of each stream's variance that its predictor explains, on the held-out windows."""


def unrotated_states(network: Any, layout: Layout, ids: Tensor, first_tokens: int) -> list[Tensor]:
    """Each stream of one window, as [tokens, width]. The first tokens stay exact in a cache, and are outliers."""
    positions = torch.arange(len(ids), device=ids.device)[None]
    turns = [each.at(positions, 0 if layout.is_long(positions) else None) for each in layout.rotations]
    streams = []
    for stream, states in zip(layout.streams, exact_states(network, layout.layers, ids[None]), strict=True):
        turned = states if stream.rotation is None else turns[stream.rotation].back(states.float()).to(states.dtype)
        streams.append(turned[0, first_tokens:].flatten(1).contiguous())
    if not all(each.isfinite().all() for each in streams):
        raise InputError.at("base", "gives keys or values that are not finite. Check its weights.")
    return streams


def calibrate(files: StateFiles, tokens: Sequence[int], held_out: int, bits: float, device: torch.device) -> Calibrated:
    """`tokens` has each window's length. The last `held_out` windows are only scored."""
    fitted, windows = Calibrated([], [], []), range(len(tokens))
    with tempfile.TemporaryDirectory(prefix="raykiln-kv-") as folder:

        def reconstruction(window: int, stream: int) -> Path:
            return Path(folder, f"{window}-{stream % 2}")  # A stream's last reader is the one that replaces it.

        def rows(window: int, stream: int) -> tuple[list[Tensor], Tensor]:
            inputs = [torch.load(reconstruction(window, each), weights_only=True) for each in sources(stream)]
            return [each.to(device) for each in inputs], files.read(window, tokens[window], stream).to(device).float()

        for stream, quantizer in enumerate(quantizers_for(files.widths, bits)):
            ridge = Ridge(sum(files.widths[each] for each in sources(stream)), quantizer.width, device)
            for window in windows[:-held_out]:
                ridge.add(*rows(window, stream))
            stage, missed, variance = Stage(ridge.solve(), quantizer), 0.0, 0.0
            for window in windows:
                inputs, targets = rows(window, stream)
                torch.save(stage.encode(targets, inputs)[1].cpu(), reconstruction(window, stream))
                if window in windows[-held_out:]:
                    missed += float((targets - stage.predictor(inputs)).square().sum())
                    variance += float((targets - targets.mean(dim=0)).square().sum())
            fitted.predictors.append(stage.predictor.to("cpu"))
            fitted.means.append(Predictor.constant(ridge.mean().cpu()))
            fitted.r2.append(1 - missed / variance if variance else 0.0)
    return fitted

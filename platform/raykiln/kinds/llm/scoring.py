"""Use a trained model on the user's own text: its loss there, and its sharpness."""

import logging
import math
import pkgutil
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from raykiln.errors import InputError
from raykiln.kinds.llm.data.corpus import in_batches
from raykiln.kinds.llm.data.pieces import encode_pieces, text_pieces
from raykiln.kinds.llm.data.settings import DataSettings
from raykiln.kinds.llm.data.sources import list_sources
from raykiln.kinds.llm.hf.tokenizer import LARGEST_LOSS, Boundaries, loss_notes, lost_share, unknown_characters
from raykiln.kinds.llm.model.wrapped import Wrapped
from raykiln.kinds.llm.optim.sharpness import BLOCKS, average, probe, probe_batches

if TYPE_CHECKING:
    from raykiln.kinds.llm.trained import LanguageModel

logger = logging.getLogger(__name__)

_BATCH_TOKENS = 4096
_SHARPNESS_TOKENS = 1 << 20


class _Text:
    """The files as one stream of ids, joined as for training."""

    def __init__(self, trained: "LanguageModel", data: DataSettings) -> None:
        if trained.tokenizer is None:
            raise InputError("This model has no tokenizer, so it cannot read text. Train with data.tokenizer set.")
        self._tokenizer, self._data, (self._sources, _) = trained.tokenizer, data, list_sources(data)
        if self._sources[0].format == "tokens":
            raise self._sources[0].error("holds token ids. Give the text.")
        self._trained, self.bytes = trained, 0
        self.boundaries = Boundaries.of(trained.tokenizer, trained.conventions)

    def chunks(self) -> Iterator[np.ndarray]:
        for chunk in encode_pieces(self._pieces(), self._tokenizer, self.boundaries):
            self._trained.require_known(int(chunk.max(initial=0)))
            yield chunk

    def lost_share(self) -> float:
        pieces = text_pieces(self._sources, None, self._data, self._trained.conventions)
        return lost_share(self._tokenizer, (piece for _, piece in pieces))

    def _pieces(self) -> Iterator[tuple[int, str]]:
        for document, piece in text_pieces(self._sources, None, self._data, self._trained.conventions):
            if unknown := unknown_characters(self._tokenizer, piece):
                raise InputError(f"The text holds {unknown!r}, which the model's alphabet does not. Leave that out.")
            self.bytes += len(piece.encode())
            yield document, piece


def evaluate(trained: "LanguageModel", data: DataSettings, context: int | None = None) -> dict[str, Any]:
    """Every token but the first is scored once, in windows that do not overlap, as in a run's validation."""
    model, text, total, scored = trained.model, _Text(trained, data), 0.0, 0
    context = _context(trained, context)
    for windows in _batches(text.chunks(), context):
        tokens = torch.from_numpy(windows).to(trained.device)
        with torch.no_grad():
            total += model(tokens[:, :-1], tokens[:, 1:]).item()
        scored += tokens[:, 1:].numel()
    if not scored:
        raise InputError("The text has fewer than two tokens. Give more.")
    loss, tokens_per_byte = total / scored, (scored + 1 - len(text.boundaries.start)) / text.bytes
    for note in loss_notes(lost := text.lost_share(), "bits_per_byte"):
        logger.warning(note)
    return {
        "loss": loss,
        "bits_per_byte": loss * tokens_per_byte / math.log(2) if lost <= LARGEST_LOSS else None,
        "tokens": scored + 1,
        "bytes": text.bytes,
        "context": context,
    }


def _batches(chunks: Iterator[np.ndarray], context: int) -> Iterator[np.ndarray]:
    rest, rows = np.zeros(0, np.int64), max(1, _BATCH_TOKENS // context)
    for chunk in chunks:
        rest = np.concatenate([rest, chunk.astype(np.int64)])
        while count := min(rows, max(0, len(rest) - 1) // context):
            yield rest[np.arange(count)[:, None] * context + np.arange(context + 1)]
            rest = rest[count * context :]
    if len(rest) > 1:
        yield rest[None]


def first_tokens(trained: "LanguageModel", data: DataSettings) -> np.ndarray:
    """The first million or so, to measure sharpness on."""
    chunks = next(in_batches(_Text(trained, data).chunks(), len, _SHARPNESS_TOKENS), [])
    if sum(map(len, chunks)) < 2:
        raise InputError("The text has fewer than two tokens. Give more.")
    return np.concatenate(chunks)


def sharpness(trained: "LanguageModel", tokens: np.ndarray, context: int | None, probes: int) -> dict[str, Any]:
    model = trained.model
    if isinstance(model, Wrapped):
        model = pkgutil.resolve_name("raykiln.kinds.llm.assembly:with_blocks")(model)
    batches = probe_batches(tokens, _context(trained, context), probes)
    readings = [probe(model, batch.to(trained.device), BLOCKS, seed) for seed, batch in enumerate(batches)]
    mean, geometric = average(readings)
    order = sorted(mean, key=mean.__getitem__)
    return {"sharpness": mean, "geometric": geometric, "order": order, "tokens": sum(each.numel() for each in batches)}


def _context(trained: "LanguageModel", context: int | None) -> int:
    if context and context > trained.model.shape.context:
        raise InputError.at(
            "context", f"is {context}, and the model reads {trained.model.shape.context} tokens. Lower it."
        )
    return context or min(trained.model.shape.context, _BATCH_TOKENS)

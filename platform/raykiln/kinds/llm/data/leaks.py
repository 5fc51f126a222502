"""Keep the validation data out of the training data."""

from collections.abc import Iterator, Sequence

import numpy as np

from raykiln.errors import InputError
from raykiln.kinds.llm.data.overlap import (
    PASSAGE_CHARACTERS,
    PASSAGE_TOKENS,
    Block,
    Lines,
    Spans,
    id_blocks,
    merged,
    shared_passages,
    text_blocks,
)
from raykiln.kinds.llm.data.spool import SpooledText
from raykiln.kinds.llm.data.token_files import id_chunks
from raykiln.runs.activity import Activity

_NEARLY_ALL = 0.9
_REPEATS = (
    "The data repeats itself throughout, so no part can be held out, and the validation loss is one on data that was "
    "trained on. Give other data in data.val_files."
)


def drop_passages(texts: Sequence[SpooledText]) -> list[str]:
    """From each source's training text, what any source's validation text holds. Returns what to tell the user."""
    Activity("looking for the validation text in the training text")

    def blocks(text: SpooledText, *, validation: bool) -> Iterator[Block]:
        return text_blocks((start, part) for start, _, part in text.placed(validation=validation))

    named = [text for text in texts if text.has_val_files]
    found = shared_passages(
        lambda: (blocks(text, validation=True) for text in texts),
        lambda: (blocks(text, validation=False) for text in texts),
        PASSAGE_CHARACTERS,
        whole_if_short=len(named) == len(texts),
    )
    for source in named:
        lines = Lines(part for _, part in source.pieces(validation=True))
        more = [lines.spans_in(blocks(text, validation=False), spans) for text, spans in zip(texts, found, strict=True)]
        found = [merged(pair) for pair in zip(found, more, strict=True)] if lines.were_cut_from_training else found
    notes = []
    for text, spans in zip(texts, found, strict=True):
        text.holes, note = _settle(spans, text.cut, "characters", named=text.has_val_files)
        notes += note
    return notes


def leaked_ids(arrays: list[np.ndarray], cut: int, *, named: bool) -> tuple[Spans, list[str]]:
    """Where the ids after the cut are found before it, and what to tell the user."""
    total = sum(map(len, arrays))
    [spans] = shared_passages(
        lambda: [id_blocks(id_chunks(arrays, cut, total))],
        lambda: [id_blocks(id_chunks(arrays, 0, cut))],
        PASSAGE_TOKENS,
        whole_if_short=named,
    )
    return _settle(spans, cut, "tokens", named=named)


def _settle(spans: Spans, size: int, unit: str, *, named: bool) -> tuple[Spans, list[str]]:
    leaked = int(np.diff(spans).sum())
    if not named and leaked > _NEARLY_ALL * size:
        # Such as one sentence many times over, with which people try a job out.
        return spans[:0], [_REPEATS]
    note = f"Left {leaked:,} of {size:,} {unit} out of training, as the validation data holds them too."
    return spans, [note] if leaked else []


def nothing_left() -> InputError:
    return InputError.at("data.val_files", "holds all of the training data too. Name others, or use val_fraction.")

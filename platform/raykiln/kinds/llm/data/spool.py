"""Hold a source's text on disk, split it into training and validation text, and keep the one out of the other.

The cut is at a fraction of the whole, so all must be read before any is tokenised. Memory holds one batch,
eight bytes for each validation document, and sixteen for each passage that is left out.
"""

import hashlib
import itertools
import marshal
import struct
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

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
    outside,
    shared_passages,
    text_blocks,
)
from raykiln.kinds.llm.data.pieces import Piece, piece_batches, text_pieces
from raykiln.kinds.llm.data.settings import DataSettings
from raykiln.kinds.llm.data.sources import Source
from raykiln.kinds.llm.data.token_files import id_chunks
from raykiln.kinds.llm.hf.conventions import Conventions
from raykiln.runs.logs import Activity

_ROW = struct.Struct("<3q")
"""Of each document: its first character's place, the place after its last, and its digest."""
_INDEX_BYTES = _ROW.size << 16
_NEARLY_ALL = 0.9
_REPEATS = (
    "The data repeats itself throughout, so no part can be held out, and the validation loss is one on data that was "
    "trained on. Give other data in data.val_files."
)


@dataclass(frozen=True)
class Text:
    """One source, found and ready to be read."""

    data: DataSettings
    train: list[Source]
    val: list[Source]
    hub_dataset: Any = None


class SpooledText:
    def __init__(self, source: Text, conventions: Conventions, path: Path) -> None:
        data, val = source.data, source.val
        self._text, self._index = path.with_suffix(".text"), path.with_suffix(".index")
        self._batches: list[tuple[int, int, int]] = []
        """Each one's first character, its place in the file and its size there."""
        self.characters = self._documents = 0
        reading = Activity("reading the text")
        self._append(text_pieces(source.train, source.hub_dataset, data, conventions), reading)
        self.cut = self.characters if val else int(self.characters * (1 - data.val_fraction))
        self._append(text_pieces(val, None, data, conventions), reading)
        if not self.characters:
            raise InputError.at("data.dataset" if data.dataset else "data.files", "there is no text. Add some.")
        self.has_val_files = bool(val)
        self.dropped: set[int] = set()
        self.holes = merged([])
        """The passages that are left out of the training text."""

    def placed(self, *, validation: bool) -> Iterator[tuple[int, int, str]]:
        """One side's pieces, each after the place of its first character, with what is in the holes."""
        ends = [start for start, _, _ in self._batches[1:]] + [self.characters]
        with self._text.open("rb") as file:
            for (start, offset, size), end in zip(self._batches, ends, strict=True):
                if end > self.cut if validation else start < self.cut:
                    file.seek(offset)
                    for document, text in marshal.loads(file.read(size)):
                        inner_cut = max(0, self.cut - start)
                        part = text[inner_cut:] if validation else text[:inner_cut]
                        if part and document not in self.dropped:
                            yield start + inner_cut * validation, document, part
                        start += len(text)

    def pieces(self, *, validation: bool) -> Iterator[Piece]:
        """What follows a hole is a document of its own."""
        number, previous = 0, None
        for start, document, text in self.placed(validation=validation):
            for first, last in outside(self.holes, start, start + len(text)):
                part = text[first - start : last - start]
                if len(part) == len(text) or not part.isspace():
                    number, previous = number + (previous != (document, first)), (document, last)
                    yield number, part

    def _append(self, pieces: Iterable[Piece], reading: Activity) -> None:
        with self._text.open("ab") as file:
            start = self.characters
            for batch in piece_batches(self._indexed(pieces)):
                self._batches.append((start, file.tell(), file.write(marshal.dumps(batch))))
                reading.advance(size := sum(len(text) for _, text in batch))
                start += size

    def _indexed(self, pieces: Iterable[Piece]) -> Iterator[Piece]:
        """The pieces, with their documents numbered by their rows in the index."""
        with self._index.open("ab") as index:
            for _, parts in itertools.groupby(pieces, key=lambda piece: piece[0]):
                start, digest = self.characters, hashlib.blake2b(digest_size=8)
                for _, text in parts:
                    digest.update(text.encode())
                    self.characters += len(text)
                    yield self._documents, text
                index.write(_ROW.pack(start, self.characters, int.from_bytes(digest.digest(), signed=True)))
                self._documents += 1

    def _rows(self) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """For many documents at a time: whether each reaches the training side, the validation side, and its digest."""
        with self._index.open("rb") as index:
            while data := index.read(_INDEX_BYTES):
                starts, ends, digests = np.frombuffer(data, "<i8").reshape(-1, 3).T
                yield starts < self.cut, ends > self.cut, digests

    def held_out(self) -> np.ndarray:
        """The digests of the validation documents."""
        return np.concatenate([digests[in_val] for _, in_val, digests in self._rows()])

    def drop_copies(self, held_out: np.ndarray) -> int:
        """Leave out training documents among these sorted digests, and validation copies of the one that is cut."""
        divided = np.concatenate([digests[in_train & in_val] for in_train, in_val, digests in self._rows()])
        first = 0
        for in_train, in_val, digests in self._rows():
            found = held_out.take(held_out.searchsorted(digests), mode="clip") == digests if len(held_out) else False
            copies = (~in_val & found) | (~in_train & np.isin(digests, divided))
            self.dropped |= set((first + np.flatnonzero(copies)).tolist())
            first += len(digests)
        return len(self.dropped)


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

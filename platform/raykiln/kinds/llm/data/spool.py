"""Hold a source's text on disk while it is split into training and validation text.

The cut is at a fraction of the whole, so all must be read before any is tokenised. Memory holds one batch, and
eight bytes for each validation document.
"""

import hashlib
import itertools
import marshal
import struct
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from raykiln.errors import InputError
from raykiln.kinds.llm.data.encoding import in_batches
from raykiln.kinds.llm.data.settings import DataSettings
from raykiln.kinds.llm.data.sources import Source
from raykiln.kinds.llm.data.text import Piece, text_pieces
from raykiln.runs.activity import Activity

_ROW = struct.Struct("<3q")
"""Of each document: its first character's place, the place after its last, and its digest."""
_INDEX_BYTES = _ROW.size << 16


class SpooledText:
    def __init__(
        self, train: list[Source], val: list[Source], hub_dataset: Any, data: DataSettings, path: Path
    ) -> None:
        self._text, self._index = path.with_suffix(".text"), path.with_suffix(".index")
        self._batches: list[tuple[int, int, int]] = []
        """Each one's first character, its place in the file and its size there."""
        self.characters = self._documents = 0
        reading = Activity("reading the text")
        self._append(text_pieces(train, hub_dataset, data), reading)
        self.cut = self.characters if val else int(self.characters * (1 - data.val_fraction))
        self._append(text_pieces(val, None, data), reading)
        if not self.characters:
            raise InputError.at("data.dataset" if data.dataset else "data.files", "there is no text. Add some.")
        self.dropped: set[int] = set()

    @property
    def dropped_documents(self) -> int:
        return len(self.dropped)

    def all_pieces(self) -> Iterator[Piece]:
        """Uncut, and with those of dropped documents."""
        with self._text.open("rb") as file:
            for _, _, size in self._batches:
                yield from marshal.loads(file.read(size))

    def pieces(self, *, validation: bool) -> Iterator[Piece]:
        ends = [start for start, _, _ in self._batches[1:]] + [self.characters]
        with self._text.open("rb") as file:
            for (start, offset, size), end in zip(self._batches, ends, strict=True):
                if end > self.cut if validation else start < self.cut:
                    file.seek(offset)
                    for document, text in marshal.loads(file.read(size)):
                        inner_cut, start = max(0, self.cut - start), start + len(text)
                        if document not in self.dropped and (
                            part := text[inner_cut:] if validation else text[:inner_cut]
                        ):
                            yield document, part

    def _append(self, pieces: Iterable[Piece], reading: Activity) -> None:
        with self._text.open("ab") as file:
            start = self.characters
            for batch in in_batches(self._indexed(pieces)):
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
        return self.dropped_documents

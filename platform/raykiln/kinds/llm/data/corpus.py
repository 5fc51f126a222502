"""A tokenised corpus on disk: `train.bin`, `val.bin`, `corpus.json` and, if there is one, the tokenizer."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

import numpy as np
from tokenizers import Tokenizer

from raykiln.kinds.llm.hf.conventions import TOKENIZER_FILE, Conventions
from raykiln.kinds.llm.hf.tokenizer import read_tokenizer
from raykiln.runs.checkpoints import file_digest
from raykiln.storage.store import Store

DESCRIPTION_FILE = "corpus.json"

Part = Literal["train", "val"]
Item = TypeVar("Item")


def in_batches(items: Iterable[Item], size_of: Callable[[Item], int], full: int) -> Iterator[list[Item]]:
    """A batch ends with the item that brings its size to `full`."""
    batch, size = [], 0
    for item in items:
        batch.append(item)
        if (size := size + size_of(item)) >= full:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def id_dtype(vocab: int) -> np.dtype:
    return np.dtype(np.min_scalar_type(vocab - 1)).newbyteorder("<")


@dataclass(frozen=True)
class Corpus:
    store: Store
    vocab: int
    train_tokens: int
    val_tokens: int
    val_bytes: int | None
    """The validation text's size in UTF-8, where it is known."""
    fingerprint: str
    """A digest of the ids and the vocabulary's size."""
    mix: Mapping[str, Mapping[str, int]] = field(default_factory=dict)
    """The three counts above for each source of a mix, in the order in which they lie in the files."""
    start_tokens: int = 0
    """How many tokens stand before each source's text."""
    notes: Sequence[str] = ()
    """What the user should know about how it was made."""
    conventions: Conventions = field(default_factory=Conventions, compare=False)
    inputs: Mapping[str, str] = field(default_factory=dict, compare=False)
    """A digest of each file and of the tokenizer, as this job found them."""

    def tokens(self, part: Part) -> np.ndarray:
        return np.memmap(self.store.path(f"{part}.bin"), id_dtype(self.vocab), mode="r")

    def sources(self) -> Mapping[str, Mapping[str, Any]]:
        """As `mix`. A corpus that is none has one source, with no name."""
        whole = {"train_tokens": self.train_tokens, "val_tokens": self.val_tokens, "val_bytes": self.val_bytes}
        return self.mix or {"": whole}

    def tokens_by_source(self, part: Part) -> dict[str, np.ndarray]:
        ends = np.cumsum([counts[f"{part}_tokens"] for counts in self.sources().values()])
        return dict(zip(self.sources(), np.split(self.tokens(part), ends[:-1]), strict=True))

    def tokenizer(self) -> Tokenizer | None:
        return read_tokenizer(self.store, self.conventions)


def write_ids(store: Store, part: Part, chunks: Iterable[np.ndarray], vocab: int) -> int:
    """Write one part, and return its number of tokens."""
    count = 0
    with store.writing(f"{part}.bin") as path, path.open("wb") as file:
        for chunk in chunks:
            file.write(chunk.astype(id_dtype(vocab)).tobytes())
            count += len(chunk)
    return count


def finish_corpus(store: Store, vocab: int, tokenizer: Tokenizer | None, **counts: Any) -> None:
    """Write the description, which goes last."""
    if tokenizer is not None:
        store.write(TOKENIZER_FILE, tokenizer.to_str().encode())
    digests = " ".join(file_digest(store.path(name)) for name in ("train.bin", "val.bin"))
    fingerprint = hashlib.sha256(f"{vocab} {digests}".encode()).hexdigest()
    store.write_json(DESCRIPTION_FILE, {"vocab": vocab, **counts, "fingerprint": fingerprint})

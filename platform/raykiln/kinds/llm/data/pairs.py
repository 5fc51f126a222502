"""A job's prompts and answers, tokenised once into the cache, and split by prompt."""

import functools
import hashlib
import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from raykiln.data.splits import hold_out
from raykiln.errors import InputError
from raykiln.kinds.llm.data.conversations import Example
from raykiln.kinds.llm.data.pair_rows import Row, Writer, read_rows
from raykiln.kinds.llm.data.pair_settings import PairData, PairFormat, pair_files
from raykiln.kinds.llm.hf.coder import Coder
from raykiln.spec.files import blaming
from raykiln.storage.cache import cached
from raykiln.storage.store import Store, remembered_digest

_RULES = 1
"""Raise it when the same files would give other ids."""
_TOKENS_FILE, _FACTS_FILE = "tokens.bin", "facts.json"
_TOKEN = np.dtype([("id", "<i4"), ("scored", "?")])
_USUAL_FRACTION, _MOST_HELD_OUT = 0.1, 500


@dataclass(frozen=True)
class Examples:
    """One split, memory-mapped. An item is its ids, and for each whether it is scored."""

    store: Store
    split: str

    @functools.cached_property
    def _index(self) -> np.ndarray:
        return np.asarray(np.load(self.store.path(f"{self.split}.npy")))

    @functools.cached_property
    def _tokens(self) -> np.ndarray:
        return np.memmap(self.store.path(_TOKENS_FILE), _TOKEN, "r")

    def __reduce__(self) -> tuple[Any, ...]:
        return Examples, (self.store, self.split)

    @property
    def lengths(self) -> np.ndarray:
        return self._index[:, 1]

    @property
    def scored_counts(self) -> np.ndarray:
        return self._index[:, 2]

    def largest_id(self) -> int:
        """Of both splits."""
        return int(self._tokens["id"].max())

    def __len__(self) -> int:
        return len(self._index)

    def __getitem__(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        start, length, _ = self._index[index]
        tokens = self._tokens[start : start + length]
        return np.array(tokens["id"], np.int64), np.array(tokens["scored"])


@dataclass(frozen=True)
class Pairs:
    train: Examples
    val: Examples
    form: PairFormat
    """How to write a new prompt: through the chat template, if the rows were conversations."""
    facts: dict[str, Any]
    warnings: tuple[str, ...]
    fingerprint: str
    parts: dict[str, str]
    """Each file's digest, by its path."""


def prepare_pairs(data: PairData, coder: Coder, cache: Store, *, context: int, context_key: str) -> Pairs:
    """`context` is the most tokens in a row, and `context_key` the job's key that sets it."""
    files = pair_files(data)
    digests = {key: [remembered_digest(path) for path in paths] for key, paths in files.items()}
    settings = data.model_dump(mode="json", exclude={"files", "val_files"})
    tokens = [coder.tokenizer.to_str(), asdict(coder.conventions)]
    key = hashlib.sha256(json.dumps([_RULES, digests, settings, tokens, context]).encode()).hexdigest()[:32]
    store = cached(cache / "pairs", key, lambda store: _build(store, files, data, coder, context, context_key))
    facts, warnings, has_chats = store.read_json(_FACTS_FILE)
    form = data.pair_format().model_copy(update={"template": "chat"} if has_chats else {})
    parts = {str(path): digest for name in files for path, digest in zip(files[name], digests[name], strict=True)}
    return Pairs(Examples(store, "train"), Examples(store, "val"), form, facts, tuple(warnings), key, parts)


class Fitter:
    """Holds rows to the context, and counts those that lose anything."""

    def __init__(self, context: int, *, cut: bool) -> None:
        self._context, self._cut = context, cut
        self.rows = self.longest = self.too_long = self.unanswered = 0
        self._first: dict[str, str] = {}

    def fitted(self, row: Row) -> list[Example]:
        self.rows += 1
        if not row.examples:
            self.unanswered += 1
            self._first.setdefault("unanswered", row.place)
        self.longest = max(self.longest, length := max((len(each.ids) for each in row.examples), default=0))
        if length <= self._context:
            return row.examples
        self.too_long += 1
        self._first.setdefault("too_long", row.place)
        cut = (Example(each.ids[: self._context], each.scored[: self._context]) for each in row.examples if self._cut)
        return [each for each in cut if any(each.scored)]

    def warnings(self, advice: str) -> list[str]:
        fate = "lose their end" if self._cut else "are left out"
        found = {
            "too_long": f"{self.too_long:,} of the {self.rows:,} rows have over {self._context:,} tokens, and {fate}. "
            f"The longest has {self.longest:,}. {advice}".rstrip(),
            "unanswered": f"{self.unanswered:,} of the {self.rows:,} rows have no answer, and are left out.",
        }
        return [f"{found[name]} The first is {place}." for name, place in self._first.items()]


def _build(store: Store, files: dict[str, list[Path]], data: PairData, coder: Coder, context: int, key: str) -> None:
    writer, fitter = Writer(coder, data.pair_format()), Fitter(context, cut=data.too_long == "cut")
    index: list[tuple[int, int, int]] = []
    prompts: list[bytes] = []
    given: list[bool] = []
    has_chats = False
    with store.writing(_TOKENS_FILE) as path, path.open("wb") as file:
        for name, row in _rows(files, data, writer):
            has_chats |= row.is_chat
            for example in fitter.fitted(row):
                tokens = np.empty(len(example.ids), _TOKEN)
                tokens["id"], tokens["scored"] = example.ids, example.scored
                index.append((file.tell() // _TOKEN.itemsize, len(tokens), sum(example.scored)))
                file.write(tokens.tobytes())
                prompts.append(
                    hashlib.blake2b(" ".join(row.prompt.casefold().split()).encode(), digest_size=8).digest()
                )
                given.append(name == "val_files")
    other_way = "" if data.too_long == "cut" else ", or set data.too_long to cut"
    warnings = fitter.warnings(f"Raise {key} if the model allows it{other_way}.")
    groups, held_out = np.frombuffer(b"".join(prompts), "<u8"), np.array(given, bool)
    for name, chosen in {"files": ~held_out, **({"val_files": held_out} if data.val_files else {})}.items():
        if not chosen.any():
            raise InputError.at(f"data.{name}", " ".join(["has no row to use.", *(warnings or ["Add some."])]))
    if not data.val_files:
        held_out = _by_prompt(groups, data)
    elif shared := int(np.isin(groups[held_out], groups[~held_out]).sum()):
        found = f"{shared:,} of the {held_out.sum():,} validation rows have a prompt that is also trained on"
        warnings.append(f"{found}, so val_loss may flatter the model.")
    table = np.array(index, np.int64)
    for split, chosen in (("train", ~held_out), ("val", held_out)):
        np.save(store.path(f"{split}.npy"), table[chosen])
    facts = {"train_rows": (~held_out).sum(), "val_rows": held_out.sum(), "too_long_rows": fitter.too_long}
    facts |= {"longest_row": fitter.longest, "train_tokens": table[~held_out, 1].sum()}
    facts["scored_tokens"] = table[~held_out, 2].sum()
    store.write_json(_FACTS_FILE, [{name: int(value) for name, value in facts.items()}, warnings, has_chats])


def _rows(files: dict[str, list[Path]], data: PairData, writer: Writer) -> Iterable[tuple[str, Row]]:
    for name, paths in files.items():
        for path in paths:
            for frame in read_rows(path, data, data, f"data.{name}"):
                with blaming(f"data.{name}"):
                    rows = list(writer.rows(frame))
                yield from ((name, row) for row in rows)


def _by_prompt(groups: np.ndarray, data: PairData) -> np.ndarray:
    """It does not depend on the job's seed, so that runs with different seeds are scored on the same rows."""
    if (distinct := len(np.unique(groups))) < 2:
        raise InputError.at("data.files", "has one prompt, so none can be held out. Add rows, or give data.val_files.")
    fraction = min(_USUAL_FRACTION, _MOST_HELD_OUT / distinct) if data.val_fraction == "auto" else data.val_fraction
    return hold_out(len(groups), fraction, groups=groups)

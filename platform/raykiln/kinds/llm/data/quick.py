"""What can be told about the data in a fraction of a second."""

import itertools
import os
from collections.abc import Sequence
from typing import Any

from raykiln.errors import InputError
from raykiln.kinds.llm.data.documents import read_documents
from raykiln.kinds.llm.data.settings import DataSettings, blaming
from raykiln.kinds.llm.data.sources import Source, list_sources

_MOST_FILES = 200
_MOST_BYTES = 8 << 20
_MOST_CHUNKS = 20_000
_USUAL_ALPHABET, _USUAL_VOCAB = 100, 50_257


def check_data(data: DataSettings, context: int) -> dict[str, Any]:
    """Refuse what is plainly wrong, and return facts for the plan."""
    if not data.mix:
        return _check_source(data, context)
    for name, source in data.sources().items():
        with blaming(name):
            if ids := [each for part in list_sources(source) for each in part if each.format == "tokens"]:
                raise ids[0].error("holds token ids, and a mix is made of text. Give the text.")
            _check_source(source, context)
    total = sum(source.weight for source in data.mix.values())
    return {"mix": {name: round(source.weight / total, 4) for name, source in data.mix.items()}}


def _check_source(data: DataSettings, context: int) -> dict[str, Any]:
    train, val = list_sources(data)
    if os.path.isabs(data.tokenizer) and not os.path.isfile(data.tokenizer):
        advice = "Give bpe:N, bytes, chars, a hub id, or the path of a tokenizer.json."
        raise InputError.at("data.tokenizer", f"{data.tokenizer} is not a file. {advice}")
    holds_ids = bool(train) and train[0].format == "tokens"
    if not holds_ids:
        data.refuse_if_set("data", "vocab_size", "token_dtype", because="applies only to token files")
    if data.dataset:
        return {"dataset": data.dataset}

    kept = 1 if val else 1 - data.val_fraction
    if holds_ids:
        _check_token_settings(data, train + val)
        id_bytes = {"auto": 2, "uint8": 1, "uint16": 2, "int64": 8}.get(data.token_dtype, 4)
        ids = sum(each.path.stat().st_size // (id_bytes if each.suffix == ".bin" else 1) for each in train)
        if (ids := int(ids * kept)) <= context:
            raise too_short(data, f"at most {ids:,} tokens", context)
    else:
        _text_bytes(val, data)
        # No token is shorter than a byte.
        if (text_bytes := _text_bytes(train, data)) is not None and int(text_bytes * kept) <= context:
            raise too_short(data, f"{int(text_bytes * kept):,} bytes", context)
    return {"files": len(train + val), "file_bytes": sum(each.path.stat().st_size for each in train + val)}


def _check_token_settings(data: DataSettings, sources: list[Source]) -> None:
    data.refuse_if_set("data", "text_field", "encoding", "delimiter", "quotes", because="does not apply to token files")
    if data.tokenizer != "auto":
        if data.learns_tokenizer:
            advice = "is learned from text, but the files hold ids. Name the tokenizer that made them, or remove it."
            raise InputError.at("data.tokenizer", f"{data.tokenizer} {advice}")
        data.refuse_if_set("data", "vocab_size", because="follows from data.tokenizer")
    for source in sources:
        if source.compression:
            raise source.error("is compressed, and token files are memory-mapped. Unpack it.")


def _text_bytes(sources: list[Source], data: DataSettings) -> int | None:
    """Read the start of the text. If that turns out to be all of it, return its size."""
    for source in sources[:_MOST_FILES]:
        if source.format == "parquet" and not source.compression:
            from pyarrow import parquet

            with source.open() as file:
                parquet.read_metadata(file)
    readable = [source for source in sources[:_MOST_FILES] if source.format != "parquet"]
    total, whole = 0, len(readable) == len(sources)
    for source in readable:
        chunks = itertools.chain.from_iterable(read_documents(source, data))
        size = 0
        for count, chunk in enumerate(chunks):
            size += len(chunk.encode()) + (source.format != "text")
            if size > _MOST_BYTES // len(readable) or count > _MOST_CHUNKS // len(readable):
                whole = False
                break
        total += size
    return total if whole else None


def too_short(data: DataSettings, amount: str, context: int, notes: Sequence[str] = ()) -> InputError:
    return InputError.at(
        "data.dataset" if data.dataset else "data.files",
        f"the training text has {amount}, shorter than one window of model.context + 1 ({context + 1:,} tokens). "
        + " ".join([*notes, "Add text, or lower model.context."]),
    )


def guess_vocab(data: DataSettings) -> tuple[int, bool]:
    """The vocabulary's size, and whether the settings alone give it."""
    name = data.text_tokenizer
    if data.vocab_size:
        return data.vocab_size, True
    if name == "bytes":
        return 256, True
    if name.startswith("bpe:"):
        return int(name.removeprefix("bpe:")), data.tokenizer != "auto"
    return _USUAL_ALPHABET if name == "chars" else _USUAL_VOCAB, False

"""The `data` section of an LLM job."""

import contextlib
import os
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from raykiln.data.settings import Quoting
from raykiln.errors import InputError, nearest
from raykiln.kinds.llm.model.shape import LARGEST
from raykiln.spec.values import (
    Auto,
    Count,
    Delimiter,
    Encoding,
    Label,
    NamesFiles,
    OneOrMany,
    Positive,
    Settings,
    Text,
    absolute_path,
    absolute_pattern,
    as_text,
)
from raykiln.storage.hub import HUB_ID

STDLIB = "stdlib:"
"""A pattern that starts with this is matched in the folder of Python's standard library."""
FEWEST_BPE_TOKENS = 257

_OWN_TOKENIZERS = ("auto", "bytes", "chars")
MOST_BPE_TOKENS = 2_000_000


def _pattern(value: Any) -> Any:
    return value if isinstance(value, str) and value.startswith(STDLIB) else absolute_pattern(value)


def _tokenizer(value: Any) -> Any:
    text = as_text(value)
    if not isinstance(text, str) or text in _OWN_TOKENIZERS:
        return text
    if re.match(r"bpe(\b|\d|_)", text, re.IGNORECASE) and not text.endswith(".json") and "/" not in text:
        size = re.fullmatch(r"bpe:(\d{1,7}(_\d{3})?)", text)
        if not size or not FEWEST_BPE_TOKENS <= int(size[1]) <= MOST_BPE_TOKENS:
            sizes = f"N of {FEWEST_BPE_TOKENS} or more, up to {MOST_BPE_TOKENS:,}"
            raise ValueError(f"expected bpe:N with {sizes}, as in bpe:4096, got {text!r}.")
        return f"bpe:{int(size[1])}"
    path = absolute_path(text)
    if os.path.isfile(path / "tokenizer.json"):
        return str(path / "tokenizer.json")
    if os.path.isfile(path) or text.endswith(".json") or not HUB_ID.fullmatch(text):
        return str(path)
    if "/" not in text and (near := nearest(text, _OWN_TOKENIZERS[1:])):
        raise ValueError(f"there is no tokenizer {text!r}. Did you mean {near}?")
    return text


def _hub_id(text: str) -> str:
    if not HUB_ID.fullmatch(text):
        raise ValueError(
            f"expected a hub id such as owner/name or owner/name@v1, got {text!r}. Local files go in data.files."
        )
    return text


def _source_name(name: str) -> str:
    if not re.fullmatch(r"[\w-]{1,60}", name, re.ASCII):
        raise ValueError("a source's name becomes part of a metric's. Use letters, digits, _ and -.")
    return name


TextPatterns = Annotated[
    list[Annotated[str, Field(min_length=1), BeforeValidator(_pattern)]], OneOrMany, NamesFiles.PATTERN
]
HubId = Annotated[str, AfterValidator(_hub_id)]


class MixedSource(Settings):
    """One source of a mix. Its keys are as in `data`."""

    weight: Annotated[Positive, Field(le=1e18)] = 1.0
    """Its share of the training windows, relative to the other sources' weights."""
    files: TextPatterns = Field(default_factory=list)
    """Text files, folders or patterns."""
    dataset: HubId | None = None
    """A Hugging Face data set, in place of files."""
    subset: Label | None = None
    """The data set's configuration."""
    split: Label = "train"
    """The data set's split."""
    val_files: TextPatterns = Field(default_factory=list)
    """Validation files, in place of data.val_fraction."""
    text_field: Text | None = None
    """In place of data.text_field."""
    encoding: Encoding | None = None
    """In place of data.encoding."""
    delimiter: Delimiter | None = None
    """In place of data.delimiter."""
    quotes: Quoting | None = None
    """In place of data.quotes."""


@contextlib.contextmanager
def blaming(source: str) -> Iterator[None]:
    """Move the keys of the block's errors from `data` to that source of the mix, if it is one."""
    try:
        yield
    except InputError as error:
        own = tuple(f"data.{key}" for key in MixedSource.model_fields) if source else ()
        moved = (
            replace(each, key=each.key.replace("data.", f"data.mix.{source}.", 1)) if each.key.startswith(own) else each
            for each in error.problems
        )
        raise InputError(*moved) from None


class DataSettings(Settings):
    """The text, and how it becomes tokens."""

    files: TextPatterns = Field(default_factory=list)
    """Files, folders or patterns: text, .jsonl, .csv or .parquet, or token ids in .bin or .npy."""
    dataset: HubId | None = None
    """A Hugging Face data set, in place of files: owner/name, or owner/name@revision."""
    subset: Label | None = None
    """The data set's configuration, if it has several."""
    split: Label = "train"
    """The data set's split. A slice such as train[:10%] works."""
    mix: dict[Annotated[str, AfterValidator(_source_name)], MixedSource] = Field(default_factory=dict)
    """Several sources by name, each with a weight, in place of files or dataset."""
    val_files: TextPatterns = Field(default_factory=list)
    """Validation files, in place of val_fraction."""
    val_fraction: Annotated[float, Field(gt=0, lt=1)] = 0.05
    """The part at the end of the text that is held out for validation."""
    eval_tokens: Count | Auto = "auto"
    """The most validation tokens to score, spread evenly. auto is 20 batches, and at least 131,072."""
    text_field: Text = "text"
    """The column or JSON key that holds the text or the turns of a chat. A dot goes into it: page.text."""
    encoding: Encoding = "utf-8"
    """The encoding of files without a byte-order mark."""
    delimiter: Delimiter = "auto"
    """Between the cells of a .csv or .tsv file. auto takes the one with which the header names text_field."""
    quotes: Quoting = "auto"
    """Whether quotes in a .csv or .tsv file wrap a cell (csv) or are text. auto tells by a .tsv file's rows."""
    tokenizer: Annotated[str, BeforeValidator(_tokenizer), NamesFiles.PATH] = "auto"
    """bpe:N (trained on the text), bytes, chars, a hub id or a tokenizer.json. auto is bpe:4096 for text."""
    vocab_size: Annotated[Count, Field(le=LARGEST["vocab"])] | None = None
    """For token files without a tokenizer. The default is the largest id plus one."""
    token_dtype: Literal["auto", "uint8", "uint16", "uint32", "int32", "int64"] = "auto"
    """The type of the ids in .bin files. auto is uint16, or uint32 for a vocabulary above 65,536."""

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if self.mix:
            idle = ("files", "dataset", "subset", "split", "val_files", "vocab_size", "token_dtype")
            self.refuse_if_set("data", *idle, because="does not apply beside data.mix")
            self.sources()
        else:
            _require_one_source(self)
        return self

    def sources(self) -> dict[str, "DataSettings"]:
        """Each source of the mix as if it were the only one. Without a mix, that is this one, with no name."""
        sources = {}
        for name, source in self.mix.items():
            own = source.model_dump(exclude={"weight"}, exclude_none=True)
            usual = {"val_fraction": DataSettings.model_fields["val_fraction"].default} if source.val_files else {}
            sources[name] = self.model_copy(update={"mix": {}, **usual, **own})
            with blaming(name):
                _require_one_source(sources[name])
        return sources or {"": self}

    @property
    def text_tokenizer(self) -> str:
        return "bpe:4096" if self.tokenizer == "auto" else self.tokenizer

    @property
    def has_hub_tokenizer(self) -> bool:
        return self.tokenizer not in _OWN_TOKENIZERS and bool(HUB_ID.fullmatch(self.tokenizer))

    @property
    def learns_tokenizer(self) -> bool:
        return self.text_tokenizer == "chars" or self.text_tokenizer.startswith("bpe:")


def _require_one_source(data: DataSettings) -> None:
    if bool(data.files) == bool(data.dataset):
        advice = 'give either files, as in `files: ["books/*.txt"]`, or the hub id of a dataset.'
        raise InputError.at("data.dataset" if data.dataset else "data.files", advice)
    if not data.dataset:
        data.refuse_if_set("data", "subset", "split", because="applies only with data.dataset")
    if data.val_files:
        data.refuse_if_set("data", "val_fraction", because="does not apply beside data.val_files")

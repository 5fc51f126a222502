"""The `data` section of an LLM job."""

import codecs
import os
import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from raykiln.errors import InputError, suggest
from raykiln.spec.values import (
    Auto,
    Count,
    Label,
    OneOrMany,
    Settings,
    Text,
    absolute_path,
    absolute_pattern,
    as_text,
)

STDLIB = "stdlib:"
"""A pattern that starts with this is matched in the folder of Python's standard library."""
FEWEST_BPE_TOKENS = 257

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
_OWN_TOKENIZERS = ("auto", "bytes", "chars")


def _pattern(value: Any) -> Any:
    return value if isinstance(value, str) and value.startswith(STDLIB) else absolute_pattern(value)


def _tokenizer(value: Any) -> Any:
    text = as_text(value)
    if not isinstance(text, str) or text in _OWN_TOKENIZERS:
        return text
    if re.match(r"bpe(\b|\d|_)", text, re.IGNORECASE) and not text.endswith(".json") and "/" not in text:
        size = re.fullmatch(r"bpe:(\d{1,7}(_\d{3})?)", text)
        if not size or int(size[1]) < FEWEST_BPE_TOKENS:
            raise ValueError(f"expected bpe:N with N of {FEWEST_BPE_TOKENS} or more, as in bpe:4096, got {text!r}.")
        return f"bpe:{int(size[1])}"
    path = absolute_path(text)
    if os.path.isfile(path / "tokenizer.json"):
        return str(path / "tokenizer.json")
    if os.path.isfile(path) or text.endswith(".json") or not _HUB_ID.fullmatch(text):
        return str(path)
    if "/" not in text and (advice := suggest(text, _OWN_TOKENIZERS[1:])).startswith("Did"):
        raise ValueError(f"there is no tokenizer {text!r}. {advice}")
    return text


def _hub_id(text: str) -> str:
    if not _HUB_ID.fullmatch(text):
        raise ValueError(f"expected a hub id such as owner/name, got {text!r}. Local files go in data.files.")
    return text


def _encoding(name: str) -> str:
    try:
        "".encode(name)
        return codecs.lookup(name).name
    except (LookupError, ValueError):
        raise ValueError(f"there is no encoding {name!r}. Common ones are utf-8, cp1252 and latin-1.") from None


TextPatterns = Annotated[list[Annotated[str, Field(min_length=1), BeforeValidator(_pattern)]], OneOrMany]


class DataSettings(Settings):
    """The text, and how it becomes tokens."""

    files: TextPatterns = Field(default_factory=list)
    """Files, folders or patterns: text, .jsonl, .csv or .parquet, or token ids in .bin or .npy."""
    dataset: Annotated[str, AfterValidator(_hub_id)] | None = None
    """A Hugging Face data set, in place of files."""
    subset: Label | None = None
    """The data set's configuration, if it has several."""
    split: Label = "train"
    """The data set's split. A slice such as train[:10%] works."""
    val_files: TextPatterns = Field(default_factory=list)
    """Validation files, in place of val_fraction."""
    val_fraction: Annotated[float, Field(gt=0, lt=1)] = 0.05
    """The part at the end of the text that is held out for validation."""
    eval_tokens: Count | Auto = "auto"
    """The most validation tokens to score, spread evenly. auto is 20 batches, and at least 131,072."""
    text_field: Text = "text"
    """The column or JSON key that holds the text."""
    encoding: Annotated[str, AfterValidator(_encoding)] = "utf-8"
    """The encoding of files without a byte-order mark."""
    tokenizer: Annotated[str, BeforeValidator(_tokenizer)] = "auto"
    """bpe:N (trained on the text), bytes, chars, a hub id or a tokenizer.json. auto is bpe:4096 for text."""
    vocab_size: Count | None = None
    """For token files without a tokenizer. The default is the largest id plus one."""
    token_dtype: Literal["auto", "uint8", "uint16", "uint32", "int32", "int64"] = "auto"
    """The type of the ids in .bin files. auto is uint16, or uint32 for a vocabulary above 65,536."""

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if bool(self.files) == bool(self.dataset):
            advice = 'give either files, as in `files: ["books/*.txt"]`, or the hub id of a dataset.'
            raise InputError.at("data.dataset" if self.dataset else "data.files", advice)
        if not self.dataset:
            self.refuse_if_set("data", "subset", "split", because="applies only with data.dataset")
        if self.val_files:
            self.refuse_if_set("data", "val_fraction", because="does not apply beside data.val_files")
        return self

    @property
    def text_tokenizer(self) -> str:
        return "bpe:4096" if self.tokenizer == "auto" else self.tokenizer

    @property
    def learns_tokenizer(self) -> bool:
        return self.text_tokenizer == "chars" or self.text_tokenizer.startswith("bpe:")

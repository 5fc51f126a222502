"""The settings of `llm.kv-compress`, and its quick check."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from raykiln.data.settings import Quoting
from raykiln.kinds.llm.base import BaseJob, check_base
from raykiln.kinds.llm.data.quick import check_data
from raykiln.kinds.llm.data.settings import DataSettings, HubId, TextPatterns
from raykiln.sdk import Auto, Count, InputError, Plan, Settings, Text
from raykiln.spec.values import Delimiter, Encoding, Label

USUAL_WINDOW = 1024
FEWEST_SCORED_TOKENS = 16
_FEWEST_RECENT, _USUAL_RECENT = 4, 96

Precision = Literal["fp32", "bf16"]


def _in_halves(bits: float) -> float:
    if bits % 0.5:
        raise ValueError(f"values are coded in pairs, so it goes in steps of 0.5. Try {round(2 * bits) / 2:g}.")
    return bits


class TextData(Settings):
    """Text like that which the model will meet. The predictors are fitted on one part, and scored on another."""

    files: TextPatterns = Field(default_factory=list)
    """Files, folders or patterns: text, .jsonl, .csv or .parquet, or the base's token ids in .bin or .npy."""
    dataset: HubId | None = None
    """A Hugging Face data set, in place of files: owner/name, or owner/name@revision. All of it is tokenised."""
    subset: Label | None = None
    """The data set's configuration, if it has several."""
    split: Label = "train"
    """The data set's split. A slice such as train[:1000] works."""
    val_files: TextPatterns = Field(default_factory=list)
    """The files to score on, in place of val_fraction."""
    val_fraction: Annotated[float, Field(gt=0, lt=1)] = 0.2
    """The part at the end of the text that is held out for scoring."""
    text_field: Text = "text"
    """The column or JSON key that holds the text or the turns of a chat. A dot goes into it: page.text."""
    encoding: Encoding = "utf-8"
    """The encoding of files without a byte-order mark."""
    delimiter: Delimiter = "auto"
    """Between the cells of a .csv or .tsv file. auto takes the one with which the header names text_field."""
    quotes: Quoting = "auto"
    """Whether quotes in a .csv or .tsv file wrap a cell (csv) or are text. auto tells by a .tsv file's rows."""
    token_dtype: Literal["auto", "uint8", "uint16", "uint32", "int32", "int64"] = "auto"
    """The type of the ids in .bin files. auto is uint16, or uint32 for a vocabulary above 65,536."""

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if self.val_files:
            self.refuse_if_set("data", "val_fraction", because="does not apply beside data.val_files")
        self.for_reading()
        return self

    def for_reading(self) -> DataSettings:
        return DataSettings(**self.model_dump(exclude={"val_fraction"} if self.val_files else None))


class KvCompressJob(BaseJob):
    MEMORY_ADVICE = (
        "Set precision=bf16, lower window_tokens, or give the job larger workers: each holds the whole model."
    )

    data: TextData
    """The text."""
    bits: Annotated[float, Field(ge=1, le=4), AfterValidator(_in_halves)] = 2
    """Bits for each value, from 1 to 4 in steps of 0.5. The scales, and the first layer's 4 bits, come on top."""
    first_tokens: Annotated[int, Field(ge=0, le=64)] = 4
    """How many tokens at the start of a sequence stay exact."""
    recent_tokens: Annotated[Count, Field(le=4096)] | Auto = "auto"
    """New tokens stay exact until this many have gathered. auto is 96, or a quarter of a short window or text."""
    window_tokens: Count | Auto = "auto"
    """The length of each sequence that is calibrated or scored on. auto is 1,024, or the model's context if less."""
    calibration_tokens: Count | Auto = "auto"
    """The most tokens to fit the predictors on. auto is 16 times a layer's width of keys, and at least 8,192."""
    eval_tokens: Count = 3072
    """The most held-out tokens to score. They are spread evenly, in whole windows."""
    precision: Precision = "fp32"
    """The type of the model's weights, and so of the exact tokens. Take bf16 for a large model on a GPU."""

    @property
    def shortest_window(self) -> int:
        return shortest_window(
            self.first_tokens, _FEWEST_RECENT if self.recent_tokens == "auto" else self.recent_tokens
        )

    def recent_for(self, window: int) -> int:
        usual = max(_FEWEST_RECENT, min(_USUAL_RECENT, window // 4))
        return usual if self.recent_tokens == "auto" else self.recent_tokens

    @model_validator(mode="after")
    def _windows_reach_the_compressed_tokens(self) -> Self:
        window = USUAL_WINDOW if self.window_tokens == "auto" else self.window_tokens
        if window < self.shortest_window:
            raise InputError.at(
                "recent_tokens" if self.window_tokens == "auto" else "window_tokens",
                f"a window of {window:,} tokens would hardly be compressed, as {self.recent_for(window):,} recent ones "
                f"stay exact. Set window_tokens to {self.shortest_window:,} or more, or lower recent_tokens.",
            )
        return self

    def shortened(self) -> dict[str, Any]:
        window = USUAL_WINDOW if self.window_tokens == "auto" else self.window_tokens
        return {"calibration_tokens": 4 * window, "eval_tokens": 2 * window}

    def draws(self) -> bool:
        return True


def shortest_window(first_tokens: int, recent_tokens: int) -> int:
    """Only the tokens after the first compression say anything about it."""
    return max(first_tokens, recent_tokens) + FEWEST_SCORED_TOKENS


def check(job: KvCompressJob, workers: int) -> Plan:
    # The preflight says whether the text is long enough, once it has the tokens.
    return Plan(check_base(job) | check_data(job.data.for_reading(), context=-1))

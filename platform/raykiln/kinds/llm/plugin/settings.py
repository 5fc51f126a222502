"""The settings of `llm.plugin`. This imports nothing heavy."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from raykiln.kinds.llm.base import BaseJob
from raykiln.kinds.llm.data.pair_settings import PairData
from raykiln.sdk import Auto, Count, InputError, Settings
from raykiln.spec.values import OneOrMany

Baseline = Literal["base", "bias", "small_alone", "mixture"]
BleuTokenizer = Literal["13a", "intl", "zh", "char", "none"]
Precision = Literal["fp32", "bf16"]
NewTokens = Annotated[int, Field(ge=1, le=100_000)]
_Decays = Annotated[
    list[Annotated[float, Field(ge=0, le=100)]],
    Field(min_length=1, max_length=16),
    BeforeValidator(
        lambda value: [value] if isinstance(value, int | float) else value, json_schema_input_type=float | list[float]
    ),
]

_FULL_DECAY_STEPS = 32


class Shape(Settings):
    """The small transformer."""

    layers: Annotated[int, Field(ge=1, le=24)] = 1
    """Transformer blocks, up to 24."""
    heads: Count = 4
    """Attention heads. Each needs an even share of the width."""
    width: Annotated[int, Field(ge=2, le=4096)] = 64
    """Of its embeddings, up to 4,096. Its MLPs are four times as wide."""
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.1
    """On the embeddings, each block's outputs and the head's input."""
    vocabulary: Count = 4096
    """The most tokens that it tells apart: the most frequent in training. All others share one logit."""

    @model_validator(mode="after")
    def _heads_divide_the_width(self) -> Self:
        if self.width % (step := 2 * self.heads):
            problem = f"{self.width} does not give each of plugin.heads ({self.heads}) an even share"
            raise InputError.at("plugin.width", f"{problem}. Try {self.width + step - self.width % step}.")
        return self


class Training(Settings):
    """How the plugin is trained, and the small model of the baselines."""

    epochs: Annotated[int, Field(ge=1, le=10_000)] = 40
    """The most passes over the rows."""
    patience: Count = 3
    """Training ends after this many epochs with no better validation loss, and keeps the best."""
    batch: Count = 16
    """Rows in a step."""
    lr: Annotated[float, Field(gt=0, le=1)] = 1e-2
    """AdamW's learning rate, after 40 steps of warm-up."""
    weight_decay: _Decays | Auto = "auto"
    """AdamW's, which pulls the plugin toward the base. Of a list, the best on validation is kept. auto tries two."""

    def decays(self, rows: int) -> list[float]:
        """Beyond a small file's steps, auto shrinks the weights by as much in each epoch."""
        if self.weight_decay != "auto":
            return list(dict.fromkeys(self.weight_decay))
        most = min(1.0, _FULL_DECAY_STEPS * self.batch / rows) * min(1.0, 1e-2 / self.lr)
        return [float(f"{each:.2g}") for each in (most, most / 4)]

    @model_validator(mode="after")
    def _decay_keeps_the_signs(self) -> Self:
        if self.weight_decay != "auto" and max(self.weight_decay) * self.lr >= 1:
            problem = f"{max(self.weight_decay):g} at train.lr {self.lr:g} would erase the weights in each step"
            raise InputError.at("train.weight_decay", f"{problem}. Keep it well below {1 / self.lr:g}.")
        return self


class Bleu(Settings):
    """BLEU, from one greedy answer to each distinct validation prompt, with all its rows as references."""

    prompts: Annotated[int, Field(ge=0)] = 100
    """The most prompts that the plugin and each baseline answer. 0 leaves BLEU out."""
    max_tokens: NewTokens | Auto = "auto"
    """The most tokens in an answer, also for `predict`. auto is the length of the longest in training."""
    tokenize: BleuTokenizer = "13a"
    """How sacrebleu finds words. Take zh for Chinese, and char for other scripts without spaces."""


class PluginJob(BaseJob):
    MEMORY_ADVICE = "Lower cache_mib or context, or set precision to bf16."

    data: PairData
    plugin: Shape = Shape()
    train: Training = Training()
    bleu: Bleu = Bleu()
    baselines: Annotated[list[Baseline], OneOrMany] = ["base", "bias", "small_alone", "mixture"]  # noqa: RUF012
    """What to score beside the plugin. A sweep is quicker with []."""
    context: Annotated[int, Field(ge=2)] | Auto = "auto"
    """The most tokens in a row. auto is the base's own limit, and at most 2,048."""
    cache_mib: Annotated[int, Field(ge=1, le=1 << 20)] = 2048
    """The most that the base's cached pass takes, on disk and in memory. The plugin steers fewer tokens to fit it."""
    precision: Precision = "fp32"
    """Of the base. bf16 halves its memory. The plugin is always in fp32."""

    def shortened(self) -> dict[str, Any]:
        return {"train.epochs": 2, "bleu.prompts": min(4, self.bleu.prompts), "bleu.max_tokens": 6}

    def draws(self) -> bool:
        return True

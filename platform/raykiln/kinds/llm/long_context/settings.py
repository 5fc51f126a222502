"""The keys of an `llm.long-context` job."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from raykiln.errors import InputError
from raykiln.kinds.llm.base import BaseJob
from raykiln.sdk import Auto, Column, Count, Patterns, Settings, TableFiles, Text

DOCUMENT, QUESTION = "{document}", "{question}"

_USUAL_ANSWER_TOKENS = 32
_Index = Annotated[int, Field(ge=0)]


class QuestionData(TableFiles):
    """Tables with a question in each row."""

    files: Annotated[Patterns, Field(min_length=1)]
    """Files, folders or patterns: .csv, .tsv, .jsonl, .parquet or .xlsx."""
    document_field: Column = "document"
    """The column with the document's text. Rows with the same text share the work of reading it."""
    question_field: Column = "question"
    """The column with the question."""
    answer_field: Column = "answer"
    """The column with the right answer, or with a JSON list of right answers."""

    @model_validator(mode="after")
    def _three_columns(self) -> Self:
        if len(set(names := self.used_columns())) < len(names):
            raise ValueError(f"needs three different columns, and names {', '.join(names)}. Correct the *_field keys.")
        return self

    def named_columns(self) -> dict[str, list[str]]:
        own = {key: [getattr(self, key)] for key in ("document_field", "question_field", "answer_field")}
        return own | super().named_columns()

    def used_columns(self) -> list[str]:
        return [self.document_field, self.question_field, self.answer_field]


class Chunks(Settings):
    """How a document that does not fit the window is cut, and how much of it is kept."""

    tokens: Annotated[int, Field(ge=8)] | Auto = "auto"
    """The most tokens in a chunk. auto is a quarter of the window. A long question makes its chunks shorter."""
    keep: Count = 3
    """How many chunks the answer is read from: those after which the question is most likely."""
    overlap: _Index | Auto = "auto"
    """Tokens that neighbours share, so that a short fact is whole in one. auto is 32, within 1/8 to 1/4 of a chunk."""

    @model_validator(mode="after")
    def _overlap_fits(self) -> Self:
        if self.tokens != "auto" and self.overlap != "auto" and self.overlap > self.tokens // 2:
            problem = f"is {self.overlap}, over half of chunks.tokens ({self.tokens})."
            raise InputError.at("chunks.overlap", f"{problem} Lower it to {self.tokens // 2} or less.")
        return self


class Eviction(Settings):
    """Which tokens of the kept chunks leave the cache before the answer is read. By default none do."""

    capacity: Count | None = None
    """Tokens of each chunk that each attention head keeps: those that the question attends to most."""
    outliers: Literal["none", "sink", "middle", "recent", "all"] = "none"
    """Where tokens that draw too much attention are dropped: a chunk's first 100, its last 100, between, or all."""
    threshold: Annotated[float, Field(gt=0, lt=1)] = 0.1
    """The share of a head's attention above which a token is an outlier."""
    layers: Annotated[list[_Index], Field(min_length=2, max_length=2)] | Literal["all"] = "all"
    """The first and the last layer in which outliers are dropped, counted from 0."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.outliers == "none":
            self.refuse_if_set(
                "eviction", "threshold", "layers", because="does nothing while eviction.outliers is none"
            )
        if self.layers != "all" and self.layers[0] > self.layers[1]:
            raise InputError.at("eviction.layers", f"is {self.layers}. Give the first layer, and then the last.")
        return self

    @property
    def is_on(self) -> bool:
        return self.capacity is not None or self.outliers != "none"


class Prompt(Settings):
    """The words around the document and the question. The baselines get the same."""

    template: Text = f"{DOCUMENT}\n\nQuestion: {QUESTION}"
    """Has {document}, and on a later line {question}."""
    reply: Text = "auto"
    """The words that the reply is made to start with, or none. auto is "The answer is" in a chat, else "Answer:"."""
    chat: bool | Auto = "auto"
    """Whether the template is a user's turn in the base's chat template. auto is true if the base has one."""

    @model_validator(mode="after")
    def _has_both_places(self) -> Self:
        between, found, _ = self.template.partition(DOCUMENT)[2].partition(QUESTION)
        if not (found and "\n" in between and self.template.count(DOCUMENT) == self.template.count(QUESTION) == 1):
            wanted = f"needs {DOCUMENT} once, and on a later line {QUESTION} once, as chunks are scored by the question"
            raise InputError.at(
                "prompt.template", f'{wanted}. Write it as "{DOCUMENT}\\n\\n{QUESTION}", in those quotes.'
            )
        return self


class Answers(Settings):
    """Where an answer ends, if the model does not end it."""

    tokens: Count | Auto = "auto"
    """The most tokens in an answer, for which places are kept free. auto is 32, or an eighth of a short window."""
    one_line: bool = True
    """Whether a line break ends the answer."""

    def tokens_within(self, window: int) -> int:
        return min(_USUAL_ANSWER_TOKENS, window // 8) if self.tokens == "auto" else self.tokens


class Method(Settings):
    """All that decides an answer, besides the base. A model keeps these, and `predict` and `eval` may change them."""

    window: Annotated[int, Field(ge=32)] | Auto = "auto"
    """The most positions that the base is given, by the method and the baselines alike. auto is all that it has."""
    precision: Literal["fp32", "bf16"] = "fp32"
    """Of the weights and the cache. bf16 halves their memory."""
    chunks: Chunks = Chunks()
    eviction: Eviction = Eviction()
    prompt: Prompt = Prompt()
    answers: Answers = Answers()


class LongContextJob(Method, BaseJob):
    """Answer questions about documents that are longer than a language model's window."""

    MEMORY_ADVICE: ClassVar[str] = "Lower window or chunks.keep, or set eviction.capacity or precision: bf16."

    data: QuestionData

    @property
    def method(self) -> Method:
        return Method(**{name: getattr(self, name) for name in Method.model_fields})

    def shortened(self) -> dict[str, Any]:
        return {"answers.tokens": min(self.answers.tokens_within(32), 8)}

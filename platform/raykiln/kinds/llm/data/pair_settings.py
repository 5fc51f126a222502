"""The `data` section of a job that learns answers to prompts, and its quick check. This imports nothing heavy."""

import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from raykiln.data.files import DataFile
from raykiln.data.formats import open_table
from raykiln.data.settings import Column, TableFormat
from raykiln.errors import InputError
from raykiln.spec.files import match_files
from raykiln.spec.values import Auto, Patterns, Settings, Text

SYSTEM_FIELD, TOOLS_FIELD = "system", "tools"
_CHAT_FIELDS = ("messages", "conversations")
_MOST_CHECKED_FILES = 20


def _template(text: str) -> str:
    if text != "chat" and re.findall(r"\{prompt\}|\{completion\}", text) != ["{prompt}", "{completion}"]:
        raise ValueError(f"expected chat, or a text with {{prompt}} and then {{completion}}, got {text!r}.")
    return text


class PairFormat(Settings):
    """Where a row has its prompt and its answer. A model keeps this, to read new rows as it read its own."""

    prompt_field: Column = "prompt"
    """The column that holds the prompt."""
    completion_field: Column = "completion"
    """The column that holds the answer to learn."""
    chat_field: Column | Auto = "auto"
    """The column that holds a conversation, in place of those two. auto takes messages or conversations."""
    template: Annotated[Text, AfterValidator(_template)] = "{prompt}{completion}"
    """How a prompt and its answer are written, as in "Q: {prompt}\\nA: {completion}". chat is the model's own way."""

    def pair_format(self) -> "PairFormat":
        return PairFormat(**{key: getattr(self, key) for key in PairFormat.model_fields})

    def with_columns(self, prompt_field: str | None, completion_field: str | None = None) -> "PairFormat":
        """For rows that are pairs in other columns."""
        given = {"prompt_field": prompt_field, "completion_field": completion_field}
        changes = {key: name for key, name in given.items() if name}
        return self.model_copy(update=changes | {"chat_field": "auto"}) if changes else self

    def without_template(self, answer: str) -> str:
        """A generated answer as it would stand in the table."""
        before, _, closing = self.template.partition("{completion}")
        return answer.removeprefix(before[len(before.rstrip(" ")) :]).removesuffix(closing)

    def chat_column(self, names: list[str], *, answers: bool = True) -> str | None:
        """Of a table with these columns. None if its rows are pairs."""
        if self.chat_field != "auto":
            return (
                None if not answers and self.chat_field not in names and self.prompt_field in names else self.chat_field
            )
        pair = (self.prompt_field, self.completion_field)
        chat = next((name for name in _CHAT_FIELDS if name in names), None)
        if pair != ("prompt", "completion") or (not answers and self.prompt_field in names):
            return None
        if chat and set(pair) <= set(names):
            advice = f"Set chat_field to {chat}, or remove that column."
            raise InputError(f"The rows have a prompt and a completion, and also {chat!r}. {advice}")
        return chat


class PairData(PairFormat, TableFormat):
    """Rows of a prompt and its completion, or of a conversation."""

    files: Annotated[Patterns, Field(min_length=1)]
    """Files, folders or patterns: .csv, .tsv, .jsonl, .parquet or .xlsx."""
    val_files: Patterns = Field(default_factory=list)
    """Validation files, in place of val_fraction."""
    val_fraction: Annotated[float, Field(gt=0, lt=1)] | Auto = "auto"
    """The share of the distinct prompts that is held out. auto is a tenth, and at most 500."""
    too_long: Literal["drop", "cut"] = "drop"
    """Whether a row that is longer than the context is left out, or loses its end. The run counts such rows."""

    @model_validator(mode="after")
    def _no_idle_keys(self) -> Self:
        if self.val_files:
            self.refuse_if_set("data", "val_fraction", because="does not apply beside data.val_files")
        if self.chat_field != "auto":
            unused = ("prompt_field", "completion_field", "template")
            self.refuse_if_set("data", *unused, because="does not apply beside data.chat_field")
        if self.prompt_field == self.completion_field:
            raise InputError.at("data.completion_field", "is also data.prompt_field. Name another column.")
        return self


def pair_files(data: PairData) -> dict[str, list[Path]]:
    """By their key in `data`. A validation file is not trained on, though `files` matches it too."""
    held_out = match_files(data.val_files, "data.val_files")
    excluded = set(map(os.path.realpath, held_out))
    if not (
        train := [each for each in match_files(data.files, "data.files") if os.path.realpath(each) not in excluded]
    ):
        raise InputError.at("data.val_files", "names every training file too. Name other files, or remove it.")
    return {"files": train, "val_files": held_out}


def columns_of(source: DataFile, form: PairFormat, table: TableFormat, *, answers: bool = True) -> list[str]:
    """Those to read from this file, which has them."""
    pair = {"prompt_field": form.prompt_field} | ({"completion_field": form.completion_field} if answers else {})
    opened = open_table(source, table, [*pair.values()] if form.chat_field == "auto" else [form.chat_field])
    try:
        chat = form.chat_column(opened.names, answers=answers)
    except InputError as error:
        raise source.error(f"is ambiguous. {error}") from None
    for key, name in ({"chat_field": chat} if chat else pair).items():
        opened.require([name], f" Set {source.setting(key)} to the right one.")
    return [
        *([chat] if chat else pair.values()),
        *(each for each in (SYSTEM_FIELD, TOOLS_FIELD) if each in opened.names),
    ]


def check_pairs(data: PairData) -> dict[str, Any]:
    files = pair_files(data)
    for key, paths in files.items():
        for path in paths[:_MOST_CHECKED_FILES]:
            columns_of(DataFile(path, f"data.{key}"), data, data)
    return {"files": sum(map(len, files.values()))}


def redefines_rows(data: PairData, key: str) -> bool:
    """Whether another value of this dotted key would change the validation rows."""
    return key.startswith("data.") and not (data.val_files and key.startswith("data.files"))

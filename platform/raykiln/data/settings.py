"""The keys that say how tables were saved, and the `data` sections that kinds derive theirs from."""

import unicodedata
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from raykiln.errors import InputError
from raykiln.spec.values import Auto, Count, Delimiter, Encoding, OneOrMany, Patterns, Settings, Text

TABLE_ENDINGS = (".csv", ".tsv", ".jsonl", ".parquet", ".xlsx")


def clean_name(name: str) -> str:
    """A column's name without what cannot be seen: stray spaces, line breaks and byte-order marks."""
    return " ".join(unicodedata.normalize("NFC", name).replace("\ufeff", "").replace("\u200b", "").split())


def _distinct(names: list[str]) -> list[str]:
    if twice := [name for index, name in enumerate(names) if name in names[:index]]:
        raise ValueError(f"names {twice[0]!r} twice. Remove one.")
    return names


Column = Annotated[Text, AfterValidator(clean_name), Field(min_length=1)]
Columns = Annotated[list[Column], OneOrMany, AfterValidator(_distinct)]
Quoting = Literal["auto", "csv", "text"]


class TableFormat(Settings):
    """How the tables were saved. The defaults find out, and ask for a key where a file could mean two things."""

    delimiter: Delimiter = "auto"
    """Between the cells of a .csv or .tsv file."""
    decimal: Literal["auto", ".", ","] = "auto"
    """The mark before a number's fraction. The other of the two then groups thousands."""
    encoding: Encoding = "utf-8"
    """The encoding of files without a byte-order mark."""
    quotes: Quoting = "auto"
    """Whether quotes in a .csv or .tsv file wrap a cell (csv) or belong to it (text)."""
    header: Count | Literal["auto", "none"] = "auto"
    """The line that names the columns, or none if the first line is already a row."""
    names: Columns = Field(default_factory=list)
    """Names for all the columns from left to right, in place of the header's."""
    sheet: Text | Auto = "auto"
    """The sheet of an .xlsx file, by its name or its number from 1. auto takes the only one that can be meant."""
    missing: Annotated[list[Text], OneOrMany] = Field(default_factory=list)
    """Words or numbers that stand for an empty cell in any column, such as unknown or -999."""
    categorical: Columns = Field(default_factory=list)
    """Columns whose cells are categories, although they look like numbers."""

    def named_columns(self) -> dict[str, list[str]]:
        """The columns that the tables must have, by the key that names them. A kind adds those of its own keys."""
        return {"categorical": self.categorical}

    def used_columns(self) -> list[str] | None:
        """The columns to read, or None for all. A fault in a column that is not read does no harm."""
        return None


class TableFiles(TableFormat):
    """The tables of a kind that predicts no column of them."""

    files: Annotated[Patterns, Field(min_length=1)]
    """Files, folders or patterns: .csv, .tsv, .jsonl, .parquet or .xlsx."""


class SplitFiles(TableFormat):
    """The tables of a kind that is scored on rows that it did not train on."""

    train: Annotated[Patterns, Field(min_length=1)]
    """Files, folders or patterns: .csv, .tsv, .jsonl, .parquet or .xlsx."""
    val: Patterns = Field(default_factory=list)
    """Validation files, in place of val_fraction."""
    test: Patterns = Field(default_factory=list)
    """Files that are only scored, as test_<metric>."""
    val_fraction: Annotated[float, Field(gt=0, lt=1)] = 0.2
    """The share of the training rows that is held out for validation."""

    @model_validator(mode="after")
    def _one_way_to_validate(self) -> Self:
        if self.val:
            self.refuse_if_set("data", "val_fraction", because="does not apply beside data.val")
        return self


class PredictiveData(SplitFiles):
    """The tables of a kind that predicts some columns from others."""

    group: Column | None = None
    """A column such as a patient's id. Rows with the same value are held out together, and it is no input."""
    target: Annotated[Columns, Field(min_length=1)]
    """The column to predict, or several columns of numbers."""
    inputs: Columns = Field(default_factory=list)
    """The columns to predict it from. The default is all the others."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.val:
            self.refuse_if_set("data", "group", because="does not apply beside data.val")
        if both := [name for name in self.inputs if name in self.target]:
            raise InputError.at("data.inputs", f"has the target {both[0]!r}, which gives the answer away. Remove it.")
        return self

    def named_columns(self) -> dict[str, list[str]]:
        group = [self.group] if self.group else []
        return {"target": self.target, "inputs": self.inputs, "group": group, **super().named_columns()}

    def used_columns(self) -> list[str] | None:
        named = (name for names in self.named_columns().values() for name in names)
        return list(dict.fromkeys(named)) if self.inputs else None

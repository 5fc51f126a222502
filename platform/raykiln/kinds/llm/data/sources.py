"""The files of a job, and the format of each."""

import glob
import os
import sysconfig
from typing import Literal

from raykiln.data.files import DataFile
from raykiln.errors import InputError
from raykiln.kinds.llm.data.settings import STDLIB, DataSettings
from raykiln.spec.files import match_files

Format = Literal["text", "json", "csv", "parquet", "tokens"]

_FORMATS: dict[str, Format] = {
    ".jsonl": "json",
    ".ndjson": "json",
    ".json": "json",
    ".csv": "csv",
    ".tsv": "csv",
    ".parquet": "parquet",
    ".bin": "tokens",
    ".npy": "tokens",
}


class Source(DataFile):
    @property
    def format(self) -> Format:
        return _FORMATS.get(self.suffix, "text")


def list_sources(data: DataSettings) -> tuple[list[Source], list[Source]]:
    """The training files and the validation files. A file that both name is for validation."""
    train, val = (_match(getattr(data, name), f"data.{name}") for name in ("files", "val_files"))
    held_out = {os.path.realpath(source.path) for source in val}
    train = [source for source in train if os.path.realpath(source.path) not in held_out]
    if data.files and not train:
        raise InputError.at("data.val_files", "names every training file too. Name others, or use val_fraction.")
    tokens = [source for source in train + val if source.format == "tokens"]
    if tokens and (data.dataset or len(tokens) < len(train + val)):
        raise tokens[0].error("holds token ids, and other sources hold text. Use one or the other.")
    return train, val


def _match(patterns: list[str], key: str) -> list[Source]:
    stdlib = glob.escape(sysconfig.get_path("stdlib")) + os.sep
    expanded = [stdlib + each.removeprefix(STDLIB) if each.startswith(STDLIB) else each for each in patterns]
    return [Source(path, key) for path in match_files(expanded, key)]

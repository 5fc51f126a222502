"""Scalars as people write them. Each remembers what YAML would forget: its spelling, or its folder."""

import re
from pathlib import Path
from typing import Any

_DIGITS = r"\d+(?:_\d+)*"
_INTEGER = re.compile(rf"[-+]?{_DIGITS}", re.ASCII)
_DECIMAL = re.compile(rf"[-+]?(?:{_DIGITS}\.?(?:{_DIGITS})?|\.{_DIGITS})(?:[eE][-+]?\d+)?", re.ASCII)
_LONGEST_NUMBER = 100
_WORDS = {"": None, "~": None, "null": None, "true": True, "false": False}


class WrittenText(str):
    """Text, with the folder that it starts from if it turns out to be a relative path."""

    folder: Path


class WrittenInt(int):
    """`007` is 7 where a number is wanted and "007" where text is."""

    text: WrittenText


class WrittenFloat(float):
    """`1.10` is 1.1 where a number is wanted and "1.10" where text is."""

    text: WrittenText


def written_text(text: str, folder: Path) -> WrittenText:
    value = WrittenText(text)
    value.folder = folder
    return value


def read_scalar(text: str, folder: Path) -> Any:
    """The value of an unquoted scalar. Unlike in YAML 1.1, `3e-4` is a number and `no` or `1:30` is text."""
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    if len(text) > _LONGEST_NUMBER or not _DECIMAL.fullmatch(text):
        return written_text(text, folder)
    number = WrittenInt(text) if _INTEGER.fullmatch(text) else WrittenFloat(text)
    number.text = written_text(text, folder)
    return number

"""The words of a Gambit file, one at a time, with errors that name the line."""

import math
import re
from collections.abc import Callable
from typing import TypeVar

from raykiln.errors import InputError

Item = TypeVar("Item")

FILE_KEY = "game.params.filename"
_TOKEN = re.compile(r'"(?:[^"\\]|\\.)*+"|[{}"]|[^\s{}",]+', re.DOTALL)
_NUMBER = re.compile(r"([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)(?:/(\d+))?", re.ASCII)


class Tokens:
    def __init__(self, text: str, path: str) -> None:
        self._text, self._path, self._matches = text, path, _TOKEN.finditer(text)
        self.next, self._next_at, self._taken_at = "", 0, 0
        """`next` is empty at the end of the file."""
        self.take()

    def take(self) -> str:
        taken, match = self.next, next(self._matches, None)
        self._taken_at = self._next_at
        self.next, self._next_at = (match[0], match.start()) if match else ("", self._next_at)
        return taken

    def error(self, message: str, *, ahead: bool = False) -> InputError:
        """About the token that was just taken, or with `ahead` the next one."""
        line = 1 + self._text.count("\n", 0, self._next_at if ahead else self._taken_at)
        return InputError.at(FILE_KEY, f"{self._path}:{line}: {message}")

    def expected(self, what: str) -> InputError:
        if not self.next:
            return self.error(f"the file ends where {what} should follow. It may be cut off: copy it again.")
        return self.error(f"expected {what}, got {self.next[:40]!r}. Correct the file.", ahead=True)

    def word(self, what: str, *choices: str) -> str:
        if self.next not in choices:
            raise self.expected(what)
        return self.take()

    def has_label(self) -> bool:
        return len(self.next) > 1 and self.next[0] == '"'

    def label(self, what: str = "a name in double quotes") -> str:
        if not self.has_label():
            raise self.expected(what)
        return self.take()[1:-1].replace('\\"', "'").replace('"', "'")

    def optional_label(self) -> str:
        return self.label() if self.has_label() else ""

    def whole(self, what: str) -> int:
        if not (self.next.isascii() and self.next.isdigit() and len(self.next) < 19):
            raise self.expected(what)
        return int(self.take())

    def number(self, what: str) -> float:
        match = _NUMBER.fullmatch(self.next)
        below = float(match[2] or 1) if match else 0
        if not (match and below and math.isfinite(value := float(match[1]) / below)):
            raise self.expected(f"{what}, such as 3, -0.5 or 2/5")
        self.take()
        return value

    def braces(self, item: Callable[[], Item]) -> list[Item]:
        self.word("{", "{")
        items = []
        while self.next != "}":
            items.append(item())
        self.take()
        return items

    def end(self, after: str) -> None:
        if self.next:
            raise self.expected(f"the file's end after {after}")

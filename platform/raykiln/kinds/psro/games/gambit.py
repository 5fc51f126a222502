"""Gambit's .efg and .nfg files, rewritten in the small part of those formats that OpenSpiel reads.

Gambit's own reader, pygambit, is under the GPL and its releases need a C++ compiler.
"""

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import pyspiel

from raykiln.errors import InputError

Item = TypeVar("Item")

FILE_KEY = "game.params.filename"
_TOKEN = re.compile(r'"(?:[^"\\]|\\.)*+"|[{}"]|[^\s{}",]+', re.DOTALL)
_NUMBER = re.compile(r"([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)(?:/(\d+))?", re.ASCII)
_MOST_DEPTH = 5000
"""OpenSpiel reads a tree by recursion."""
_MOST_CHARACTERS = 200_000_000
"""A set's actions, which a file may list once, are written out at each of its nodes."""
_ROUNDING = 1e-3
"""Files write a third as 0.333 or 0.333333."""
_CHANCE = 0

_Payoffs = tuple[float, float]


class Tokens:
    """The words of a file, one at a time, with errors that name the line."""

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


def load_gambit(text: str, path: str) -> Any:
    tokens = Tokens(text, path)
    form = tokens.word("a Gambit file's first word, EFG or NFG", "EFG", "NFG")
    version = "2" if form == "EFG" else "1"
    tokens.word(f"the version, {version}", version)
    tokens.word("R or D", "R", "D")
    tokens.label("the game's title in double quotes")
    if (players := len(tokens.braces(tokens.label))) != 2:
        raise tokens.error(f"has {players} player{'s' * (players != 1)}, and psro takes two. Choose another game.")
    if form == "NFG":
        return pyspiel.load_nfg_game(_table(tokens))
    tokens.optional_label()
    return pyspiel.load_efg_game(_Tree(tokens).rewritten())


def _payoffs(tokens: Tokens) -> _Payoffs:
    """Up to and with the closing brace."""
    numbers = []
    while tokens.next != "}":
        numbers.append(tokens.number("a payoff"))
    tokens.take()
    if len(numbers) != 2:
        raise tokens.error(f"an outcome has {len(numbers)} payoffs. Give one to each of the 2 players, as in 1.5, -2.")
    return numbers[0], numbers[1]


def _table(tokens: Tokens) -> str:
    def strategies() -> int:
        return len(tokens.braces(tokens.label)) if tokens.next == "{" else tokens.whole("a number of strategies")

    def outcome() -> _Payoffs:
        tokens.word("an outcome in braces", "{")
        tokens.optional_label()
        return _payoffs(tokens)

    def cell() -> _Payoffs:
        if outcomes is None:
            return tokens.number(f"one of {2 * count:,} payoffs"), tokens.number(f"one of {2 * count:,} payoffs")
        if (number := tokens.whole(f"one of {count:,} outcome numbers")) >= len(outcomes):
            raise tokens.error(f"there is no outcome {number}. The file lists {len(outcomes) - 1}.")
        return outcomes[number]

    if len(shape := tokens.braces(strategies)) != 2 or 0 in shape:
        raise tokens.error(f"lists {shape} strategies. Give each of the 2 players at least one.")
    tokens.optional_label()
    count = shape[0] * shape[1]
    outcomes = [(0.0, 0.0), *tokens.braces(outcome)] if tokens.next == "{" else None
    cells = [" ".join(map(repr, cell())) for _ in range(count)]
    tokens.end(f"the {shape[0]} by {shape[1]} table")
    return f'NFG 1 R "" {{ "1" "2" }} {{ {shape[0]} {shape[1]} }}\n\n' + "\n".join([*cells, ""])


@dataclass(frozen=True)
class _Set:
    """An information set. Chance has its own."""

    player: int
    number: int
    name: str
    labels: list[str]
    actions: str
    """As OpenSpiel is given them."""


class _Tree:
    def __init__(self, tokens: Tokens) -> None:
        self._tokens = tokens
        self._sets: dict[tuple[int, int], _Set] = {}
        self._outcomes: dict[int, _Payoffs | None] = {0: (0.0, 0.0)}
        """None where the file gives one number several payoffs, as files that were written for OpenSpiel may."""

    def rewritten(self) -> str:
        nodes = list(self._nodes())
        self._tokens.end("the tree's last node")
        if all(player == _CHANCE for player, _ in self._sets):
            raise self._tokens.error("no player ever moves, so there is nothing to solve. Choose another game.")
        places: dict[tuple[int, int], int] = {}
        for player in (_CHANCE, 1, 2):
            numbers = sorted(number for owner, number in self._sets if owner == player)
            places |= {(player, number): place for place, number in enumerate(numbers, start=1)}
        lines = ['EFG 2 R "" { "1" "2" } ""']
        for node in nodes:
            if isinstance(node, _Set):
                place, mover = places[node.player, node.number], f'p "" {node.player}' if node.player else 'c ""'
                name = node.name or f"set {node.number}" * (place != node.number)
                lines.append(f'{mover} {place} "{name}" {{ {node.actions} }} 0')
            else:
                lines.append(f't "" 1 "" {{ {node[0]!r} {node[1]!r} }}')
        return "\n".join([*lines, ""])

    def _nodes(self) -> Iterator[_Set | _Payoffs]:
        """In the file's order, which is depth first. A leaf gets all the payoffs on the way to it."""
        tokens, characters = self._tokens, 0
        waiting: list[tuple[int, _Payoffs]] = [(0, (0.0, 0.0))]
        while waiting:
            depth, before = waiting.pop()
            letter = tokens.word("a node: c, p or t", "c", "p", "t")
            tokens.label("the node's name in double quotes")
            own = None if letter == "t" else self._set(_CHANCE if letter == "c" else self._player())
            paid = self._outcome()
            total = before[0] + paid[0], before[1] + paid[1]
            if own:
                waiting += [(depth + 1, total)] * len(own.labels)
                characters += len(own.actions) + len(own.name)
            if depth > _MOST_DEPTH:
                raise tokens.error(f"the tree is more than {_MOST_DEPTH:,} moves deep. Shorten the game.")
            if characters > _MOST_CHARACTERS:
                advice = "Shorten the names, or the game."
                raise tokens.error(f"the names at its nodes come to over {_MOST_CHARACTERS:,} characters. {advice}")
            yield own or total

    def _player(self) -> int:
        return int(self._tokens.word("the player's number, 1 or 2", "1", "2"))

    def _set(self, player: int) -> _Set:
        tokens = self._tokens
        number, name = tokens.whole("the information set's number"), tokens.optional_label()
        known, what = self._sets.get((player, number)), f"information set {number}"
        if tokens.next != "{":
            if not known:
                raise tokens.error(f"{what} lists no actions at its first node. Add them, in braces.")
            return known
        listed = tokens.braces(lambda: (tokens.label(), 1.0 if player else tokens.number("a probability")))
        labels, odds = [label for label, _ in listed], [each for _, each in listed]
        if not labels:
            raise tokens.error(f"{what} has no actions. List at least one.")
        if known and player:
            if len(labels) != len(known.labels) or (labels != known.labels and set(labels) == set(known.labels)):
                advice = "List the same ones, in the same order."
                raise tokens.error(f"{what} has the actions {labels[:9]}, and earlier {known.labels[:9]}. {advice}")
            return known
        if not player and (min(odds) < 0 or abs(sum(odds) - 1) > _ROUNDING + 1e-12):
            found = ", ".join(f"{each:g}" for each in odds[:9])
            raise tokens.error(f"chance's probabilities ({found}) sum to {sum(odds):g}. Give shares of 1, as in 1/3.")
        # OpenSpiel knows an action by its name, and would take two of one name for the same.
        names = labels if len(set(labels)) == len(labels) else [f"{index}: {each}" for index, each in enumerate(labels)]
        total = sum(odds)
        actions = [f'"{each}"' + f" {odd / total!r}" * (not player) for each, odd in zip(names, odds, strict=True)]
        self._sets[player, number] = _Set(player, number, name, labels, " ".join(actions))
        return self._sets[player, number]

    def _outcome(self) -> _Payoffs:
        tokens = self._tokens
        number = tokens.whole("the outcome's number, or 0 for none")
        tokens.optional_label()
        if tokens.next == "{":
            tokens.take()
            listed = _payoffs(tokens)
            if number and self._outcomes.setdefault(number, listed) != listed:
                self._outcomes[number] = None
            return listed
        if (known := self._outcomes.get(number)) is None:
            has = "several different payoffs" if number in self._outcomes else "no payoffs"
            raise tokens.error(f"outcome {number} has {has} earlier in the file. List its payoffs here, in braces.")
        return known

"""Decide each column's type, and each file's decimal mark, from all the cells. What is unclear is refused."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import pyarrow as pa
import pyarrow.compute as pc

from raykiln.data.cells import NUMBER, is_missing_word, matches, plain_numbers, trimmed
from raykiln.data.files import DataFile
from raykiln.errors import InputError

Type = Literal["whole", "number", "boolean", "text", "exact text", "object"]
NUMERIC = ("whole", "number")

_FEW_WORDS = 3
_FIRST_CELLS = 100
_SHOWS_MARK = re.compile(r"(?!-?[1-9]\d{0,2}[.,]\d{3}$)-?\d+([.,])\d+", re.ASCII)
_NO_WORD = r"^(?:[^A-Za-z]|(?i:n.{1,3}|inf|infinity)\s*$)"
"""Every cell that may be a number or stand for none starts like this."""
_NUMBERS_FOR_A_STRAY_WORD = 9
_UNIT = r"\s*[%$€£¥₹]\s*"
_WITH_UNIT = rf"-?{_UNIT}-?\d[\d.,]*|[-+]?\d[\d.,]*{_UNIT}|\((?:{_UNIT})?\d[\d.,]*\)|\d[\d.,]*-"


@dataclass(frozen=True)
class Cell:
    source: DataFile
    line: int
    column: str
    text: str

    def error(self, problem: str) -> InputError:
        return self.source.error(f"has {self.text[:60]!r} in column {self.column!r}, {problem}", self.line)


@dataclass
class Survey:
    """What one column has held so far."""

    name: str
    numbers: int = 0
    booleans: int = 0
    words: int = 0
    missing_words: int = 0
    units: int = 0
    """Those of the words that are a number with a unit, such as 12%."""
    distinct_words: set[str] = field(default_factory=set)
    """Only the first few."""
    has_fractions: bool = False
    has_objects: bool = False
    has_ids: bool = False
    """Whole numbers that would not be written back the same: 007, or too long for 64 bits."""
    may_be_numbers: bool = False
    """False while all its text is from formats that have a type for numbers, and so is text on purpose."""
    first_word: Cell | None = None
    starts_with_word: bool = False
    marks: dict[DataFile, dict[str, Cell]] = field(default_factory=dict)
    """By file, the first number that shows the decimal mark (. or ,) or could have either (.? or ,?)."""

    def add(self, source: DataFile, lines: Sequence[int], cells: Any, decimal: str, *, is_text: bool) -> Any:
        """`cells` are as `as_arrow` gives them. If they are text that it read as numbers, it returns those."""
        if isinstance(cells, list):
            self.has_objects = True
        elif pa.types.is_string(cells.type):
            self.may_be_numbers |= not is_text and cells.null_count < len(cells)
            return self._add_text(source, lines, cells, decimal)
        else:
            self.may_be_numbers = True
            self.has_fractions |= pa.types.is_floating(cells.type)
            if pa.types.is_boolean(cells.type):
                self.booleans += len(cells) - cells.null_count
            else:
                self.numbers += len(cells) - cells.null_count
        return None

    def _add_text(self, source: DataFile, lines: Sequence[int], cells: Any, decimal: str) -> Any:
        """Most columns are all plain numbers or all words, and are then counted in a quick way."""
        seen = self.marks.setdefault(source, {})
        mark, shown = next((each for each in ".," if each in seen), "") if decimal == "auto" else decimal, {}
        for line, text in () if mark else zip(lines, cells[:_FIRST_CELLS].to_pylist(), strict=False):
            if found := _SHOWS_MARK.fullmatch(text or ""):
                mark, shown = found[1], {found[1]: Cell(source, int(line), self.name, text)}
                break
        if (values := plain_numbers(cells, mark)) is not None:
            seen |= shown
            self.has_fractions |= pa.types.is_floating(values.type)
            self.numbers += len(values) - values.null_count
        elif len(self.distinct_words) > _FEW_WORDS and not pc.any(pc.match_substring_regex(cells, _NO_WORD)).as_py():
            self.words += pc.sum(pc.not_equal(cells, "")).as_py() or 0
        else:
            self._add_spelled(source, lines, trimmed(cells), decimal)
        return values

    def _add_spelled(self, source: DataFile, lines: Sequence[int], cells: Any, decimal: str) -> None:
        counted = pc.value_counts(cells.drop_null())  # In the order in which they first appear.
        values, counts = counted.field("values"), counted.field("counts")

        def count(chosen: Any) -> int:
            return pc.sum(counts.filter(chosen)).as_py() or 0

        def position(chosen: Any) -> int:
            return pc.index(cells, values.filter(chosen)[0]).as_py()

        def first(chosen: Any) -> Cell:
            return Cell(source, int(lines[position(chosen)]), self.name, values.filter(chosen)[0].as_py())

        point, comma = (matches(values, NUMBER[mark if decimal == "auto" else decimal]) for mark in ".,")
        number, missing = pc.or_(point, comma), is_missing_word(values)
        boolean = pc.is_in(pc.ascii_lower(values), pa.array(["true", "false"]))
        word = pc.invert(pc.or_(number, missing))
        if count(word):
            if self.first_word is None:
                self.first_word = first(word)
                self.starts_with_word = not self.numbers and not (count(number) and position(number) < position(word))
            if len(self.distinct_words) <= _FEW_WORDS:
                self.distinct_words.update(values.filter(word)[: _FEW_WORDS + 1].to_pylist())
            self.units += count(matches(values, _WITH_UNIT))
        self.numbers += count(number)
        self.booleans += count(boolean)
        self.words += count(word) - count(boolean)
        self.missing_words += count(pc.and_(missing, pc.not_equal(values, "")))
        if not count(number):
            return
        numbers = values.filter(number)
        self.has_ids |= _has_ids(numbers)
        fraction = f"[eEiI{'.,' if decimal == 'auto' else decimal}]"
        self.has_fractions |= pc.any(pc.match_substring_regex(numbers, fraction)).as_py()
        either, seen = pc.and_(point, comma), self.marks[source]
        signs = {".": pc.and_not(point, comma), ",": pc.and_not(comma, point)}
        signs |= {f"{mark}?": pc.and_(either, pc.match_substring(values, mark)) for mark in ".,"}
        seen |= {sign: first(chosen) for sign, chosen in signs.items() if sign not in seen and count(chosen)}

    def decide(self, wanted: str | None) -> Type:
        """Its type. `wanted` is "number" if nothing else will do."""
        if wanted == "number" and not self.has_objects:
            if self.first_word:
                raise self._stray_word(can_be_text=False)
            return "whole" if self.numbers and not self.has_fractions and not self.has_ids else "number"
        if self.has_objects:
            return "object"
        if not self.may_be_numbers:
            return "exact text" if self.numbers or self.words or self.booleans or self.missing_words else "number"
        if self.booleans and not self.numbers and not self.words:
            return "boolean"
        if self.has_ids and not self.has_fractions:
            return "text"
        if words := self.words + self.booleans:
            are_few = len(self.distinct_words) <= _FEW_WORDS and (self.numbers >= words or self.has_fractions)
            if self.first_word and (
                are_few or self.numbers + self.units >= _NUMBERS_FOR_A_STRAY_WORD * (words - self.units)
            ):
                raise self._stray_word(can_be_text=True)
            return "text"
        if not self.numbers:
            return "text" if self.missing_words else "number"
        return "number" if self.has_fractions else "whole"

    def _stray_word(self, *, can_be_text: bool) -> InputError:
        assert self.first_word
        cell, key = self.first_word, self.first_word.source.setting
        fixes = ["Correct it", f"list it in {key('missing')} if it stands for an empty cell"]
        if matches(pa.scalar(cell.text), _WITH_UNIT).as_py():
            fixes = ["Save the column as plain numbers"]
        elif matches(pa.scalar(cell.text), "|".join(NUMBER.values())).as_py():
            fixes = [f"Correct it or {key('decimal')}"]
        elif self.starts_with_word:
            fixes.append(f"set {key('header')} if the header is elsewhere")
        if can_be_text:
            fixes.append(f"list the column in {key('categorical')}")
        advice = ", or ".join(filter(None, [", ".join(fixes[:-1]), fixes[-1]]))
        where = f"where {self.numbers:,} other cells are numbers" if can_be_text and self.numbers > 1 else ""
        return cell.error(f"{where or 'which is not a number'}. {advice}.")

    @property
    def has_marks(self) -> bool:
        return any(self.marks.values())

    @property
    def is_empty(self) -> bool:
        return not (self.numbers or self.booleans or self.words or self.missing_words or self.has_objects)


def _has_ids(numbers: Any) -> bool:
    long = numbers.filter(matches(numbers, r"[-+]?\d{19,}")).to_pylist()
    return pc.any(matches(numbers, r"0\d+")).as_py() or any(
        len(each) > 20 or abs(int(each)) >= 1 << 63 for each in long
    )


def decimal_mark(source: DataFile, surveys: Iterable[Survey], *, usual: bool) -> str:
    """From the file's columns of numbers. `usual` says that a point needs no proof, as it does beside semicolons."""
    columns = [survey.marks.get(source, {}) for survey in surveys]
    point, comma, maybe_point, maybe_comma = (
        next((column[sign] for column in columns if sign in column), None) for sign in (".", ",", ".?", ",?")
    )
    key = source.setting("decimal")
    if point and comma:
        earlier, later = sorted((point, comma), key=lambda cell: cell.line)
        other = f"but line {earlier.line} has {earlier.text!r} in column {earlier.column!r}"
        raise later.error(f"{other}. Use one decimal mark, and name it in {key}.")
    if comma:
        # Beside decimal commas, 1.234 is clear only in a column that has the like of 1.234,5.
        unclear = (each[".?"] for each in columns if ".?" in each and "." not in getattr(each.get(","), "text", ""))
        doubt = next(unclear, None)
    else:
        doubt = None if point else maybe_comma or (None if usual else maybe_point)
    if doubt:
        whole, fraction = doubt.text.replace(",", "").replace(".", ""), doubt.text.replace(",", ".")
        own, other_mark = (",", ".") if "," in doubt.text else (".", ",")
        advice = f"Set {key} to {own!r} for the first, or to {other_mark!r} for the second."
        raise doubt.error(f"which may mean {fraction} or {whole}. {advice}")
    return "," if comma else "."

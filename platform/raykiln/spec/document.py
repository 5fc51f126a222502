"""Read YAML into plain values, and remember what YAML forgets: each key's line, and a scalar's spelling and folder."""

import functools
import operator
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import yaml

from raykiln.errors import InputError, Problem

MAX_BYTES = 1 << 20
MAX_DEPTH = 32
MAX_VALUES = 100_000
"""Counted with aliases expanded, as is the next."""
MAX_CHARACTERS = 16 << 20

KeyPath = tuple[str, ...]

_MERGE_TAG = "tag:yaml.org,2002:merge"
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


class _Loader(yaml.composer.Composer, yaml.CSafeLoader):
    """LibYAML's parser, which allows a tab after a value, with PyYAML's composer, which survives deep nesting."""

    def __init__(self, raw: bytes) -> None:
        yaml.CSafeLoader.__init__(self, raw)
        yaml.composer.Composer.__init__(self)
        self._nodes = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self._nodes += 1
        if self._nodes > 2 * MAX_VALUES:  # Keys are nodes too.
            raise _TooMany
        return super().compose_node(parent, index)


class _TooMany(Exception):
    pass


@dataclass
class Document:
    """A job's settings before validation."""

    values: dict[str, Any]
    places: dict[str, str] = field(default_factory=dict)
    """Dotted key to where it was written. The empty key names the file."""
    implied: set[KeyPath] = field(default_factory=set)
    """The keys that nobody wrote, and that `imply` filled in."""

    def imply(self, values: Mapping[str, Any], path: KeyPath = ()) -> None:
        """Fill in the keys that are missing, from `values`."""
        own = self._section(path)
        for name, value in values.items():
            if name not in own:
                own[name] = value
                self.implied.add((*path, name))
            elif isinstance(value, dict) and isinstance(own[name], dict):
                self.imply(value, (*path, name))

    def mark_written(self, key: KeyPath) -> None:
        """For an override. The other keys of a section that was implied as a whole stay implied."""
        for path in (key[:length] for length in range(1, len(key))):
            if path in self.implied:
                self.implied.remove(path)
                self.implied.update((*path, name) for name in self._section(path))
        self.implied = {each for each in self.implied if each[: len(key)] != key}

    def written_keys(self, path: KeyPath = ()) -> Iterator[KeyPath]:
        """Those that were given a value, sections included."""
        for name, value in self._section(path).items():
            if value is not None and (key := (*path, name)) not in self.implied:
                yield key
                yield from self.written_keys(key) if isinstance(value, dict) else ()

    def _section(self, path: KeyPath) -> dict[str, Any]:
        return functools.reduce(operator.getitem, path, self.values)


def locate(error: InputError, places: Mapping[str, str]) -> InputError:
    """`error` with each problem placed at its key's line, or else at the nearest section that was written."""

    def placed(problem: Problem) -> Problem:
        if problem.place or not problem.key:
            return problem
        key = problem.key
        while key and key not in places:
            key = key.rpartition(".")[0]
        return replace(problem, place=places.get(key, ""))

    return InputError(*map(placed, error.problems))


def read_document(path: Path) -> Document:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except OSError as error:
        advice = "Give the path of a YAML job file; `raykiln init KIND` prints one."
        raise InputError(Problem(f"{error.strerror}. {advice}", place=str(path))) from None
    return parse_document(raw, str(path), path.absolute().parent)


def parse_document(raw: bytes, path: str, folder: Path) -> Document:
    """`path` names the file in messages, and relative paths start at `folder`."""
    if len(raw) > MAX_BYTES:
        raise InputError(Problem("a job file may hold 1 MiB at most. Is this a data file?", place=path))
    reader = YamlReader(path, folder)
    values = reader.read(raw)
    if not isinstance(values, dict):
        message = "a job file is a list of `key: value` lines. `raykiln init KIND` prints one."
        raise InputError(Problem(message, place=path))
    return Document(values, {"": path, **reader.places})


@dataclass
class YamlReader:
    """Builds values from YAML's node tree, as `yaml.safe_load` drops lines and hides duplicate keys."""

    source: str
    folder: Path
    numbered: bool = True
    places: dict[str, str] = field(default_factory=dict)
    _count: int = 0
    _characters: int = 0

    def read(self, text: str | bytes, key: str = "") -> Any:
        """LibYAML reads bytes as UTF-8, or as UTF-16 if they start with its byte-order mark."""
        try:
            raw = text.encode() if isinstance(text, str) else text
            node = _Loader(raw).get_single_node()
        except yaml.MarkedYAMLError as error:
            raise self._syntax_error(error, raw, key) from None
        except yaml.reader.ReaderError as error:
            # Only LibYAML's wording tells the two apart. UTF-32, or UTF-16 with no mark, shows as a zero.
            message = "this is not UTF-8, nor UTF-16 with a byte-order mark. Save the file as UTF-8."
            if error.reason.startswith("control") and error.character:
                message = f"holds the control character U+{error.character:04X}. Remove it."
            raise self._error(raw.count(b"\n", 0, error.position), key, message) from None
        except _TooMany:
            raise self._error(0, key, f"a job may hold {MAX_VALUES:,} values. Is this a data file?") from None
        except RecursionError:
            raise self._error(0, key, f"nests deeper than {MAX_DEPTH} levels. Flatten it.") from None
        except UnicodeError:
            raise self._error(0, key, "is not valid UTF-8. Check your terminal's encoding.") from None
        return None if node is None else self._value(node, key, depth=0)

    def _value(self, node: yaml.Node, key: str, depth: int) -> Any:
        self._count += 1
        if depth > MAX_DEPTH or self._count > MAX_VALUES:
            message = f"a job may nest {MAX_DEPTH} levels and hold {MAX_VALUES:,} values, aliases expanded."
            raise self._error(node.start_mark.line, "", message)
        self._characters += len(key) + (len(node.value) if isinstance(node, yaml.ScalarNode) else 0)
        if self._characters > MAX_CHARACTERS:
            raise self._error(node.start_mark.line, "", "a job may hold 16 MiB of text, aliases expanded.")
        if not node.tag.startswith("tag:yaml.org,2002:") or "python/" in node.tag:
            raise self._error(node.start_mark.line, key, "YAML tags are not read. Quote text that starts with !.")
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, key, depth)
        if isinstance(node, yaml.SequenceNode):
            items = []
            for index, item in enumerate(node.value):
                self.places[f"{key}.{index}"] = self._place(item.start_mark.line)
                items.append(self._value(item, f"{key}.{index}", depth + 1))
            return items
        assert isinstance(node, yaml.ScalarNode)
        return (written_text if node.style else read_scalar)(node.value, self.folder)

    def _mapping(self, node: yaml.MappingNode, prefix: str, depth: int) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for name_node, value_node in node.value:
            if name_node.tag == _MERGE_TAG:
                merged = self._value(value_node, prefix, depth + 1)
                for source in merged if isinstance(merged, list) else [merged]:
                    if not isinstance(source, dict):
                        raise self._error(name_node.start_mark.line, prefix, "<< needs a mapping to merge.")
                    values = {**source, **values}
        lines: dict[str, int] = {}
        for name_node, value_node in node.value:
            line = name_node.start_mark.line
            if not isinstance(name_node, yaml.ScalarNode):
                raise self._error(line, prefix, "a key must be a name. Quote text that starts with { or [.")
            if name_node.tag == _MERGE_TAG:
                continue
            name = name_node.value
            key = f"{prefix}.{name}" if prefix else name
            if name in lines:
                raise self._error(line, key, f"duplicate key, first set on line {lines[name] + 1}. Keep one.")
            lines[name] = line
            self.places[key] = self._place(line)
            values[name] = self._value(value_node, key, depth + 1)
        return values

    def _syntax_error(self, error: yaml.MarkedYAMLError, raw: bytes, key: str) -> InputError:
        """LibYAML has one type for all of these, so the advice follows from its wording and from the line."""
        text = raw.replace(b"\0", b"").decode(errors="ignore")  # Enough to find a tab in UTF-16 too.
        found = " ".join(filter(None, (error.context, error.problem)))
        advice = "Check the indentation, brackets and quotes."
        mark = error.problem_mark or error.context_mark
        if mark and "\t" in "".join(text.split("\n")[mark.line : mark.line + 1])[: mark.column + 1]:
            advice = "Indent with spaces, not tabs."
        elif ":\N{NO-BREAK SPACE}" in text:
            advice = "A colon is followed by a no-break space, as web pages leave them. Type a plain space."
        elif "alias" in found:
            advice = 'Quote a pattern that starts with *, as in "*.txt".'
        elif "escape" in found:
            advice = "Use single quotes around a backslash."
        elif "nesting depth" in found:
            advice = f"A job may nest {MAX_DEPTH} levels."
        elif "single document" in found:
            advice = "Keep one job in a file, or name several under `jobs:`."
        if error.context_mark and mark and error.context_mark.line != mark.line:
            found += f" (it starts on line {error.context_mark.line + 1})"
        return self._error(mark.line if mark else 0, key, f"not valid YAML: {found}. {advice}")

    def _place(self, line_index: int) -> str:
        return f"{self.source}:{line_index + 1}" if self.numbered else self.source

    def _error(self, line_index: int, key: str, message: str) -> InputError:
        return InputError(Problem(message, key, self._place(line_index)))

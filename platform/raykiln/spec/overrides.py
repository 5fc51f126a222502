"""Change a job's settings with `key=value` words, or with a mapping from Python."""

import copy
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from raykiln.errors import InputError, Problem
from raykiln.spec.document import Document, YamlReader, read_scalar
from raykiln.spec.tune import is_axis

Overrides = Sequence[str] | Mapping[str, Any]

PLACE = "override"


def override_pairs(overrides: Overrides) -> list[tuple[str, Any]]:
    if isinstance(overrides, Mapping):
        return [(key, copy.deepcopy(value)) for key, value in overrides.items()]
    return [parse_override(word) for word in ([overrides] if isinstance(overrides, str) else overrides)]


def with_spaces(overrides: Overrides) -> Overrides:
    """The overrides, with those whose value is a space moved into `tune.space`."""
    return {
        f"tune.space.{key.removeprefix('tune.space.')}" if isinstance(value, str) and is_axis(value) else key: value
        for key, value in override_pairs(overrides)
    }


def apply_overrides(document: Document, overrides: Overrides) -> None:
    for key, value in override_pairs(overrides):
        *sections, name = key.split(".")
        target = document.values
        for section in sections:
            # A switch such as `blockwise: true` gives way to the section that refines it.
            if not isinstance(target.get(section), dict):
                target[section] = {}
                document.places.setdefault(section, PLACE)
            target = target[section]
        target[name] = value
        document.mark_written(tuple(key.split(".")))
        kept = {old: place for old, place in document.places.items() if not old.startswith(f"{key}.")}
        document.places = {**kept, key: PLACE}


def parse_override(word: str) -> tuple[str, Any]:
    key, equals, text = word.partition("=")
    key, text = key.strip(), text.strip()
    if not equals or not all(key.split(".")):
        raise InputError(f"{word!r} is not an override. Write key=value, as in train.steps=100.")
    if not text:
        raise InputError(Problem(f"has no value. Give one, or write {key}=null for the default.", key, PLACE))
    # Only brackets and quotes start YAML, so that `*.txt`, `#1` and `a: b` stay text.
    if text[0] in "[{\"'":
        return key, YamlReader(PLACE, Path.cwd(), numbered=False).read(text, key)
    return key, read_scalar(text, Path.cwd())

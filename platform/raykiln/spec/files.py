"""Find the files and the models that a job's settings name."""

import contextlib
import glob
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar, get_args

from pydantic import BaseModel

from raykiln.errors import InputError, Problem
from raykiln.spec.document import KeyPath
from raykiln.spec.values import NamesFiles

Model = TypeVar("Model", bound=BaseModel)
Mark = TypeVar("Mark")

RELATIVE_PATHS = "Relative paths start at the job file, and in an override at the current folder."


@dataclass(frozen=True)
class NamesModel:
    """In a setting's `Annotated` type, it says that the setting names a trained model."""

    files: Callable[[str], list[Path]]
    """Of a folder on this machine: those that the model needs."""


def models_in(settings: BaseModel) -> dict[str, str]:
    """Where each model that the settings name is, by its dotted key."""
    return {key: location for key, location, _ in _models(settings, None, ())}


def _models(value: Any, mark: NamesModel | None, key: KeyPath) -> Iterator[tuple[str, str, NamesModel]]:
    if isinstance(value, BaseModel):
        for name, field in type(value).model_fields.items():
            mark = _mark([*field.metadata, field.annotation], NamesModel)
            yield from _models(getattr(value, name), mark, (*key, name))
    elif isinstance(value, dict | list):
        for index, each in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _models(each, mark, (*key, str(index)))
    elif mark and isinstance(value, str):
        yield ".".join(key), value, mark


@contextlib.contextmanager
def blaming(key: str, but: tuple[str, ...] = ()) -> Iterator[None]:
    """The input errors that the block raises are about this key, unless they name one in the sections `but`."""
    try:
        yield
    except InputError as error:
        raise InputError(
            *(each if each.key.startswith(but) else replace(each, key=key) for each in error.problems)
        ) from None


def files_of(settings: BaseModel, known: Mapping[str, list[Path]] | None = None) -> dict[str, list[Path]]:
    """The files of each path or pattern in the settings that has any, unless they are `known`."""
    found = dict(known or {})
    for key, location, mark in _models(settings, None, ()):
        if os.path.isabs(location) and location not in found:
            with blaming(key):
                found[location] = mark.files(location)

    def note(text: str, form: NamesFiles) -> str:
        if text not in found and (files := _matches(text if form is NamesFiles.PATTERN else glob.escape(text))):
            found[text] = files
        return text

    map_paths(settings, note)
    return {text: files for text, files in found.items() if files}


def map_paths(settings: Model, change: Callable[[str, NamesFiles], str]) -> Model:
    """A copy with `change(text, its form)` in place of each full path of a `NamesFiles` setting."""

    def mapped(value: Any, form: NamesFiles | None) -> Any:
        if isinstance(value, BaseModel):
            return map_paths(value, change)
        if isinstance(value, dict):
            return {name: mapped(each, form) for name, each in value.items()}
        if isinstance(value, list):
            return [mapped(each, form) for each in value]
        return change(value, form) if form and isinstance(value, str) and os.path.isabs(value) else value

    changes = {}
    for name, field in type(settings).model_fields.items():
        value = getattr(settings, name)
        if (new := mapped(value, _mark([*field.metadata, field.annotation], NamesFiles))) != value:
            changes[name] = new
    return settings.model_copy(update=changes) if changes else settings


def _mark(parts: Sequence[Any], sort: type[Mark]) -> Mark | None:
    marks = (part if isinstance(part, sort) else _mark(get_args(part), sort) for part in parts)
    return next(filter(None, marks), None)


def match_files(patterns: Sequence[str], key: str) -> list[Path]:
    """The files of each pattern in sorted order, each once. A folder stands for all that is under it."""
    found: dict[str, Path] = {}
    for index, pattern in enumerate(patterns):
        if not (files := _matches(pattern)):
            raise InputError(Problem(_no_match(pattern), f"{key}.{index}" if len(patterns) > 1 else key))
        for path in files:
            if not os.access(path, os.R_OK):
                raise InputError.at(key, f"{path} is not readable. Change its permissions, or leave it out.")
            found.setdefault(os.path.realpath(path), path)
    return list(found.values())


def _matches(pattern: str) -> list[Path]:
    paths = []
    for match in glob.glob(pattern, recursive=True):
        under = os.path.isdir(match) and not glob.has_magic(pattern.replace("[[]", ""))
        paths += glob.glob(f"{glob.escape(match)}/**", recursive=True) if under else [match]
    return [Path(path) for path in sorted(paths) if os.path.isfile(path)]


def _no_match(pattern: str) -> str:
    folder = next(parent for parent in Path(os.path.abspath(pattern)).parents if os.path.isdir(parent))
    names = sorted(os.path.basename(path) for path in glob.glob(f"{glob.escape(str(folder))}/*"))
    holds = ", ".join(names[:5]) + (", ..." if len(names) > 5 else "") or "nothing"
    return f"{pattern} matches no file; {folder} holds {holds}. {RELATIVE_PATHS}"

"""Find the files that a job's settings name."""

import glob
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar, get_args

from pydantic import BaseModel

from raykiln.errors import InputError, Problem
from raykiln.spec.values import NamesFiles

Model = TypeVar("Model", bound=BaseModel)

RELATIVE_PATHS = "Relative paths start at the job file, and in an override at the current folder."


def files_of(settings: BaseModel, known: Mapping[str, list[Path]] | None = None) -> dict[str, list[Path]]:
    """The files of each path or pattern in the settings that has any, unless they are `known`."""
    found = dict(known or {})

    def note(text: str, form: NamesFiles) -> str:
        if text not in found and (files := _matches(text if form is NamesFiles.PATTERN else glob.escape(text))):
            found[text] = files
        return text

    map_paths(settings, note)
    return found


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
        if (new := mapped(value, _form([*field.metadata, field.annotation]))) != value:
            changes[name] = new
    return settings.model_copy(update=changes) if changes else settings


def _form(parts: Sequence[Any]) -> NamesFiles | None:
    forms = (part if isinstance(part, NamesFiles) else _form(get_args(part)) for part in parts)
    return next(filter(None, forms), None)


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

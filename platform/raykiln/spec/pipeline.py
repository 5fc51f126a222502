"""Cut a file of several named jobs into a document for each, with the shared keys and the overrides in it."""

import copy
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from raykiln.errors import InputError, Problem, nearest, suggest
from raykiln.spec.document import Document, locate
from raykiln.spec.overrides import PLACE, Overrides, apply_overrides, override_pairs
from raykiln.spec.values import as_text

JOBS = "jobs"
NAME_TAG = "pipeline"

_JOB_NAME = re.compile(r"[^\W\d][\w-]{0,99}")


def is_pipeline(document: Document) -> bool:
    """A plug-in kind may have a number of that name."""
    return JOBS in document.values and ("kind" not in document.values or isinstance(document.values[JOBS], dict | list))


@dataclass(frozen=True)
class Split:
    name: str
    jobs: dict[str, Document]


def split_pipeline(document: Document, overrides: Overrides, keys_of: Callable[[object], Collection[str]]) -> Split:
    """A shared key goes to each job whose kind has it. `keys_of` gives the dotted keys of a kind, by its name."""
    own = _jobs_of(document)
    shared = {key: value for key, value in document.values.items() if key not in (JOBS, "name")}
    changes = [(key.removeprefix(f"{JOBS}."), value) for key, value in override_pairs(overrides)]
    name = str(as_text(dict(changes).get("name") or document.values.get("name") or "pipeline"))
    for_all = [key for key, _ in changes if key != "name" and key.partition(".")[0] not in own]
    jobs, keys = {}, {}
    for job, values in own.items():
        place = document.places.get(f"{JOBS}.{job}", "")
        mine = [
            (key.removeprefix(f"{job}."), key, value)
            for key, value in changes
            if key in for_all or key.startswith(f"{job}.")
        ]
        kind = {short: value for short, _, value in mine}.get("kind") or values.get("kind") or shared.get("kind")
        try:
            keys[job] = known = keys_of(kind)
        except InputError as error:
            place = document.places.get(f"{JOBS}.{job}.kind") or document.places.get("kind", place)
            raise InputError(*(Problem(each.message, f"{job}.kind", place) for each in error.problems)) from None
        merged = _merged({"name": job, "tags": {NAME_TAG: name}}, _merged(_known_part(shared, known), values))
        jobs[job] = Document(copy.deepcopy(merged), _places_of(job, document.places))
        for short, key, value in mine:
            if key not in for_all:
                _require_unambiguous(job, short, known)
            if key not in for_all or _is_known(short, known):
                apply_overrides(jobs[job], {short: value})
    every = {key for known in keys.values() for key in known}
    problems = [Problem(_unused(key, every, ()), key) for key in _unknown_keys(shared, every)]
    problems += [Problem(_unused(key, every, own), key, PLACE) for key in for_all if not _is_known(key, every)]
    problems += [
        Problem(f"is a job. Name one of its keys, as in {key}.seed=1.", key, PLACE) for key, _ in changes if key in own
    ]
    if problems:
        raise locate(InputError(*problems), document.places)
    return Split(name, jobs)


def _jobs_of(document: Document) -> dict[str, dict[str, Any]]:
    jobs, problems = document.values[JOBS], []
    if not (isinstance(jobs, dict) and jobs):
        problems.append(Problem("expected jobs under their names, as in `pretrain: {kind: llm.pretrain, ...}`.", JOBS))
    for name, values in () if problems else jobs.items():
        if not (isinstance(name, str) and _JOB_NAME.fullmatch(name)):
            message = "a job's name starts with a letter, and has up to 100 letters, digits, _ and -. Rename it."
            problems.append(Problem(message, f"{JOBS}.{name}"))
        elif not isinstance(values, dict):
            problems.append(Problem("expected a job's `key: value` lines, indented under its name.", f"{JOBS}.{name}"))
    if problems:
        raise locate(InputError(*problems), document.places)
    return dict(jobs)


def _places_of(job: str, places: Mapping[str, str]) -> dict[str, str]:
    shared = {key: place for key, place in places.items() if key.partition(".")[0] not in (JOBS, "name")}
    prefix = f"{JOBS}.{job}."
    return shared | {key.removeprefix(prefix): place for key, place in places.items() if key.startswith(prefix)}


def _merged(under: Mapping[str, Any], over: Mapping[str, Any]) -> dict[str, Any]:
    """Sections are merged key by key. Any other value, a list or `null` too, replaces the one under it."""
    sections = (key for key in over if isinstance(over[key], dict) and isinstance(under.get(key), dict))
    return {**under, **over, **{key: _merged(under[key], over[key]) for key in sections}}


def _has_keys(section: str, known: Collection[str]) -> bool:
    return any(key.startswith(f"{section}.") for key in known)


def _is_known(key: str, known: Collection[str]) -> bool:
    """Under a setting such as `tags`, the names are the user's."""
    section = key.rpartition(".")[0]
    return key in known or (bool(section) and not _has_keys(section, known) and _is_known(section, known))


def _known_part(values: Mapping[str, Any], known: Collection[str], prefix: str = "") -> dict[str, Any]:
    part: dict[str, Any] = {}
    for name, value in values.items():
        if isinstance(value, dict) and value and _has_keys(prefix + name, known):
            part |= {name: inner} if (inner := _known_part(value, known, f"{prefix}{name}.")) else {}
        elif prefix + name in known and "." not in name:
            part[name] = value
    return part


def _unknown_keys(values: Mapping[str, Any], known: Collection[str], prefix: str = "") -> Iterator[str]:
    for name, value in values.items():
        if prefix + name not in known or "." in name:
            yield prefix + name
        elif isinstance(value, dict) and _has_keys(prefix + name, known):
            yield from _unknown_keys(value, known, f"{prefix}{name}.")


def _unused(key: str, known: Collection[str], jobs: Collection[str]) -> str:
    first, _, rest = key.partition(".")
    if key in known:
        return f"unknown key. A job file nests its keys, as in `{first}: {{{rest}: ...}}`."
    if jobs and rest and first not in known:
        return f"the pipeline has no job {first!r}. {suggest(first, jobs)}"
    advice = f"Did you mean {near}?" if (near := nearest(key, known)) else f"If it is a job, indent it under `{JOBS}:`."
    return f"no job of the pipeline has this key. {advice}"


def _require_unambiguous(job: str, key: str, known: Collection[str]) -> None:
    """For a job with the name of a section, such as `train`."""
    if f"{job}.{key}" in known and not _is_known(key, known):
        raise InputError(Problem(f"{job} is a job's name here. Write {job}.{job}.{key}.", f"{job}.{key}", PLACE))

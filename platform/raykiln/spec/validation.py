"""Hold a job to its types: with messages that name the key and the fix, or with a JSON Schema in an editor."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from raykiln.errors import InputError, Problem, UnknownKey, nearest, suggest
from raykiln.spec.document import Document, locate
from raykiln.spec.job import Job
from raykiln.spec.pipeline import JOBS
from raykiln.spec.values import as_text

AnyJob = TypeVar("AnyJob", bound=Job)
AnySettings = TypeVar("AnySettings", bound=BaseModel)

_MOST_PROBLEMS = 20
_EXPECTED = {
    "int": "a whole number",
    "float": "a number",
    "finite": "a finite number",
    "bool": "true or false",
    "string": "text",
    "list": "a list",
    "tuple": "a list",
    "dict": "a section of `key: value` lines",
    "model": "a section of `key: value` lines",
}
_DIALECT = "https://json-schema.org/draft/2020-12/schema"


def validate(document: Document, job_type: type[AnyJob]) -> AnyJob:
    return validate_settings(document, job_type).remember_written(document.written_keys())


def validate_settings(document: Document, job_type: type[AnySettings]) -> AnySettings:
    try:
        return job_type.model_validate(document.values)
    except InputError as error:
        raise locate(error, document.places) from None
    except ValidationError as error:
        # A key that takes several types has one finding for each.
        findings: dict[str, list[ErrorDetails]] = {}
        for finding in error.errors():
            findings.setdefault(_key_of(finding, document.values), []).append(finding)
        sections = {key[:index] for key in findings for index, letter in enumerate(key) if letter == "."}
        keys = [key for key in findings if key not in sections]
        problems = [_problem(key, findings[key], job_type) for key in keys[:_MOST_PROBLEMS]]
        if more := keys[_MOST_PROBLEMS:]:
            problems.append(Problem(f"The job has {len(more):,} more mistakes. Is this a job file?"))
        raise locate(InputError(*problems), document.places) from None


def _key_of(finding: ErrorDetails, values: Any) -> str:
    """The finding's location, without the names of types that pydantic puts between the keys."""
    parts = []
    for index, part in enumerate(finding["loc"]):
        in_list = isinstance(values, list) and isinstance(part, int) and part < len(values)
        if in_list or (isinstance(values, dict) and part in values):
            values = values[part]
            parts.append(str(part))
        elif finding["type"] == "missing" and index == len(finding["loc"]) - 1 and isinstance(part, str):
            parts.append(part)
    return ".".join(parts)


def _problem(key: str, findings: list[ErrorDetails], job_type: type[BaseModel]) -> Problem:
    if findings[0]["type"] == "extra_forbidden":
        return UnknownKey(f"unknown key. {_nearest_key(key, job_type)}", key)
    return Problem(_describe(findings), key)


def _describe(findings: list[ErrorDetails]) -> str:
    first = findings[0]
    if first["type"] == "missing" and isinstance(first["loc"][-1], str):
        return "is required. Add it; `raykiln init KIND` prints an example."
    value = first["input"]
    own = [str(each["ctx"]["error"]) for each in findings if each["type"] == "value_error"]
    if own and not any(each["type"].startswith(("greater", "less")) for each in findings):
        return own[0]
    expected = dict.fromkeys(_expectation(each) for each in findings if each["type"] != "value_error")
    message = f"expected {' or '.join(expected)}, got {_spell(value)}."
    choices = [word for each in findings if each["type"] == "literal_error" for word in _choices(each)]
    if isinstance(value, str) and (near := nearest(value, choices)):
        return f"{message} Did you mean {near}?"
    if isinstance(value, str) and re.fullmatch(r"\d[\d., ]*[kKM]?", value):
        return f"{message} Write numbers like 50_000, 0.05 or 3e-4."
    return message


def _choices(finding: ErrorDetails) -> list[str]:
    return re.findall(r"'([^']*)'", finding["ctx"]["expected"])


def _expectation(finding: ErrorDetails) -> str:
    kind, limits = finding["type"], finding.get("ctx", {})
    if kind == "literal_error":
        return str(limits["expected"]).replace("'", "")
    for name, words in (("ge", "at least"), ("gt", "more than"), ("le", "at most"), ("lt", "less than")):
        if name in limits:
            return f"{words} {limits[name]:g}"
    unit = "characters" if isinstance(finding["input"], str) else "items"
    if "min_length" in limits:
        return f"{limits['min_length']} or more {unit}"
    if "max_length" in limits:
        return f"at most {limits['max_length']} {unit}"
    if kind == "missing":
        return "a longer list"
    return _EXPECTED.get(kind.partition("_")[0], finding["msg"].removeprefix("Input should be "))


def _spell(value: Any) -> str:
    scalar = isinstance(value, int | float)
    text = str(as_text(value)) if scalar else json.dumps(value, ensure_ascii=False, default=str)
    return text if len(text) <= 60 else f"{text[:57]}..."


def _nearest_key(key: str, job_type: type[BaseModel]) -> str:
    keys = list(setting_keys(job_type))
    if key in keys:
        section, _, name = key.partition(".")
        return f"A job file nests its keys, as in `{section}: {{{name}: ...}}`."
    section, _, name = key.rpartition(".")
    if ":" in name or "=" in name:
        return "Write `key: value`, with a colon and a space."
    siblings = [known.rpartition(".")[2] for known in keys if known.rpartition(".")[0] == section]
    elsewhere = [known for known in keys if known.rpartition(".")[2] == name]
    return f"Did you mean {' or '.join(elsewhere)}?" if elsewhere else suggest(name, siblings)


def setting_keys(model: type[BaseModel], prefix: str = "") -> Iterator[str]:
    """Every dotted key that `model` takes, sections included."""
    for name, info in model.model_fields.items():
        yield f"{prefix}{name}"
        for choice in (info.annotation, *get_args(info.annotation)):
            if isinstance(choice, type) and issubclass(choice, BaseModel):
                yield from setting_keys(choice, f"{prefix}{name}.")


def job_schema(job_types: Mapping[str, type[Job]]) -> dict[str, Any]:
    """One schema for the given kinds. With several, the value of `kind` selects among them."""
    if len(job_types) == 1:
        [(name, job_type)] = job_types.items()
        return {"$schema": _DIALECT, **_kind_schema(name, job_type, "#/$defs/{model}")}
    return {
        "$schema": _DIALECT,
        "type": "object",
        "anyOf": [{"required": ["kind"]}, {"required": [JOBS]}],
        "properties": {"kind": {"enum": list(job_types)}},
        "allOf": [
            # A pipeline's jobs are whole only with its shared keys, so no kind's schema holds for them as written.
            {
                "if": {"properties": {"kind": {"const": name}, JOBS: {"not": {"type": "object"}}}},
                "then": {"$ref": f"#/$defs/{name}"},
            }
            for name in job_types
        ],
        "$defs": {
            name: _kind_schema(name, job_type, f"#/$defs/{name}/$defs/{{model}}")
            for name, job_type in job_types.items()
        },
    }


def _kind_schema(name: str, job_type: type[Job], references: str) -> dict[str, Any]:
    schema = job_type.model_json_schema(ref_template=references)
    schema["properties"]["kind"]["const"] = name
    return schema

"""Write docs/job-keys.md from the settings classes. Run it as `make job-keys`."""

import functools
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args, get_origin

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from raykiln.plugins.interface import Kind, find_kind, installed_kinds
from raykiln.spec.job import Job

PAGE = Path(__file__).with_name("job-keys.md")

_INTRODUCTION = """\
# Job keys

<!-- `make job-keys` writes this page. To change a row, edit the field or its docstring in the settings class. -->

Every key that a [job file](job-files.md) takes. A dot stands for nesting, so the override `resources.workers=2` is this
in a file:

```yaml
resources:
  workers: 2
```

A job takes the keys of [every kind](#every-kind), and those in its own kind's table.

- Some defaults follow from other keys, as under a preset or another optimiser. `raykiln check JOB --json` prints the
  values that a job ends up with. An empty default means no value.
- A key that is required inside an optional section is needed only if you write that section.
- `NAME` stands for a name of your choice.
"""
_PLAIN_TYPES = {"string": "text", "integer": "integer", "number": "number", "boolean": "boolean"}
_BOUNDS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}

Schema = dict[str, Any]


@dataclass(frozen=True)
class Row:
    key: str
    type: str
    default: str
    meaning: str

    def __str__(self) -> str:
        cells = (f"`{self.key}`", self.type, self.default, " ".join(self.meaning.split()).replace("<", "&lt;"))
        return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"


def rows_of(section: type[BaseModel], prefix: str = "", defaults: object = None) -> Iterator[Row]:
    """`defaults` is the section as its parent gives it, which may differ from the class's own defaults."""
    for name, field in section.model_fields.items():
        key, schema = f"{prefix}{name}", _schema_of(section)["properties"][name]
        inner = list(_sections_in(field.annotation, f"{key}."))
        if isinstance(defaults, section):
            default = getattr(defaults, name)
        else:
            default = ... if field.is_required() else field.get_default(call_default_factory=True, validated_data={})
        # A plain section is only a heading for its keys.
        if not (inner and "$ref" in schema):
            yield Row(key, _type_of(schema), _default_of(default), field.description or "")
        for inner_prefix, each in inner:
            yield from rows_of(each, inner_prefix, default)


@functools.cache
def _schema_of(section: type[BaseModel]) -> Schema:
    return section.model_json_schema()


def _sections_in(annotation: Any, prefix: str) -> Iterator[tuple[str, type[BaseModel]]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield prefix, annotation
    for part in get_args(annotation):
        yield from _sections_in(part, f"{prefix}NAME." if get_origin(annotation) is dict else prefix)


def _type_of(schema: Schema) -> str:
    choices = [each for each in schema.get("anyOf", [schema]) if each.get("type") != "null"]
    if [each.get("type") for each in choices] == ["string", "number", "array"]:  # `OneOrMany`
        return "one value or a list"
    if [each.get("type") for each in choices][:3] == ["string", "number", "boolean"]:  # `Text`
        return "text"
    words = list(dict.fromkeys(word for each in choices for word in _words_for(each)))
    return " or ".join(filter(None, [", ".join(words[:-1]), words[-1]]))


def _words_for(schema: Schema) -> list[str]:
    if "const" in schema or "enum" in schema:
        return [_code(each) for each in schema.get("enum") or [schema["const"]]]
    if "anyOf" in schema:
        return [_type_of(schema)]
    if "$ref" in schema:
        return ["any value" if schema["$ref"].endswith("/JsonValue") else "section"]
    if schema["type"] == "object":
        return ["mapping"]
    if schema["type"] == "array":
        return [f"list of {len(schema['prefixItems'])}" if "prefixItems" in schema else "list"]
    bounds = [f"{sign} {schema[name]:,}" for name, sign in _BOUNDS.items() if name in schema]
    return [f"{_PLAIN_TYPES[schema['type']]} {' and '.join(bounds)}".strip()]


def _default_of(value: Any) -> str:
    if value is ...:
        return "required"
    if isinstance(value, BaseModel):
        return "as below"
    return "" if (plain := to_jsonable_python(value)) in (None, [], {}, "") else _code(plain)


def _code(value: Any) -> str:
    bare = isinstance(value, str) and value.isprintable() and value == value.strip()
    return f"`{value if bare else json.dumps(value)}`"


def built_in_kinds() -> list[Kind]:
    entries = installed_kinds().items()
    return [find_kind(name)[0] for name, entry in entries if entry.dist and entry.dist.name == "raykiln"]


def _table(rows: list[Row]) -> str:
    return "\n".join(["| Key | Type or choices | Default | Meaning |", "|---|---|---|---|", *map(str, rows)])


def _page_of(kind: Kind) -> str:
    title = f"# {kind.name}\n"
    return next(each.name for each in PAGE.parent.glob("*.md") if each.read_text(encoding="utf-8").startswith(title))


def page() -> str:
    common, kinds = list(rows_of(Job)), built_in_kinds()
    contents = " · ".join(f"[{kind.name}](#{kind.name.replace('.', '')})" for kind in kinds)
    parts = [_INTRODUCTION.rstrip(), contents, "## Every kind", _table(common)]
    for kind in kinds:
        own = [row for row in rows_of(kind.job) if row not in common]
        parts += [f"## {kind.name}", f"{kind.summary} [Its page]({_page_of(kind)}) has examples.", _table(own)]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")

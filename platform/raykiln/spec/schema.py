"""JSON Schema of job files, for editors."""

from collections.abc import Mapping
from typing import Any

from raykiln.spec.job import Job

_DIALECT = "https://json-schema.org/draft/2020-12/schema"


def job_schema(job_types: Mapping[str, type[Job]]) -> dict[str, Any]:
    """One schema for the given kinds. With several, the value of `kind` selects among them."""
    if len(job_types) == 1:
        [(name, job_type)] = job_types.items()
        return {"$schema": _DIALECT, **_kind_schema(name, job_type, "#/$defs/{model}")}
    return {
        "$schema": _DIALECT,
        "type": "object",
        "required": ["kind"],
        "properties": {"kind": {"enum": list(job_types)}},
        "allOf": [
            {"if": {"properties": {"kind": {"const": name}}}, "then": {"$ref": f"#/$defs/{name}"}} for name in job_types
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

"""What can run."""

from typing import Any

from raykiln.plugins.interface import Kind, find_kind, installed_kinds
from raykiln.spec.validation import job_schema


def list_kinds() -> list[Kind]:
    return [find_kind(name)[0] for name in installed_kinds()]


def init(kind: str) -> str:
    """A commented job file of this kind."""
    return find_kind(kind)[0].template


def schema(kind: str | None = None) -> dict[str, Any]:
    """The JSON Schema of one kind's job files, or of all."""
    return job_schema({each.name: each.job for each in ([find_kind(kind)[0]] if kind else list_kinds())})

"""`example:NAME` in a job's files names a small file that comes with Raykiln, so that a template runs as it is."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator

from raykiln.errors import suggest
from raykiln.spec.values import Patterns, as_list

EXAMPLES = Path(__file__).parents[1] / "examples"
_PREFIX = "example:"


def _located(pattern: Any) -> Any:
    if not (isinstance(pattern, str) and pattern.startswith(_PREFIX)):
        return pattern
    name, names = pattern.removeprefix(_PREFIX), sorted(each.name for each in EXAMPLES.iterdir())
    if name not in names:
        raise ValueError(f"there is no example {name!r}. {suggest(name, names)}")
    return str(EXAMPLES / name)


def _with_examples(value: Any) -> Any:
    return [_located(each) for each in patterns] if isinstance(patterns := as_list(value), list) else value


Files = Annotated[Patterns, BeforeValidator(_with_examples, json_schema_input_type=str | list[str])]

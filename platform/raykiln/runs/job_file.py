"""A job as the text of a job file."""

import json
from pathlib import Path
from typing import Any

import yaml

from raykiln.spec.document import parse_document
from raykiln.spec.job import Job, flatten
from raykiln.spec.secrets import shareable


class _JobDumper(yaml.SafeDumper):
    """Quotes all text, as PyYAML would leave bare a name such as 1e3, which a job file reads as a number."""

    def represent_data(self, data: Any) -> yaml.Node:
        if isinstance(data, dict):
            pairs = [(self.represent_str(key), self.represent_data(value)) for key, value in data.items()]
            return yaml.MappingNode("tag:yaml.org,2002:map", pairs, flow_style=False)
        if isinstance(data, str):
            return self.represent_scalar("tag:yaml.org,2002:str", str(data), style='"')
        return super().represent_data(data)


def _as_yaml(values: dict[str, Any]) -> str:
    return yaml.dump(values, Dumper=_JobDumper, allow_unicode=True, width=1 << 20)


def shareable_text(raw: bytes) -> str:
    """A job file for others to see: of the variables it has only the names."""
    # Through JSON, as the numbers of a document are of classes that remember how they were written.
    values = json.loads(json.dumps(parse_document(raw, "job.yaml", Path.cwd()).values))
    shown = shareable(values)
    return raw.decode(errors="replace") if shown == values else _as_yaml(shown)


def job_text(job: Job) -> str:
    """Defaults that depend on other keys are only comments, so that they follow when those keys are changed."""
    stored = job.stored_values()
    text, kept = _as_yaml(stored), dict(flatten(stored))
    implied = {key: value for key, value in flatten(job.values()) if key not in kept and value is not None}
    if job.tune or not implied:
        return text
    lines = [f"#   {json.dumps(key)[1:-1]}: {json.dumps(value)}\n" for key, value in implied.items()]
    return "".join([text, "# Left to their defaults, which may follow from the keys above:\n", *lines])

"""The jobs that a kind runs as its costly baselines."""

import copy
from collections.abc import Iterator, Mapping
from dataclasses import replace

from raykiln.checks.job import LoadedJob, load_document
from raykiln.errors import InputError
from raykiln.plugins.interface import Kind, load_kind
from raykiln.spec.document import Document
from raykiln.spec.job import Job
from raykiln.spec.validation import validate

KINDS_FILE = "baseline-kinds.json"
"""In a run's `control`: the import path of each baseline's kind, as a shipped package has no entry points."""
_INHERITED = ("kind", "seed", "resources", "priority", "experiment", "tags", "env", "retries", "hang_timeout")
_MOST_LEVELS = 3


def baselines_of(kind: Kind, job: Job, entries: Mapping[str, str] | None = None) -> dict[str, LoadedJob]:
    """Each takes its parent's kind, seed and way of running, unless it has its own. `entries` is a `KINDS_FILE`."""
    found = {}
    for name, values in kind.baselines(job).items():
        inherited = {key: value for key, value in job.values().items() if key in _INHERITED}
        document = Document(copy.deepcopy({**inherited, "name": f"{job.name[:150]}-{name}", **values, "tune": None}))
        try:
            if entry := (entries or {}).get(document.values["kind"]):
                found[name] = LoadedJob(validate(document, (own := load_kind(entry)).job), own, entry, {})
            else:
                found[name] = load_document(document)
        except InputError as error:
            problems = (replace(each, message=f"in the baseline {name}, {each.message}") for each in error.problems)
            raise InputError(*problems) from None
    return found


def all_baselines(kind: Kind, job: Job, level: int = 0) -> Iterator[LoadedJob]:
    """With their own baselines."""
    for name, each in baselines_of(kind, job).items():
        if level == _MOST_LEVELS:
            advice = "Have the kind turn baselines off in their jobs."
            raise InputError.at("kind", f"the baseline {name} has baselines of its own, without end. {advice}")
        yield each
        yield from all_baselines(each.kind, each.job, level + 1)

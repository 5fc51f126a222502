"""Which settings may differ when a job goes on from a checkpoint."""

import contextlib
from collections.abc import Iterable
from typing import Any

from raykiln.checks.job import load_document
from raykiln.errors import InputError
from raykiln.runs.folder import RunFolder
from raykiln.spec.job import Job, flatten

_LABELS = ("name", "experiment")


def changed_keys(before: Job, after: Job, allowed: Iterable[str]) -> dict[str, tuple[Any, Any]]:
    """The keys outside `allowed` that differ, each with both of its values."""
    old, new, prefixes = (
        dict(flatten(before.values())),
        dict(flatten(after.values())),
        tuple(f"{each}." for each in allowed),
    )
    return {
        key: (old.get(key), new.get(key))
        for key in old | new
        if old.get(key) != new.get(key) and not f"{key}.".startswith(prefixes)
    }


def lower_rates(folder: RunFolder) -> list[str]:
    """Overrides for a run that diverged: a tenth of each learning rate, and no more than its default."""
    with contextlib.suppress(InputError):
        job = load_document(folder.job_document()).job
        rates = {key: value for key, value in flatten(job.values()) if f".{key}".endswith(".lr") and not job.tune}
        usual = dict(flatten(load_document(folder.job_document(), dict.fromkeys(rates)).job.values()))
        numbers = {key: (value, usual[key]) for key, value in rates.items() if isinstance(value, float)}
        return [
            f"{key}={min(value / 10, default) if isinstance(default, float) else value / 10:.3g}"
            for key, (value, default) in numbers.items()
        ]
    return []


def unforkable_keys(before: Job, after: Job) -> dict[str, tuple[Any, Any]]:
    if after.FORKABLE is None:
        return {}
    return changed_keys(before, after, (*_LABELS, *after.RESUMABLE, *after.FORKABLE))

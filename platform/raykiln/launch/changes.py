"""Which settings may differ when a job goes on from a checkpoint."""

from collections.abc import Iterable
from typing import Any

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


def unforkable_keys(before: Job, after: Job) -> dict[str, tuple[Any, Any]]:
    if after.FORKABLE is None:
        return {}
    return changed_keys(before, after, (*_LABELS, *after.RESUMABLE, *after.FORKABLE))

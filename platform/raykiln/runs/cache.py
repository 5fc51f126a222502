"""Folders that are costly to make and are shared between runs."""

import fcntl
import secrets
import tempfile
from collections.abc import Callable
from pathlib import Path

from raykiln.runs.store import Store, naming_refusals


def cached(cache: Store, key: str, build: Callable[[Store], None]) -> Store:
    """The folder of `key`, which `build` fills if it is missing. A half-made one is never returned.

    `build` always gets a folder on this machine.
    """
    if cache.remote:
        return _cached_in_bucket(cache, key, build)
    if not cache.exists(key):
        partial = f".{key}.partial"
        with naming_refusals(cache.root):
            cache.root.mkdir(parents=True, exist_ok=True)
            # The kernel frees this lock when its holder dies, so a killed job holds up no other.
            with cache.path(f".{key}.lock").open("w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                if not cache.exists(key):
                    cache.remove(partial)
                    try:
                        build(cache / partial)
                        cache.path(partial).rename(cache.path(key))
                    finally:
                        cache.remove(partial)
    return cache / key


def _cached_in_bucket(cache: Store, key: str, build: Callable[[Store], None]) -> Store:
    """A bucket has neither locks nor renames. Each builder uploads a copy, and the first to point at its own wins."""
    if (name := cache.read_json(f"{key}.json")) is None:
        name = f"{key}-{secrets.token_hex(4)}"
        with tempfile.TemporaryDirectory(prefix="raykiln-cache-") as scratch, naming_refusals(Path(scratch)):
            build(local := Store(Path(scratch, key)))
            (cache / name).copy_from(local)
        try:
            cache.write_json(f"{key}.json", name, exclusive=True)
        except FileExistsError:
            cache.remove(name)
            name = cache.read_json(f"{key}.json")
    return cache / name

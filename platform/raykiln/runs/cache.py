"""Folders that are costly to make and are shared between runs."""

import fcntl
from collections.abc import Callable

from raykiln.runs.store import Store


def cached(cache: Store, key: str, build: Callable[[Store], None]) -> Store:
    """The folder `key`, which `build` fills if it is missing. A half-made one is never seen under that name."""
    if not cache.exists(key):
        cache.root.mkdir(parents=True, exist_ok=True)
        # The kernel frees this lock when its holder dies, so a killed job holds up no other.
        with cache.path(f".{key}.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not cache.exists(key):
                partial = f".{key}.partial"
                cache.remove(partial)
                try:
                    build(cache / partial)
                    cache.path(partial).rename(cache.path(key))
                finally:
                    cache.remove(partial)
    return cache / key

"""Folders that are costly to make and are shared between runs."""

import contextlib
import logging
import secrets
import tempfile
from collections.abc import Callable
from pathlib import Path

from raykiln.storage.store import Store, naming_refusals

logger = logging.getLogger(__name__)

VERSIONS_FILE = ".versions.json"
"""An entry counts only with this in it."""


def cached(cache: Store, key: str, build: Callable[[Store], None]) -> Store:
    """The folder of `key`, which `build` fills if it is missing or damaged. A half-made one is never returned.

    `build` always gets a folder on this machine.
    """
    mark_used(cache, key)
    if cache.remote:
        return _cached_in_bucket(cache, key, build)
    if not _is_whole(cache / key):
        with naming_refusals(cache.root), cache.lock(f".{key}.lock"):
            if not _is_whole(cache / key):
                if cache.exists(key):
                    logger.info("Making %s anew, as its checksums do not match.", cache / key)
                cache.remove(partial := f".{key}.partial")
                try:
                    build(cache / partial)
                    _seal(cache / partial)
                    cache.remove(key)
                    cache.path(partial).rename(cache.path(key))
                finally:
                    cache.remove(partial)
    return cache / key


def mark_used(cache: Store, key: str) -> None:
    """Call it before the first look at the entry: `gc` spares one that was used since a live run began."""
    with contextlib.suppress(OSError):  # A cache that takes no writes can still be read.
        cache.write(use_mark(key), b"", durable=False)


def use_mark(key: str) -> str:
    return f".{key}.used"


def _cached_in_bucket(cache: Store, key: str, build: Callable[[Store], None]) -> Store:
    """A bucket has neither locks nor renames. Each builder uploads a copy, and the first to point at its own wins."""
    pointer = f"{key}.json"
    if (name := cache.read_note(pointer, str)) and _is_whole(cache / name):
        return cache / name
    if cache.exists(pointer) and cache.read_note(pointer, str) == name:
        cache.remove(pointer)
    name = f"{key}-{secrets.token_hex(4)}"
    with tempfile.TemporaryDirectory(prefix="raykiln-cache-") as scratch, naming_refusals(Path(scratch)):
        build(local := Store(Path(scratch, key)))
        (cache / name).copy_from(local)
    _seal(cache / name)
    try:
        cache.write_json(pointer, name, exclusive=True)
    except FileExistsError:
        cache.remove(name)
        name = cache.read_json(pointer)
    return cache / name


def _seal(entry: Store) -> None:
    entry.write_json(VERSIONS_FILE, {name: entry.version(name) for name in entry.files()})


def _is_whole(entry: Store) -> bool:
    versions = entry.read_note(VERSIONS_FILE, dict)
    try:
        return versions is not None and all(entry.version(name) == each for name, each in versions.items())
    except FileNotFoundError:
        return False

"""What runs need that lies outside their own folders: other runs, staged files and entries of a cache."""

import contextlib
import hashlib
import logging
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from raykiln.errors import InputError
from raykiln.runs.folder import RunFolder
from raykiln.runs.lookup import all_runs, cache_for, default_storage
from raykiln.runs.record import Record
from raykiln.runs.trained import model_folder
from raykiln.storage.home import home
from raykiln.storage.outages import side_by_side
from raykiln.storage.store import Store, open_store

logger = logging.getLogger(__name__)

AT_ONCE = 16
_STORAGES = ".storages"
_BASE_FILE = "base.json"
"""In the model of a run that saves only what it added to a frozen base."""
_NOT_INPUTS = ("name", "experiment", "tags", "paths_from")


def note_storage(storage: Store) -> None:
    """Tell `gc` and `rm`, whichever storage they are given, that this one's runs use its cache and this machine's."""
    name = f"{_STORAGES}/{hashlib.sha256(str(storage).encode()).hexdigest()[:16]}.json"
    for cache in {cache_for(storage), Store(home() / "cache")} - {storage / ".cache"}:
        with contextlib.suppress(OSError):
            if storage != default_storage() and not cache.exists(name):
                cache.write_json(name, str(storage), durable=False)


def real_place(location: Store | str) -> str:
    """One spelling for each place, whatever links lead to it."""
    store = open_store(location) if isinstance(location, str) else location
    return str(store) if store.remote else os.path.realpath(store.root)


def places_around(place: str) -> Iterator[str]:
    """The place, and each folder that it lies in."""
    while "/" in place:
        yield place
        place = place.rpartition("/")[0]


@dataclass(frozen=True)
class Known:
    """A run, as far as it can be read."""

    folder: RunFolder
    record: Record | None
    """With its true status. None if it is damaged."""
    live: bool

    @classmethod
    def of(cls, folder: RunFolder, stored: Record | None = None) -> "Known":
        with contextlib.suppress(InputError):
            record = stored if stored and stored.status == "succeeded" else folder.state()
            return cls(folder, record, record.active)
        lease = folder.leases.newest()
        return cls(folder, None, bool(lease and lease.alive()))

    @property
    def id(self) -> str:
        return self.folder.store.name

    @property
    def status(self) -> str:
        return self.record.status if self.record else "damaged"

    @property
    def unfinished(self) -> bool:
        """Whether it is going, or may be resumed."""
        return self.status != "succeeded"

    def named(self) -> dict[str, str]:
        """Each place that the job names or that the run has settled on, with its setting.

        The settings' types are not asked, as the job's kind may not be installed here.
        """
        texts = [*_texts(self._job()), *_texts(self._settled())]
        texts += [(each.key, text) for each in self._inputs() for text in (each.model, each.location)]
        places: dict[str, str] = {}
        for key, text in texts:
            # A path may also be a word of a script's command, or a value of a sweep's space.
            for word in {text, *re.split(r"[\s=,()'\"]+", text)}:
                with contextlib.suppress(InputError, ValueError):
                    places |= {real_place(word): key} if word.startswith(("/", "s3://", "file://")) else {}
        return places

    def tuned_words(self) -> dict[str, str]:
        """A sweep looks up the runs that its space names only as each trial starts."""
        texts = _texts((self._job().get("tune") or {}).get("space"), "tune.space")
        return {word.strip(" '\""): key for key, text in texts for word in re.split(r"[,()]", text)}

    def base(self) -> tuple[str, Store | None] | None:
        """Where the frozen base of its model came from, and the cache's entry for it."""

        def parse(note: Any) -> tuple[str, Store | None] | None:
            entry = open_store(note["cache"]) / note["digest"] if note.get("cache") else None
            return None if note["carried"] else (str(note["location"]), entry)

        return model_folder(self.folder).read_note(_BASE_FILE, parse) if self._inputs() or not self.record else None

    def _inputs(self) -> list[Any]:
        return self.record.inputs if self.record else []

    def _job(self) -> dict[str, Any]:
        with contextlib.suppress(InputError):
            return self.folder.resolved_job() or self.folder.job_document().values
        return {}

    def _settled(self) -> dict[str, Any]:
        with contextlib.suppress(InputError):
            return self.folder.settled()
        return {}


def _texts(value: Any, key: str = "") -> Iterator[tuple[str, str]]:
    if isinstance(value, str):
        yield key, value
    elif isinstance(value, list):
        for each in value:
            yield from _texts(each, key)
    elif isinstance(value, dict):
        for name in (name for name in value if name not in _NOT_INPUTS):
            yield from _texts(value[name], f"{key}.{name}" if key else str(name))


@dataclass(frozen=True)
class Census:
    """The runs of some storages, and of every other that is known to share a cache with them."""

    runs: dict[Store, list[Known]]
    unread: list[str]
    """In words, the other storages that could not be read."""

    @classmethod
    def of(cls, storages: Iterable[Store]) -> "Census":
        given = {real_place(each): each for each in (default_storage(), *storages)}
        runs, unread, seen = {storage: _runs_in(storage) for storage in given.values()}, [], set(given)
        for notes in {cache / _STORAGES for cache in (Store(home() / "cache"), *map(cache_for, given.values()))}:
            for name in notes.names():
                if (other := notes.read_note(name, open_store)) and real_place(other) not in seen:
                    seen.add(real_place(other))
                    try:
                        runs[other] = _runs_in(other)
                    except (InputError, OSError) as error:
                        advice = f"If it is no longer in use, delete {notes / name}."
                        unread.append(f"The runs in {other} cannot be read: {str(error).rstrip('.')}. {advice}")
        return cls(runs, unread)

    def __iter__(self) -> Iterator[Known]:
        return (run for runs in self.runs.values() for run in runs)


def _runs_in(storage: Store) -> list[Known]:
    runs, unreadable = all_runs(storage)
    found = [*runs, *((each.folder, None) for each in unreadable)]
    return side_by_side(lambda each: Known.of(*each), found, AT_ONCE if storage.remote else 1)

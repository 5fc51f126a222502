"""For `gc`: each thing that takes space, why it must stay, and how it would be deleted."""

import contextlib
import functools
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

from raykiln.api.removal import other_owner
from raykiln.client.submission import Notify, this_user
from raykiln.errors import InputError
from raykiln.queue.board import BOARD_FILE
from raykiln.runs.folder import RunFolder
from raykiln.runs.index import is_there
from raykiln.runs.lease import RENEWED_SECONDS
from raykiln.runs.lookup import cache_for
from raykiln.runs.needs import AT_ONCE, Census, Known, places_around, real_place
from raykiln.runs.removal import Removing, holding
from raykiln.runs.spare_checkpoints import Spare
from raykiln.runs.staged import BLOBS, Staged
from raykiln.runs.unpacked import discard, half_unpacked
from raykiln.services.ray_logs import RayLogs
from raykiln.storage.eviction import Entry, entries_in
from raykiln.storage.home import home
from raykiln.storage.outages import side_by_side
from raykiln.storage.store import Store, Usage

_NODE_AREAS = ("staged", "downloads", "scripts")
"""Of a machine's own cache: its copies of what lies elsewhere."""
_UPLOAD_SECONDS, _UNPACK_SECONDS = 3600, 86400
_MLFLOWS = "only `mlflow gc` frees it"
_LIVE = "a live job may use it"


@dataclass(frozen=True)
class Item:
    category: str
    path: str
    bytes: int
    used_at: float
    """When it was last written or, in a cache, used."""
    run: str | None = None
    kept: str | None = None
    """Why no age or size would free it."""
    free: bool = False
    """Whether it goes, or with `delete` has gone."""
    failed: bool = False
    """Whether the storage did not delete it. `kept` then says why."""


@dataclass(frozen=True)
class Found:
    item: Item
    delete: Callable[[], bool] | None = None
    """It returns False if the item has come into use."""


@dataclass
class _Needs:
    """What the runs need outside their own folders."""

    reasons: dict[str, str] = field(default_factory=dict)
    """By place, and by each folder around one."""
    used_at: dict[str, float] = field(default_factory=dict)
    """When the last run that had a staged file ended."""
    live_since: float = math.inf

    @classmethod
    def of(cls, census: Census) -> "_Needs":
        needs = cls()
        for storage, runs in census.runs.items():
            side_by_side(needs._add, runs, AT_ONCE if storage.remote else 1)
            # What `--emit` has packed for a scheduler's job is there before its run.
            for name in set(storage.names()) - {run.id for run in runs}:
                with contextlib.suppress(PermissionError, NotADirectoryError):
                    for place in _staged_places(RunFolder(storage / name)):
                        needs._keep(place, f"the job {name} has not begun, and needs it")
        starts = [run.record.created_at if run.record else 0.0 for run in census if run.live]
        needs.live_since = min(starts, default=math.inf)
        return needs

    def _add(self, run: Known) -> None:
        staged = _staged_places(run.folder, with_tree=run.live)
        for place in staged:
            self.used_at[place] = max(self.used_at.get(place, 0.0), (run.record and run.record.ended_at) or 0.0)
        for place in (*staged, *run.named()) if run.unfinished else ():
            self._keep(place, f"run {run.id} is {run.status}, and needs it")
        if (base := run.base()) and base[1]:
            self._keep(real_place(base[1]), f"the model of run {run.id} is built on it")

    def _keep(self, place: str, reason: str) -> None:
        self.reasons |= dict.fromkeys(places_around(place), reason)


def _staged_places(folder: RunFolder, with_tree: bool = False) -> list[str]:
    with contextlib.suppress(InputError, TypeError, AttributeError):  # A resume then stages the files again.
        if staged := Staged.of(folder):
            blobs = f"{real_place(staged.manifest.cache)}/{BLOBS}"
            tree = [real_place(Store(staged.root))] * with_tree
            return [*(f"{blobs}/{digest}" for digest in staged.manifest.digests.values()), *tree]
    return []


def survey(storage: Store, any_owner: bool, notify: Notify) -> list[Found]:
    own = Store(home() / "cache")
    # The caches are listed before the runs are read, so that a run which starts meanwhile is seen.
    caches = {real_place(cache): cache for cache in (cache_for(storage), own)}
    files = {cache: cache.usage() for cache in caches.values()}
    logs, census = RayLogs.find(), Census.of([storage])
    needs = _Needs.of(census)
    # The margin is for the clocks of other machines.
    since = min(needs.live_since, logs.busy_since or math.inf) - RENEWED_SECONDS
    for words in census.unread:
        notify(f"warning: The caches stay as they are. {words}")

    no_runs = set(storage.names()) - {run.id for run in census.runs[storage]}
    remains = [*_left_by_rm(storage, any_owner), *_left_by_unpack(storage, no_runs, any_owner)]
    leaving = {each.item.path for each in remains}
    runs = [run for run in census.runs[storage] if str(run.folder.store) not in leaving]
    live = {run.id for run in runs if run.live}
    in_runs = functools.partial(_in_run, live=live, needs=needs, any_owner=any_owner)
    found = [each for some in side_by_side(in_runs, runs, AT_ONCE if storage.remote else 1) for each in some]
    doubt = "a storage that uses it cannot be read" if census.unread else None
    for cache, usage in files.items():
        for entry in entries_in(cache, usage, (BLOBS, *(_NODE_AREAS if cache is own else ()))):
            found.append(_in_cache(entry, needs, since, doubt))
    for path, used in logs.files.items():
        kept = "a process has it open" if path in logs.in_use else _LIVE if used.modified >= since else None
        kept = "the cluster's queue answers in it" if path.name == BOARD_FILE else kept
        item = Item("logs", str(path), used.bytes, used.modified, kept=kept)
        found.append(Found(item, functools.partial(_remove, Store(path))))
    if (mlflow := _total(Store(home() / "mlflow").usage())).bytes:
        found.append(Found(Item("mlflow", str(home() / "mlflow"), mlflow.bytes, mlflow.modified, kept=_MLFLOWS)))
    return [*found, *remains]


def _in_run(run: Known, live: set[str], needs: _Needs, any_owner: bool) -> list[Found]:
    store, checkpoints = run.folder.store, run.folder.checkpoints
    parts: dict[str | None, Usage] = defaultdict(Usage)
    for name, usage in {} if store.is_link() else store.usage().items():
        top, _, rest = name.partition("/")
        parts[rest.partition("/")[0] if top == checkpoints.store.name and "/" in rest else None] += usage
    rest_of_it = parts.pop(None, Usage())
    found = [Found(Item("runs", str(store), rest_of_it.bytes, rest_of_it.modified, run.id, "only `rm` frees it"))]
    if run.live or (run.record and run.record.parent in live):
        why: str | None = _LIVE
    elif run.record is None:
        why = "its run is damaged"
    else:
        why = (owner := None if any_owner else other_owner(run)) and f"it belongs to {owner}"
    spare = Spare.of(checkpoints) if parts and not why else Spare([], [])
    needed = {each.store.name: "it is the run's model, or its newest" for each in spare.needed}
    # Read once, and only if something is deleted: a run falls back on older checkpoints if these are damaged.
    damaged = functools.cache(lambda: [each.store for each in spare.needed if each.damaged_files()])
    for part, usage in parts.items():
        folder = checkpoints.store / str(part)
        kept = why or needed.get(folder.name) or needs.reasons.get(real_place(folder))
        kept = kept or (None if part in spare.names else "the run may fall back on it")
        category = "checkpoints" if kept or checkpoints.has_manifest(folder.name) else "remains"
        delete = functools.partial(_remove_checkpoint, run.folder, folder.name, spare, damaged)
        found.append(Found(Item(category, str(folder), usage.bytes, usage.modified, run.id, kept), delete))
    return found


def _remove_checkpoint(run: RunFolder, name: str, listed: Spare, damaged: Callable[[], list[Store]]) -> bool:
    if not is_there(run):
        return True
    if damaged():
        raise InputError(f"{damaged()[0]} is damaged, and the run falls back on older checkpoints.")
    with holding(run):
        # The run may have been resumed, and have ended again, since it was listed.
        if unchanged := {each.store for each in Spare.of(run.checkpoints).needed} == {e.store for e in listed.needed}:
            run.checkpoints.discard(name)
            run.checkpoints.store.remove_all([name])  # It says so if a file has stayed.
    return unchanged


def _in_cache(entry: Entry, needs: _Needs, since: float, doubt: str | None) -> Found:
    area = entry.store.parent
    # What names an entry in a bucket may know only its key.
    place, by_key = (f"{real_place(area)}/{name}" for name in (entry.store.name, entry.key))
    used_at = max(entry.usage.modified, needs.used_at.get(place, 0.0))
    # A bucket has no lock to tell an upload that is under way from one that was killed.
    uploading = area.remote and used_at > time.time() - _UPLOAD_SECONDS
    is_left = entry.sealed is False and not uploading
    category = "remains" if is_left else "staged files" if area.name in (BLOBS, "staged") else "caches"
    kept = doubt or needs.reasons.get(place) or needs.reasons.get(by_key)
    kept = kept or (_LIVE if entry.usage.modified >= since else None)
    return Found(Item(category, str(entry.store), entry.usage.bytes, used_at, kept=kept), entry.evict)


def _left_by_rm(storage: Store, any_owner: bool) -> Iterator[Found]:
    for removing in Removing.left_in(storage):
        kept = None if any_owner or removing.user == this_user() else f"it belongs to {removing.user}"
        for folder in (*removing.remains(), *(each.store for each in removing.untouched() if removing.is_decided())):
            if (usage := _total(folder.usage())).bytes:
                item = Item("remains", str(folder), usage.bytes, usage.modified, kept=kept)
                yield Found(item, functools.partial(_is_gone, folder))


def _left_by_unpack(storage: Store, no_runs: set[str], any_owner: bool) -> Iterator[Found]:
    for folder in half_unpacked(storage, no_runs):
        usage = _total(folder.usage())
        is_new = storage.remote and usage.modified > time.time() - _UNPACK_SECONDS
        kept = "an `unpack` may still be filling it" if is_new else None
        if not any_owner and (owner := other_owner(Known(RunFolder(folder), None, live=False))):
            kept = f"it belongs to {owner}"
        item = Item("remains", str(folder), usage.bytes, usage.modified, kept=kept)
        yield Found(item, functools.partial(discard, folder))


def _is_gone(store: Store) -> bool:
    return not store.parent.exists(store.name)


def _remove(store: Store) -> bool:
    store.parent.remove_all([store.name])
    return True


def _total(files: Mapping[str, Usage]) -> Usage:
    return sum(files.values(), Usage())

"""Where `unpack` keeps a run that is not whole yet, and what a killed one leaves there."""

import contextlib
from collections.abc import Iterable, Iterator

from filelock import FileLock, Timeout

from raykiln.runs.folder import RECORD_FILE, UNPACKING_FILE
from raykiln.storage.store import Store

_START = f"{UNPACKING_FILE}-"


@contextlib.contextmanager
def scratch_for(storage: Store, run_id: str, wait: bool = True) -> Iterator[Store]:
    """On a disk: a hidden folder, cleared of what a killed command left, while others who unpack this run wait."""
    name = f"{_START}{run_id}"
    with FileLock(storage.path(f"{name}.lock"), timeout=-1 if wait else 0, fallback_to_soft=False):
        storage.remove_all([name])
        try:
            yield storage / name
        finally:
            storage.remove(name)
            storage.remove(f"{name}.lock")  # Another account could not open it. One who waits for it makes a new one.


def half_unpacked(storage: Store, no_runs: Iterable[str]) -> list[Store]:
    """The folders that an `unpack` is filling, or was when it was killed. `no_runs` are those that `ls` leaves out."""
    if storage.remote:
        return [storage / name for name in no_runs if (storage / name).exists(UNPACKING_FILE)]
    return [storage / name for name in storage.names_from(_START) if storage.path(name).is_dir()]


def discard(folder: Store) -> bool:
    """False if it is in use. In a bucket only its age can tell that, so `unpack` checks at its end for its mark."""
    if not folder.remote:
        with contextlib.suppress(Timeout), scratch_for(folder.parent, folder.name.removeprefix(_START), wait=False):
            return True
        return False
    if folder.exists(RECORD_FILE) or not folder.exists(UNPACKING_FILE):
        return False
    # The mark goes last, or a kill would leave what is listed as a damaged run.
    folder.remove_all(sorted(folder.names_from(""), key=UNPACKING_FILE.__eq__))
    return True

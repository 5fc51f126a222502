"""The embedded head's queue, as its files show it, also while the head is down."""

import contextlib
from dataclasses import dataclass
from pathlib import Path

from raykiln.errors import RaykilnError
from raykiln.queue.spool import Spool
from raykiln.runs.folder import RECORD_FILE, RunFolder
from raykiln.storage.store import Store, open_store


@dataclass(frozen=True)
class EmbeddedQueue:
    folder: Store
    token_path: Path

    def runs(self) -> list[RunFolder]:
        """With or without a driver."""
        return [RunFolder(open_store(entry.folder)) for entry in self._spool().entries()]

    def has_active_runs(self) -> bool:
        return any(each.store.exists(RECORD_FILE) and each.state().active for each in self.runs())

    def forget_ended_runs(self) -> None:
        """Each of those that were stopped or removed while the head was down would get a driver, only to end."""
        for entry in (spool := self._spool()).entries():
            with contextlib.suppress(RaykilnError, OSError):
                if _is_over(RunFolder(open_store(entry.folder))):
                    spool.remove(entry)

    def clear(self) -> None:
        self._spool().clear()

    def _spool(self) -> Spool:
        return Spool(self.folder, self.token_path.read_text().strip() if self.token_path.exists() else None)


def _is_over(folder: RunFolder) -> bool:
    if folder.store.exists(RECORD_FILE):
        return not (folder.record().active or folder.interrupted())
    return bool(folder.store.parent.names())  # A storage that is empty may not be mounted yet.

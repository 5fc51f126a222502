"""Keep a sweep's trials on the same files. One that read an edited file could not be ranked with the others."""

import threading

from raykiln.errors import InputError
from raykiln.launch.inputs import differences, some_of
from raykiln.runs.folder import RunFolder
from raykiln.runs.staged import Staged
from raykiln.runs.store import remembered_digest
from raykiln.spec.job import Job

_FILE = "trial-files.json"


class DataWatch:
    def __init__(self, sweep: RunFolder, afresh: bool) -> None:
        """`afresh` forgets what earlier trials read."""
        self._control, self._staged, self._lock = sweep.control, Staged.of(sweep), threading.Lock()
        self._seen: dict[str, dict[str, str]] = {} if afresh else self._control.read_note(_FILE, dict) or {}

    def require_same(self, trial: Job) -> None:
        staged = self._staged
        as_users = staged.as_users if staged else str
        with self._lock:
            for text, paths in (staged.relocate(trial) if staged else trial).local_files().items():
                now = {as_users(str(path)): remembered_digest(path) for path in paths}
                before = self._seen.setdefault(as_users(text), now)
                if changes := some_of(differences(before, now)):
                    advice = "Restore the data and resume, or start a new sweep."
                    raise InputError(f"The data has changed since the sweep's earlier trials: {changes}. {advice}")
            self._control.write_json(_FILE, self._seen)

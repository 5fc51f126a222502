"""The process that mirrors a run, and its child runs, while they go on.

It is a process, not a thread of the driver, so that it can report a driver that was killed, and so
that no call to MLflow can hold up the run.
"""

import contextlib
import os
import signal
import subprocess
import sys
import time

from raykiln.errors import StorageError
from raykiln.runs.folder import RunFolder
from raykiln.runs.home import home
from raykiln.runs.record import Record
from raykiln.runs.store import open_store

TRACKING_URI_VARIABLE = "RAYKILN_TRACKING_URI"
"""The URI with its password, which the run folder does not hold."""

_SYNC_SECONDS = 3.0
_POLL_SECONDS = 0.2
_REMOTE_POLL_SECONDS = 1.0
_TRIES_AFTER_THE_END = 3


def start_follower(folder: RunFolder) -> subprocess.Popen[bytes]:
    # Without a server, MLflow keeps artifacts under the current folder.
    (beside := home() if folder.store.remote else folder.store.root.parent).mkdir(parents=True, exist_ok=True)
    return subprocess.Popen(
        [sys.executable, "-m", __name__, str(folder.store)],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        cwd=beside,
        start_new_session=True,
    )


def follow(folder: RunFolder) -> None:
    submission = folder.record().submission
    from raykiln.tracking.mirror import Mirror, sync_once

    uri = os.environ.get(TRACKING_URI_VARIABLE) or submission.tracking_uri
    mirrors: dict[RunFolder, Mirror] = {}
    sent: dict[RunFolder, Record] = {}

    def sync(run: RunFolder) -> bool:
        record = _true_record(run)
        # A child that was resumed on its own has a follower of its own.
        if record.submission != submission if record.active else sent.get(run) == record:
            return True
        began = time.time()
        if sync_once(mirrors.setdefault(run, mirrors.get(run) or Mirror(run, uri)), run, record):
            return False
        sent[run] = record
        if record.active:
            run.note_mirrored(began)
        else:
            del mirrors[run]
        return True

    next_sync, tries_left = 0.0, _TRIES_AFTER_THE_END
    while tries_left:
        record = _true_record(folder)
        if record.submission != submission:
            return  # The run was resumed, and has a new follower.
        if not record.active or time.monotonic() >= next_sync:
            # A child is nested by its parent's id in MLflow, so the parent goes first.
            synced = sync(folder) and all([sync(child) for child in folder.children()])  # noqa: C419
            next_sync = time.monotonic() + _SYNC_SECONDS
            if not record.active:
                if synced and not any(_true_record(child).active for child in folder.children()):
                    return
                tries_left -= 1
                time.sleep(1)
        time.sleep(_REMOTE_POLL_SECONDS if folder.store.remote else _POLL_SECONDS)


def _true_record(folder: RunFolder) -> Record:
    """With a dead driver noticed, but without a live one's `finishing`, which waits for this process."""
    state, record = folder.state(), folder.record()
    return state if record.active else record


if __name__ == "__main__":
    # `ray job stop` signals all of the driver's children, and this one has the last word to send.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    driver = os.getppid()
    while True:
        with contextlib.suppress(StorageError):
            follow(RunFolder(open_store(sys.argv[1])))
            break
        if os.getppid() != driver:
            sys.exit(1)
        time.sleep(_SYNC_SECONDS)

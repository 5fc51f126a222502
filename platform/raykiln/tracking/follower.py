"""The process that mirrors a run, and its child runs, while they go on.

It is a process, not a thread of the driver, so that it can report a driver that was killed, and so
that no call to MLflow can hold up the run.
"""

import contextlib
import logging
import os
import signal
import subprocess
import sys
import time

from raykiln.errors import StorageError
from raykiln.quick_imports import collector_paused, hiding
from raykiln.runs.folder import RunFolder
from raykiln.storage import outages
from raykiln.storage.home import home
from raykiln.storage.store import open_store

TRACKING_URI_VARIABLE = "RAYKILN_TRACKING_URI"
"""The URI with its password, which the run folder does not hold."""

MLFLOW_SECONDS = 40.0
"""How long the end of a run waits for its follower."""

_SYNC_SECONDS = 3.0
_POLL_SECONDS = 0.2
_REMOTE_SYNC_SECONDS, _REMOTE_POLL_SECONDS = 12.0, 1.0
"""A bucket charges for each listing, and gets the journal no more often than this."""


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
    submission, driver = folder.record().submission, os.getppid()
    # The run starts meanwhile, on the same cores. MLflow needs those two only for data sets and models.
    with collector_paused(), hiding("pandas", "scipy"):
        from raykiln.tracking.family import Family, true_record

    family = Family(folder, submission, os.environ.get(TRACKING_URI_VARIABLE) or submission.tracking_uri)
    with family.uploading():
        next_sync = 0.0
        while True:
            due = time.monotonic() >= next_sync
            record = true_record(folder) if due or os.getppid() != driver else folder.record()
            if record.submission != submission:
                return  # The run was resumed, and has a new follower.
            if not record.active:
                family.finish()
                return
            if os.getppid() != driver and folder.state().driver_died:
                return  # The next driver starts its own.
            if due:
                family.send()
                next_sync = time.monotonic() + (_REMOTE_SYNC_SECONDS if folder.store.remote else _SYNC_SECONDS)
            time.sleep(_REMOTE_POLL_SECONDS if folder.store.remote else _POLL_SECONDS)


if __name__ == "__main__":
    # `ray job stop` signals all of the driver's children, and this one has the last word to send.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    outages.logger.setLevel(logging.ERROR)  # The driver says the same, in the same log.
    driver = os.getppid()
    while True:
        with contextlib.suppress(StorageError):
            follow(RunFolder(open_store(sys.argv[1])))
            break
        if os.getppid() != driver:
            sys.exit(1)
        time.sleep(_SYNC_SECONDS)

"""The process that mirrors a run while it goes on.

It is a process, not a thread of the driver, so that it can report a driver that was killed, and so
that no call to MLflow can hold up the run.
"""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from raykiln.runs.folder import RunFolder
from raykiln.runs.store import Store

TRACKING_URI_VARIABLE = "RAYKILN_TRACKING_URI"
"""The URI with its password, which the run folder does not hold."""

_SYNC_SECONDS = 3.0
_POLL_SECONDS = 0.2
_TRIES_AFTER_THE_END = 3


def start_follower(folder: RunFolder) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        [sys.executable, "-m", __name__, str(folder.store)],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        cwd=folder.store.root.parent,
        start_new_session=True,
    )


def follow(folder: RunFolder) -> None:
    submission = folder.record().submission
    from raykiln.tracking.mirror import Mirror, sync_once

    mirror = Mirror(folder, os.environ.get(TRACKING_URI_VARIABLE) or submission.tracking_uri)
    next_sync, tries_left = 0.0, _TRIES_AFTER_THE_END
    while tries_left:
        state, record = folder.state(), folder.record()
        if record.submission != submission:
            return  # The run was resumed, and has a new follower.
        record = state if record.active else record
        if not record.active:
            if sync_once(mirror, folder, record) is None:
                return
            tries_left -= 1
            time.sleep(1)
        elif time.monotonic() >= next_sync:
            sync_once(mirror, folder, record)
            next_sync = time.monotonic() + _SYNC_SECONDS
        time.sleep(_POLL_SECONDS)


if __name__ == "__main__":
    # `ray job stop` signals all of the driver's children, and this one has the last word to send.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    follow(RunFolder(Store(Path(sys.argv[1]))))

"""The fault that `raykiln verify` asks for: a worker that gets SIGKILL in the middle of the first attempt."""

import logging
import os
import signal

from raykiln.runs.folder import RunFolder
from raykiln.runs.journal import Journal, Progress

logger = logging.getLogger(__name__)

_FILE = "fault.json"


def order_fault(folder: RunFolder) -> None:
    folder.control.write_json(_FILE, {"attempt": 1})


def arm_fault(folder: RunFolder, attempt: int, journal: Journal) -> None:
    """The worker kills itself, as a signal from outside could miss a run of a few seconds."""

    def strike(progress: Progress) -> None:
        if 2 * progress.step <= progress.total_steps:
            return
        # Past a checkpoint, so that the next attempt has something to load and something to redo.
        newest = next(folder.checkpoints.committed(), None)
        if (newest and newest.step < progress.step) or progress.step >= progress.total_steps:
            logger.warning("Step %d: this worker now gets SIGKILL, as `raykiln verify` asked.", progress.step)
            journal.flush()
            os.kill(os.getpid(), signal.SIGKILL)

    if folder.control.read_note(_FILE, dict) == {"attempt": attempt}:
        journal.on_progress = strike

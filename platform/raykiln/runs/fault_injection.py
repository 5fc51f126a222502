"""A fault in the middle of a run's first attempt, for `raykiln verify` and the conformance suite."""

import logging
import math
import os
import signal
from typing import Literal

from raykiln.errors import WorkerLost
from raykiln.runs.folder import RunFolder, StopRequest
from raykiln.runs.journal import Journal, Progress

logger = logging.getLogger(__name__)

Fault = Literal["kill", "stop"]

_FILE = "fault.json"


def order_fault(folder: RunFolder, fault: Fault) -> None:
    folder.control.write_json(_FILE, fault)


def arm_fault(folder: RunFolder, attempt: int, journal: Journal, local: bool) -> None:
    """The worker does it to itself, as a signal from outside could miss a run of a few seconds."""

    def stop(progress: Progress) -> None:
        if progress.step:
            folder.request_stop(StopRequest("it was stopped to test its resume"))

    def kill(progress: Progress) -> None:
        if 2 * progress.step <= (progress.total_steps or 0):
            return
        # Past a checkpoint, so that the next attempt has something to load and something to redo.
        newest = next(folder.checkpoints.committed(), None)
        if (newest and newest.step < progress.step) or progress.step >= (progress.total_steps or math.inf):
            if local:  # The process is the caller's, so the attempt only drops all that it holds.
                raise WorkerLost(f"`raykiln verify` ended it at step {progress.step}")
            logger.warning("Step %d: this worker now gets SIGKILL, as `raykiln verify` asked.", progress.step)
            journal.flush()
            os.kill(os.getpid(), signal.SIGKILL)

    if attempt == 1:
        journal.on_progress = {"kill": kill, "stop": stop}.get(folder.control.read_note(_FILE, str) or "")

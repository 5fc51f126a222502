"""Train many cases of `own_kind` in one group of processes."""

import threading
from unittest import mock

import pytest
import torch.distributed as dist

from raykiln.engines.gradient.loop import train
from raykiln.runs.attempt import Attempt
from raykiln.runs.folder import RunFolder, StopRequest
from raykiln.spec.placement import Placement
from support.distributed import train_all
from support.own_kind import OwnTask


def train_cases(world, root, cases, resumed_step):
    for name, case in cases.items():
        _train(world, root, name, resumed_step, *case)


def _train(world, root, name, resumed_step, job, earlier=None, fast_bf16=False):
    folder, checkpoint = RunFolder(root / name), None
    if earlier:
        source = RunFolder(root / earlier)
        checkpoint = next(each for each in source.checkpoints.committed() if each.step == resumed_step)
        for key, value in source.settled().items() if world.leads else ():
            folder.settle(key, value)
        dist.barrier()
    with mock.patch("raykiln.engines.gradient.hardware.has_fast_bf16", return_value=fast_bf16):
        assert train_all(world, OwnTask, [(job, folder, None, checkpoint)]) == [None], name


def stop_and_fail_locally(world, root, job):
    """The step that a stop at step 2's progress saves, and the threads that it and a failure leave behind."""
    before = set(threading.enumerate())
    attempt = Attempt(job, RunFolder(root / "stopped"), 1, Placement(1), local=True)
    journal = attempt.journal()
    journal.on_progress = lambda progress: progress.step == 2 and attempt.folder.request_stop(StopRequest("a test"))
    with mock.patch.object(Attempt, "journal", return_value=journal):
        train(OwnTask(attempt, world), attempt, world)

    # Not local, so that it has the watcher's thread too. It fails with step 1's checkpoint under way.
    failing = Attempt(job, RunFolder(root / "failed"), 1, Placement(1))
    with mock.patch.object(OwnTask, "sample", side_effect=[{}, KeyError]), pytest.raises(KeyError):
        train(OwnTask(failing, world), failing, world)
    return attempt.newest_checkpoint().step, [thread.name for thread in set(threading.enumerate()) - before]

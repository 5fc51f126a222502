"""Train many cases of `own_kind` in one group of processes."""

from unittest import mock

import torch.distributed as dist

from raykiln.runs.folder import RunFolder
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

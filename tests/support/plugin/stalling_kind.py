"""`llm.pretrain`, but in the first attempt one worker never finishes step 15. It still answers Ray."""

import time
from dataclasses import replace

from raykiln.kinds.llm.kind import PRETRAIN


def task(attempt, world):
    from raykiln.kinds.llm.pretrain.task import PretrainTask

    class Stalling(PretrainTask):
        def loss(self, forward, step, rows):
            if (attempt.number, world.rank, step) == (1, 1, 15):
                time.sleep(1000)
            return super().loss(forward, step, rows)

    return Stalling(attempt, world)


def run(attempt):
    from raykiln.engines.gradient.trainer import train_on_ray

    return train_on_ray("stalling_kind:task", attempt)


STALLING = replace(PRETRAIN, name="stalling", run="stalling_kind:run")

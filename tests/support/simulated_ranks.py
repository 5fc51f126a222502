"""What each rank of tests/conformance/test_two_ranks.py does."""

import torch
import torch.distributed as dist

from raykiln.kinds.mesh.task import TransolverTask
from raykiln.kinds.torch.task import UsersTask
from raykiln.testing.simulated_gpu.kernels import DeviceMistake, computed
from support.distributed import train_all
from support.pretraining import silent_task

TASKS = {"llm.pretrain": silent_task, "mesh.transolver": TransolverTask, "torch": UsersTask}


def train_in_turn(world, cases):
    """`cases` maps a name to a job, its folder, its data, and the folder of a run to resume at its first checkpoint.

    Returns how many backward operations of each case ran on the device.
    """
    counts = {}
    for name, (job, folder, data, earlier) in cases.items():
        checkpoint = min(earlier.checkpoints.committed(), key=lambda each: each.step) if earlier else None
        computed.clear()
        try:
            assert train_all(world, TASKS[job.kind], [(job, folder, data, checkpoint)]) == [None]
        except Exception as error:  # The other rank may be waiting in a collective, so no case can follow.
            error.add_note(f"In the case {name!r}.")
            raise
        counts[name] = sum(count for operation, count in computed.items() if "backward" in operation)
    return counts


def refusals(world):
    """What each group says to a tensor of the other's device."""
    messages = []
    for group, device in ((None, "cpu"), (dist.new_group(), "cpu"), (world.host_group, world.device)):
        try:
            dist.all_reduce(torch.ones(1, device=device), group=group)
        except DeviceMistake as error:
            messages.append(str(error))
    return messages


def train_and_misplace(world, cases):
    return train_in_turn(world, cases), refusals(world)

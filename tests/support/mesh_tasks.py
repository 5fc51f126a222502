"""A mesh task on workers whose cards differ."""

from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist

from raykiln.kinds.mesh.task import TransolverTask
from raykiln.runs.attempt import Attempt
from raykiln.spec.placement import Placement


def micro_batches_on_cards(world, job, folder, data, setups):
    """For each list of the workers' card sizes, this worker's micro-batch. Building a task touches no device."""
    attempt = Attempt(job, folder, 1, Placement(world.size), None, data)
    world, found = replace(world, device=torch.device("meta"), host_group=dist.group.WORLD), []
    for cards in setups:
        runtime = mock.Mock(**{"get_device_properties.return_value": SimpleNamespace(total_memory=cards[world.rank])})
        with mock.patch("torch.get_device_module", return_value=runtime):
            found.append(TransolverTask(attempt, world).micro_batch)
    return found

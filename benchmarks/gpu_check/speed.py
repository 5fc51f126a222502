"""Time Raykiln's default jobs, as whole local runs."""

from typing import Any
from unittest import mock

import torch

import raykiln
from gpu_check import jobs
from gpu_check.plan import Setup
from gpu_check.timing import StepTimer
from raykiln.engines.gradient.hardware import has_fast_bf16, peak_flops
from raykiln.errors import Stopped
from raykiln.runs.journal import Journal, Progress


def llama(setup: Setup) -> dict[str, Any]:
    job, device = jobs.llama(setup.device), torch.device(setup.device)
    figures = _timed(job, setup) | jobs.work_of_a_step(job)
    return figures | {"product_tflops": peak_flops(device, has_fast_bf16(device)) / 1e12}


def mesh(setup: Setup, width: int, points: int) -> dict[str, Any]:
    return _timed(jobs.mesh(setup.device, width, points), setup)


def _timed(job: dict[str, Any], setup: Setup) -> dict[str, Any]:
    torch.compiler.reset()  # Shapes that it has seen would make it compile for any shape, which is slower.
    timer, set_progress = StepTimer(setup.device), Journal.set_progress

    # The loop reports progress just after it has waited for the device. A stop request would write a checkpoint.
    def note(journal: Journal, progress: Progress) -> None:
        set_progress(journal, progress)
        if timer.finished(progress.step):
            raise Stopped

    with mock.patch.object(Journal, "set_progress", note), torch.compiler.set_stance(force_backend=setup.backend):
        run = raykiln.run(job, {"name": "speed"}, local=True)
    planned = {"planned_mib": run.record.plan["memory_per_worker_mib"]}
    return timer.figures() | planned | {"how": jobs.how_it_trained(run, setup.device)}

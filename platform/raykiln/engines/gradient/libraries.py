"""Import Ray Train, torch and DeepSpeed without the parts that cost a worker seconds and that it never uses."""

import importlib
import os
from typing import Any
from unittest import mock

from raykiln.quick_imports import collector_paused, hiding, standing_in_for


def import_ray_train(module: str = "ray.train") -> None:
    """Or a module that uses it. Half of its time and 60 MiB would go to the data sets and tables that it never gets."""
    with collector_paused(), standing_in_for("ray.data", "pandas"):
        importlib.import_module(module)


def import_deepspeed(device_type: str) -> Any:
    # Without this, a CPU job on a machine with GPUs would take one.
    os.environ["DS_ACCELERATOR"] = device_type
    with collector_paused():
        importlib.import_module("torch._dynamo")  # Any optimiser imports it.
        with hiding("mlflow"):  # DeepSpeed's autotuner imports it if it can: seconds, and 100 MiB.
            import deepspeed

        # ZeRO imports DeepSpeed's own Muon only to recognise it, and its decorators would load torch's compiler.
        with mock.patch("deepspeed.runtime.compiler.compile", return_value=lambda function: function):
            importlib.import_module("deepspeed.runtime.zero.muon.muon_optimizer")

    if deepspeed.get_accelerator().device_name() != device_type:  # It keeps the one of this process's first job.
        module = importlib.import_module(f"deepspeed.accelerator.{device_type}_accelerator")
        deepspeed.accelerator.set_accelerator(getattr(module, f"{device_type.upper()}_Accelerator")())

    # On CPUs DeepSpeed would compile a shared-memory all-reduce first. That takes over a minute, and a
    # kill in that minute leaves a lock on which every later job waits for ever. Gloo does the same work.
    # The table is set whole, as reading it would spend a second on probing every op.
    deepspeed.ops.__compatible_ops__ = {"deepspeed_shm_comm": False}
    return deepspeed

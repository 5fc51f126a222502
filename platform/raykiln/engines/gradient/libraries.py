"""Import torch and DeepSpeed without the parts that cost a worker seconds and that it never uses."""

import contextlib
import gc
import importlib
import os
import sys
from typing import Any
from unittest import mock


def import_deepspeed(device_type: str) -> Any:
    # Without this, a CPU job on a machine with GPUs would take one.
    os.environ["DS_ACCELERATOR"] = device_type
    with contextlib.ExitStack() as stack:
        if gc.isenabled():  # Its passes over the new modules would take a quarter of the time.
            gc.disable()
            stack.callback(gc.enable)
            if not gc.get_freeze_count():  # The pair marks all objects as old, but would thaw what a caller froze.
                stack.callback(gc.unfreeze)
                stack.callback(gc.freeze)
        importlib.import_module("torch._dynamo")  # Any optimiser imports it.
        if "mlflow" not in sys.modules:  # DeepSpeed's autotuner imports it if it can: seconds, and 100 MiB.
            sys.modules["mlflow"] = None  # type: ignore[assignment]
            stack.callback(sys.modules.pop, "mlflow")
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

"""Settle the `auto` settings that depend on the device, once for each run."""

import contextlib
import ctypes
import logging
import os
import shutil
import time
from typing import Any

import torch

from raykiln.engines.gradient.process_groups import World
from raykiln.engines.gradient.settings import GradientJob
from raykiln.runs.attempt import Attempt

logger = logging.getLogger(__name__)

_PRECISION, _COMPILE = "train.precision", "train.compile"

# Compiling takes some twenty seconds and saves about a fifth. These are two minutes of work on one device.
_FLOPS_THAT_REPAY_COMPILING = {"cpu": 1.5e13, "cuda": 4e16}


def has_fast_bf16(device: torch.device) -> bool:
    if device.type != "cpu":
        return bool(torch.get_device_module(device).is_bf16_supported(including_emulation=False))
    abilities = torch.cpu.get_capabilities()
    return bool(abilities.get("avx512_bf16") or abilities.get("amx_bf16"))


def settle_precision(attempt: Attempt[GradientJob], world: World) -> str:
    """bf16 or fp32. All workers call this together."""
    fast = all(world.gather([has_fast_bf16(world.device)])[0])
    precision: str = _choose(attempt, world, _PRECISION, attempt.job.train.precision, "bf16" if fast else "fp32")
    if world.leads:
        attempt.folder.settle(_PRECISION, precision)
        if precision == "bf16" and not fast and attempt.job.train.precision == "auto":
            advice = f"To change it, stop the run and resume it with {_PRECISION}=fp32."
            logger.warning("The run began in bf16 and keeps it, though that is slow on this device. %s", advice)
    return precision


def settle_compile(attempt: Attempt[GradientJob], world: World, flops_per_worker: float) -> bool:
    """Compiled code rounds and draws differently. All workers call this together."""
    train = attempt.job.train
    can = all(world.gather([shutil.which(os.environ.get("CXX", "g++")) is not None and train.zero < 3])[0])
    repays = flops_per_worker > _FLOPS_THAT_REPAY_COMPILING["cpu" if world.device.type == "cpu" else "cuda"]
    wanted: bool = _choose(attempt, world, _COMPILE, train.compile, can and repays)
    compiled = wanted and (can or train.compile is True)
    if world.leads:
        attempt.folder.settle(_COMPILE, compiled)
        if wanted and not compiled:
            logger.warning("The run was compiled so far. It goes on uncompiled, for ZeRO-3 or for want of a compiler.")
    return compiled


def _choose(attempt: Attempt[GradientJob], world: World, key: str, given: Any, suited: Any) -> Any:
    """The job's value; for `auto` that of the earlier attempts, or else the one that suits this device."""
    if given != "auto":
        return given
    return world.from_leader(attempt.folder.settled().get(key, suited) if world.leads else None)


def peak_flops(device: torch.device, bf16: bool) -> float:
    """What this worker reaches in a large matrix product. MFU is measured against this, not a data sheet."""
    size, dtype = 4096 if device.type == "cuda" else 768, torch.bfloat16 if bf16 else torch.float32
    size = 192 if bf16 and not has_fast_bf16(device) and device.type == "cpu" else size
    # Not constants, on which a GPU draws less power and so runs faster.
    matrix, seconds = torch.arange(size * size, device=device).float().sin().view(size, size).to(dtype), []
    for _ in range(8):
        started = time.perf_counter()
        (matrix @ matrix.T)[0, 0].item()
        seconds.append(time.perf_counter() - started)
    return 2 * size**3 / min(seconds)


def keep_freed_memory() -> None:
    """glibc hands a freed tensor's pages back, and faulting them in again takes a sixth of a step on a CPU."""
    _set_allocator(trim_above=2**31 - 1, pad=64 << 20)  # A thread's heaps hold 64 MiB, and this keeps the empty ones.


def return_freed_memory() -> None:
    """End that, with the limits that glibc sets itself in a process that has freed a large block."""
    _set_allocator(trim_above=64 << 20, pad=128 << 10)
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


def _set_allocator(trim_above: int, pad: int) -> None:
    trim_threshold, top_pad, mmap_threshold = -1, -2, -3
    with contextlib.suppress(AttributeError):  # Another C library.
        mallopt = ctypes.CDLL(None).mallopt
        for option, value in ((mmap_threshold, 32 << 20), (trim_threshold, trim_above), (top_pad, pad)):
            mallopt(option, value)

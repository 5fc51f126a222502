"""Settle the `auto` settings that depend on the device."""

import contextlib
import ctypes
import os
import shutil
import time

import torch

from raykiln.engines.gradient.settings import TrainSettings

# Compiling takes some twenty seconds and saves about a fifth. These are two minutes of work on one device.
_FLOPS_THAT_REPAY_COMPILING = {"cpu": 1.5e13, "cuda": 4e16}


def has_fast_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    abilities = torch.cpu.get_capabilities()
    return bool(abilities.get("avx512_bf16") or abilities.get("amx_bf16"))


def wants_compile(train: TrainSettings, device: torch.device, flops_per_worker: float) -> bool:
    if train.compile != "auto":
        return train.compile
    has_compiler = shutil.which(os.environ.get("CXX", "g++")) is not None
    return has_compiler and train.zero < 3 and flops_per_worker > _FLOPS_THAT_REPAY_COMPILING[device.type]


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
    trim_threshold, top_pad, mmap_threshold = -1, -2, -3
    with contextlib.suppress(AttributeError):  # Another C library.
        mallopt = ctypes.CDLL(None).mallopt
        # A thread's heaps hold 64 MiB, and a pad of that size keeps the empty ones.
        for option, value in ((mmap_threshold, 32 << 20), (trim_threshold, 2**31 - 1), (top_pad, 64 << 20)):
            mallopt(option, value)

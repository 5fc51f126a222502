"""Settle the `auto` settings that depend on the device."""

import os
import shutil

import torch

from raykiln.engines.gradient.settings import TrainSettings

# Compiling takes about a minute. These are some ten minutes of work on one device.
_FLOPS_THAT_REPAY_COMPILING = {"cpu": 1e14, "cuda": 5e16}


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

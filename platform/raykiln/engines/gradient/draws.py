"""Seed the global random generators, so that no draw depends on what the process did before."""

import hashlib
import random

import numpy as np
import torch


def seed_draws(device: torch.device, *key: int | str) -> None:
    """Call it with the job's seed and the occasion, such as `"loss", step, row`."""
    digest = hashlib.sha256(repr(key).encode()).digest()
    # Each gets its own words: with equal seeds, their Mersenne twisters would give the same numbers.
    for_cpu, for_gpu, for_python = (int.from_bytes(digest[start : start + 8]) for start in (0, 8, 16))
    # `torch.manual_seed` would also queue a call, with a traceback, for each kind of device that is not in use.
    torch.default_generator.manual_seed(for_cpu)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index or 0].manual_seed(for_gpu)
    random.seed(for_python)
    np.random.seed(np.frombuffer(digest[24:], "<u4"))

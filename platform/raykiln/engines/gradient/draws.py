"""Seed the global random generators, so that no draw depends on what the process did before."""

import contextlib
import hashlib
import random
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
import torch

GENERATORS = ("torch", "python", "numpy")


def seed_draws(device: torch.device, *key: int | str, only: Collection[str] = GENERATORS) -> None:
    """Call it with the job's seed and the occasion, such as `"loss", step, row`."""
    digest = hashlib.sha256(repr(key).encode()).digest()
    # Each gets its own words: with equal seeds, their Mersenne twisters would give the same numbers.
    for_cpu, for_gpu, for_python = (int.from_bytes(digest[start : start + 8]) for start in (0, 8, 16))
    # `torch.manual_seed` would also queue a call, with a traceback, for each kind of device that is not in use.
    if "torch" in only:
        torch.default_generator.manual_seed(for_cpu)
        if device.type != "cpu":
            torch.get_device_module(device).default_generators[device.index or 0].manual_seed(for_gpu)
    if "python" in only:
        random.seed(for_python)
    if "numpy" in only:
        np.random.seed(np.frombuffer(digest[24:], "<u4"))


@contextlib.contextmanager
def keeping_the_generators() -> Iterator[None]:
    """For work that seeds them in the user's own process."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng([torch.cuda.current_device()] if torch.cuda.is_initialized() else []):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


@contextlib.contextmanager
def recomputing_the_same_draws() -> Iterator[None]:
    """Make NumPy's and Python's generators rewind with torch's.

    `torch.utils.checkpoint` rewinds only its own before it recomputes, and has no hook for others.
    """
    get_state, set_state = torch.get_rng_state, torch.set_rng_state

    def get_all() -> torch.Tensor:
        state = get_state()
        vars(state)["others"] = np.random.get_state(), random.getstate()
        return state

    def set_all(new_state: Any) -> None:
        set_state(new_state)
        if others := getattr(new_state, "others", None):
            np.random.set_state(others[0])
            random.setstate(others[1])

    torch.get_rng_state, torch.set_rng_state = get_all, set_all
    try:
        yield
    finally:
        torch.get_rng_state, torch.set_rng_state = get_state, set_state

"""Check what a caller hands to a trained policy."""

import reprlib
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from raykiln.errors import InputError


def require_state(given: Any, first: int, count: int, name: str = "The state") -> int:
    array = _numbers(given)
    if array is None or array.ndim or array.dtype.kind not in "iu" or not first <= int(array) < first + count:
        raise InputError(f"{name} is {_shown(given)}. Give one whole number from {first} to {first + count - 1}.")
    return int(array)


def flattened(space: spaces.Space[Any], given: Any, name: str = "The observation") -> np.ndarray:
    """Gymnasium's `flatten`, which by itself takes any number of numbers, and reads the state -1 as the last one."""
    if isinstance(space, spaces.Dict):
        if not isinstance(given, Mapping) or not given.keys() >= space.spaces.keys():
            raise InputError(f"{name} is {_shown(given)}. Give a dict with the keys {', '.join(space.spaces)}.")
        return np.concatenate([flattened(part, given[key], f"{name}[{key!r}]") for key, part in space.spaces.items()])
    if isinstance(space, spaces.Tuple):
        parts = given.tolist() if isinstance(given, np.ndarray) else given
        if not isinstance(parts, tuple | list) or len(parts) != len(space):
            raise InputError(f"{name} is {_shown(given)}. Give a tuple of {len(space)} parts, as in {space}.")
        return np.concatenate([flattened(space[index], part, f"{name}[{index}]") for index, part in enumerate(parts)])
    if isinstance(space, spaces.Box):
        return _finite_vector(given, space.shape, name)
    if isinstance(space, spaces.Discrete):
        given = require_state(given, int(space.start), int(space.n), name)
    elif isinstance(space, spaces.MultiDiscrete | spaces.MultiBinary):
        numbers = _finite_vector(given, space.shape, name).reshape(space.shape)
        given = numbers.clip(-(2**31), 2**31).astype(np.int64)
        if (given != numbers).any() or given not in space:
            raise InputError(f"{name} is {_shown(numbers.tolist())}. Give whole numbers that are in {space}.")
    elif given not in space:
        raise InputError(f"{name} is {_shown(given)}. Give one that is in {space}.")
    return np.asarray(spaces.flatten(space, given), dtype=np.float32)


def require_flat(space: spaces.Space[Any], given: Any, name: str) -> np.ndarray:
    vector = _finite_vector(given, (spaces.flatdim(space),), name)
    try:
        whole = np.array_equal(flattened(space, spaces.unflatten(space, vector)), vector)
    except (ValueError, IndexError, InputError):
        whole = False
    if not whole:
        advice = f"Give what gymnasium.spaces.flatten makes of an observation in {space}: a discrete part is one-hot."
        raise InputError(f"{name} is {_shown(vector.tolist())}. {advice}")
    return vector


def _finite_vector(given: Any, shape: tuple[int, ...], name: str) -> np.ndarray:
    if (array := _numbers(given)) is None:
        raise InputError(f"{name} is {_shown(given)}. Give an array of numbers, of the shape {shape}.")
    if np.squeeze(array).shape != tuple(size for size in shape if size != 1) and array.shape != (np.prod(shape),):
        raise InputError(f"{name} has the shape {array.shape}. Give one of the shape {shape}.")
    for index in np.flatnonzero(~(np.abs(array.astype(np.float64)) <= np.finfo(np.float32).max))[:1]:
        raise InputError(f"{name} has {array.flat[index]} at index {index}. Give finite numbers that fit a float32.")
    return array.astype(np.float32).ravel()


def _numbers(given: Any) -> np.ndarray | None:
    try:
        array = np.asarray(given)
    except (ValueError, TypeError):
        return None
    return array if array.dtype.kind in "biuf" else None


def _shown(given: Any) -> str:
    return reprlib.repr(given.tolist() if isinstance(given, np.ndarray | np.generic) else given)

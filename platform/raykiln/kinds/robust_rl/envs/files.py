"""The user's finite model, and Wasserstein's costs, from files."""

import contextlib
import json
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from raykiln.errors import InputError
from raykiln.kinds.robust_rl.tabular.model import LARGEST_REWARD, Mdp

_SPARSE = ("state", "action", "next_state", "probability")
_SUM_TOLERANCE = 1e-6
_MOST_GIB = {".json": 1, ".npy": 8, ".npz": 8}
"""Unpacked. Parsing JSON takes several times its size."""
_FORBIDDEN = ("-inf", "-infinity")
_HOW_TO_FORBID = 'To forbid an action, give it the reward "-inf".'


class _Wrong(Exception):
    """The message goes on from the file's name."""


def read_mdp(path: Path) -> Mdp:
    try:
        return _checked_model(_read(path, (".json", ".npz")))
    except _Wrong as error:
        raise InputError.at("env.mdp", f"{path}{error}") from None


def read_cost(given: str | list[list[float]], states: int) -> np.ndarray:
    try:
        cost = _numbers("the cost", _read(Path(given), (".json", ".npy")) if isinstance(given, str) else given)
        if cost.shape != (states, states):
            raise _Wrong(
                f" has the shape {cost.shape}. Give one of {(states, states)}, as the model has {states} states."
            )
        for i, j in np.argwhere(~np.isfinite(cost) | np.where(np.eye(states), cost != 0, cost <= 0))[:1]:
            raise _Wrong(f": [{i}][{j}] is {cost[i, j]:g}. Staying must cost 0, and every move more than 0.")
    except _Wrong as error:
        raise InputError.at("uncertainty.cost", f"{given if isinstance(given, str) else 'the table'}{error}") from None
    return cost


def _read(path: Path, endings: tuple[str, ...]) -> Any:
    if path.suffix.lower() not in endings:
        raise _Wrong(f" is not a {' or '.join(endings)} file. Save it as one.")
    try:
        if (size := unpacked_bytes(path) / 2**30) > (most := _MOST_GIB[path.suffix.lower()]):
            raise _Wrong(f" holds {size:,.1f} GiB, and the limit is {most}. Save a smaller or a sparse model, as .npz.")
        if path.suffix.lower() == ".json":
            return json.loads(path.read_bytes(), parse_int=float)  # NumPy takes no whole number as long as -10**30.
        with path.open("rb") as file:
            loaded = np.load(file, allow_pickle=False)
            return dict(loaded) if isinstance(loaded, Mapping) else loaded
    except OSError as error:
        raise _Wrong(f" cannot be read: {error.strerror or error}. Relative paths start at the job file.") from None
    except json.JSONDecodeError as error:
        raise _Wrong(f" is damaged or cut off: {error}. Save it again, as JSON. {_HOW_TO_FORBID}") from None
    except (ValueError, EOFError, MemoryError, RecursionError, zipfile.BadZipFile, zlib.error) as error:
        raise _Wrong(
            f" is damaged or cut off: {str(error).partition('. ')[0]}. Save it again, with plain numbers."
        ) from None


def unpacked_bytes(path: Path) -> int:
    with contextlib.suppress(OSError, ValueError, zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        return sum(member.file_size for member in archive.infolist())
    return path.stat().st_size


def _numbers(name: str, value: Any, advice: str = "") -> np.ndarray:
    try:
        array = np.asarray(value)
    except ValueError:
        raise _Wrong(f": {_ragged(name, value)}. Give every row one length.") from None
    if array.dtype.kind not in "iuf":
        problem = f"{name} holds something that is not a number. Write plain numbers, with no quotes or null."
        raise _Wrong(f": {problem} {advice}".rstrip())
    return array.astype(np.float64, copy=False)


def _ragged(name: str, value: Any) -> str:
    level = {name: value}
    while True:
        sizes = {
            place: f"{len(each)} entries" if isinstance(each, list) else "one number" for place, each in level.items()
        }
        first = next(iter(sizes))
        if odd := next((place for place in sizes if sizes[place] != sizes[first]), None):
            return f"{odd} has {sizes[odd]}, and {first} has {sizes[first]}"
        if not all(isinstance(each, list) and each for each in level.values()):
            return f"{name} is not a table"
        level = {f"{place}[{index}]": item for place, each in level.items() for index, item in enumerate(each)}


def _checked_model(content: Any) -> Mdp:
    names = list(content) if isinstance(content, dict) else []
    if "r" not in names or not ("P" in names or set(_SPARSE) <= set(names)):
        advice = f"Give r with P, or r with {', '.join(_SPARSE)} for a sparse model."
        raise _Wrong(f" holds {', '.join(names) or 'no named arrays'}. {advice}")
    rewards = _rewards(content["r"])
    states, actions = rewards.shape
    rows, successors, weights = (_dense if "P" in names else _sparse)(content, states, actions)
    if len(forbidden := np.flatnonzero(np.isneginf(rewards))):
        # A forbidden action leads nowhere, so the file need not give its row. The model has one for every action.
        kept = np.isfinite(rewards).ravel()[rows]
        rows, successors = np.r_[rows[kept], forbidden], np.r_[successors[kept], forbidden // actions]
        weights = np.r_[weights[kept], np.ones(len(forbidden))]

    for entry in np.flatnonzero(~np.isfinite(weights) | (weights < 0))[:1]:
        place = "state {}, action {}".format(*divmod(rows[entry], actions))
        raise _Wrong(f": P of {place}, next state {successors[entry]} is {weights[entry]:g}. Give a probability.")
    sums = np.bincount(rows, weights, rewards.size)
    if len(wrong := np.flatnonzero(np.abs(sums - 1) > _SUM_TOLERANCE)):
        place = "state {}, action {}".format(*divmod(wrong[0], actions))
        others = f", and {len(wrong) - 1} more rows are off too" * (len(wrong) > 1)
        raise _Wrong(f": P of {place} sums to {sums[wrong[0]]:.8g}{others}. Make each row sum to 1.")
    return Mdp.from_entries(rewards, rows, successors, weights)


def _rewards(given: Any) -> np.ndarray:
    if isinstance(given, list):  # Strict JSON has no number for infinity.
        given = [[_spelled(each) for each in row] if isinstance(row, list) else row for row in given]
    rewards = _numbers("r", given, _HOW_TO_FORBID)
    if rewards.ndim != 2 or not rewards.size:
        raise _Wrong(f": r has the shape {rewards.shape}. Give r[state][action].")
    for state, action in np.argwhere(~(rewards <= LARGEST_REWARD))[:1]:
        advice = f"Give a number up to {LARGEST_REWARD:g}. {_HOW_TO_FORBID}"
        raise _Wrong(f": r of state {state}, action {action} is {rewards[state, action]}. {advice}")
    allowed = rewards >= -LARGEST_REWARD
    for state in np.flatnonzero(~allowed.any(axis=1))[:1]:
        advice = "Allow one of them. To keep out of the state, forbid the actions that lead there."
        raise _Wrong(f": r forbids every action of state {state}, as each pays under {-LARGEST_REWARD:g}. {advice}")
    if 0 < (largest := np.abs(rewards[allowed]).max()) < 1 / LARGEST_REWARD:
        raise _Wrong(f": no reward is larger than {largest:g}. Scale them up to at least {1 / LARGEST_REWARD:g}.")
    return np.where(allowed, rewards, -np.inf)


def _spelled(reward: Any) -> Any:
    return -np.inf if isinstance(reward, str) and reward.lower() in _FORBIDDEN else reward


def _dense(content: Mapping[str, Any], states: int, actions: int) -> tuple[np.ndarray, ...]:
    table = _numbers("P", content["P"])
    if table.shape != (states, actions, states):
        wanted = f"As r has {states} states and {actions} actions, give P[state][action][next state]"
        raise _Wrong(f": P has the shape {table.shape}. {wanted} of the shape {(states, actions, states)}.")
    table = table.reshape(-1, states)
    rows, successors = table.nonzero()
    return rows, successors, table[rows, successors]


def _sparse(content: Mapping[str, Any], states: int, actions: int) -> tuple[np.ndarray, ...]:
    columns = {name: _numbers(name, content[name]) for name in _SPARSE}
    if any(column.shape != (columns["state"].size,) for column in columns.values()):
        shapes = ", ".join(f"{name} {column.shape}" for name, column in columns.items())
        raise _Wrong(f" has the shapes {shapes}. Give four lists of one length.")
    for name, count in zip(_SPARSE, (states, actions, states), strict=False):
        column = columns[name]
        for entry in np.flatnonzero((column != column.round()) | (column < 0) | (column >= count))[:1]:
            raise _Wrong(
                f": {name}[{entry}] is {column[entry]:g}. By r's shape, give a whole number from 0 to {count - 1}."
            )
    rows = (columns["state"] * actions + columns["action"]).astype(np.int64)
    return rows, columns["next_state"].astype(np.int64), columns["probability"]

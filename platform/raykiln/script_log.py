"""`raykiln.log`, with which a script reports its metrics. It imports nothing but the standard library."""

import json
import operator
import os
import time
from collections.abc import Mapping
from typing import Any, SupportsFloat, SupportsIndex

FILE_VARIABLE = "RAYKILN_METRICS_FILE"
LONGEST_NAME = 250
STEPS = range(2**63)
"""Both limits are MLflow's."""


def log(metrics: Mapping[str, SupportsFloat], step: SupportsIndex | None = None) -> None:
    """Report numbers by name, from a job of kind `script`. Outside one it does nothing.

    A value is a number, or a tensor or an array that holds one. Without `step`, each name counts on by one.
    Every rank may call it: of each name, the values of the lowest rank that logs it count.
    """
    if not (path := os.environ.get(FILE_VARIABLE)):
        return
    if not isinstance(metrics, Mapping):
        example = 'raykiln.log({"loss": 0.5}, step=1)'
        raise TypeError(f"raykiln.log takes a dict, as in {example}, and got {type(metrics).__name__}.")
    values = {_name(name): _number(name, value) for name, value in metrics.items()}
    append(path, {"step": None if step is None else _step(step), "time": time.time(), "metrics": values})


def append(path: str, record: Mapping[str, Any]) -> None:
    """In one write, so that threads and child processes cannot mix their lines, and a kill loses none."""
    with open(path, "ab", buffering=0) as file:
        file.write(f"{json.dumps(record)}\n".encode())


def _name(name: object) -> str:
    if not (isinstance(name, str) and name.strip() and name.isprintable() and len(name) <= LONGEST_NAME):
        raise ValueError(f"raykiln.log: a name is one line of up to {LONGEST_NAME} characters, and got {name!r:.80}.")
    return name


def _number(name: str, value: Any) -> float:
    try:
        return float(_plain(value).__float__())
    except (AttributeError, TypeError, ValueError, RuntimeError, OverflowError):
        if shape := tuple(getattr(value, "shape", ())):
            problem = f"has the shape {shape}. Log one number, such as its .mean()"
        else:
            problem = f"is {value!r:.80}, which is no number. Leave it out, or print it"
        raise TypeError(f"raykiln.log: {name!r} {problem}.") from None


def _step(step: Any) -> int:
    try:
        plain = _plain(step)
        whole = int(plain) if isinstance(plain, float) and plain.is_integer() else operator.index(plain)
        if whole in STEPS:
            return whole
    except (TypeError, ValueError, RuntimeError):
        pass
    raise ValueError(f"raykiln.log: step is a whole number from 0 up, and got {step!r:.80}.")


def _plain(value: Any) -> Any:
    """Unlike `float`, `item` takes an array of one number, and does not warn about a tensor's gradient."""
    return value.item() if hasattr(value, "item") else value

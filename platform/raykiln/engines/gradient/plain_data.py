"""What workers send each other, as JSON and safetensors. Their ports take no token, so nothing is unpickled."""

import json
from collections.abc import Iterator
from typing import Any

import numpy as np
import safetensors.torch
import torch

from raykiln.errors import RaykilnError

_TAG = "raykiln.type"


def to_bytes(value: Any) -> bytes:
    """JSON's values, tensors, arrays and Raykiln's errors. A tuple arrives as a list, and a key as text."""
    tensors: dict[str, torch.Tensor] = {}

    def describe(part: Any) -> Any:
        if isinstance(part, np.generic):
            return part.item()
        if isinstance(part, RaykilnError):
            return {_TAG: "error", "class": type(part).__name__, "message": str(part)}
        if not isinstance(part, torch.Tensor | np.ndarray):
            raise TypeError(f"Workers exchange numbers, text, lists, dicts and tensors, not a {type(part).__name__}.")
        tensor = torch.from_numpy(part.copy()) if isinstance(part, np.ndarray) else part.detach().cpu()
        tensors[name := str(len(tensors))] = tensor.clone(memory_format=torch.contiguous_format)
        return {_TAG: "array" if isinstance(part, np.ndarray) else "tensor", "name": name}

    structure = as_tensor(json.dumps(value, default=describe).encode())
    return safetensors.torch.save({**tensors, "structure": structure})


def from_bytes(data: bytes) -> Any:
    tensors = safetensors.torch.load(data)

    def rebuild(part: dict[str, Any]) -> Any:
        if _TAG not in part:
            return part
        if part[_TAG] == "error":
            return {each.__name__: each for each in _family(RaykilnError)}[part["class"]](part["message"])
        return tensors[part["name"]].numpy() if part[_TAG] == "array" else tensors[part["name"]]

    return json.loads(tensors["structure"].numpy().tobytes(), object_hook=rebuild)


def as_tensor(data: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def _family(error: type[RaykilnError]) -> Iterator[type[RaykilnError]]:
    yield error
    for child in error.__subclasses__():
        yield from _family(child)

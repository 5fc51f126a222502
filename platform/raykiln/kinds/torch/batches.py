"""From samples to a batch, and from a batch to the model's arguments and the target."""

import copy
import dataclasses
import inspect
import numbers
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import default_collate

from raykiln.errors import InputError, suggest

TARGET_KEYS = ("labels", "label", "target", "targets", "y")


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """A copy of nested tuples, lists, dicts and dataclasses, with `function` applied to all else."""
    if hasattr(tree, "to") and not isinstance(tree, Mapping):  # A tensor, or a packed sequence or a graph.
        return function(tree)
    if isinstance(tree, tuple | list):
        parts = [map_leaves(function, each) for each in tree]
        return type(tree)(*parts) if hasattr(tree, "_fields") else type(tree)(parts)
    if isinstance(tree, MutableMapping):
        mapped = copy.copy(tree)
        for key, value in tree.items():
            mapped[key] = map_leaves(function, value)
        return mapped
    if isinstance(tree, SimpleNamespace) or (dataclasses.is_dataclass(tree) and hasattr(tree, "__dict__")):
        holder = copy.copy(tree)
        vars(holder).update(map_leaves(function, vars(tree)))
        return holder
    return function(tree)


def leaves(tree: Any) -> list[Any]:
    found: list[Any] = []
    map_leaves(lambda leaf: (found.append(leaf), leaf)[1], tree)  # type: ignore[func-returns-value]
    return found


def map_tensors(function: Callable[[Tensor], Tensor], tree: Any) -> Any:
    return map_leaves(lambda leaf: function(leaf) if isinstance(leaf, Tensor) else leaf, tree)


def to_device(tree: Any, device: torch.device) -> Any:
    def move(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return leaf.to(device, non_blocking=device.type != "cpu")
        return leaf.to(device) if hasattr(leaf, "to") else leaf

    return map_leaves(move, tree)


def stack(samples: Sequence[Any], real: torch.dtype) -> Any:
    """PyTorch's own collate, but a list of numbers is a vector, and doubles get the model's type, `real`."""
    first = samples[0]
    if isinstance(first, Mapping):
        return {key: _stack_field([each[key] for each in samples], real, repr(key)) for key in first}
    if is_parts(first):
        columns = enumerate(zip(*samples, strict=True))
        return [_stack_field(column, real, f"part {index}") for index, column in columns]
    return _stack_field(samples, real, "value")


def is_parts(sample: Any) -> bool:
    """Whether it is an input and a target, say, and not one vector."""
    return isinstance(sample, tuple | list) and not (len(sample) > 2 and _is_numbers(sample))


def _stack_field(values: Sequence[Any], real: torch.dtype, name: str) -> Any:
    first = values[0]
    if isinstance(first, list) and all(isinstance(word, str) for each in values for word in each):
        return list(values)
    if isinstance(first, Mapping | tuple | list) and not _is_numbers(first):
        return stack(values, real)
    if isinstance(first, list | tuple):
        values = [np.asarray(each) for each in values]
    if isinstance(values[0], Tensor | np.ndarray) and len(shapes := {tuple(each.shape) for each in values}) > 1:
        found = " and ".join(str(list(each)) for each in sorted(shapes)[:2])
        raise InputError.at("task", f"the samples' {name} has the shapes {found}. Give a `collate` that pads them.")
    if not isinstance(values[0], Tensor | np.ndarray | np.generic | numbers.Real):
        return list(values)  # Such as a text, or a column of a data set that the model does not use.
    return as_real(default_collate(list(values)), real)


def _is_numbers(value: Any) -> bool:
    return isinstance(value, list | tuple) and all(
        isinstance(each, numbers.Real) or _is_numbers(each) for each in value
    )


def as_real(value: Any, real: torch.dtype) -> Any:
    return value.to(real) if isinstance(value, Tensor) and value.dtype == torch.float64 else value


def real_type(model: nn.Module) -> torch.dtype:
    return torch.float64 if any(each.dtype == torch.float64 for each in model.parameters()) else torch.float32


def target_key(keys: Any, given: str | None) -> str | None:
    return given if given in keys else next((key for key in TARGET_KEYS if key in keys and not given), None)


class Caller:
    """Hands a batch to a model in the way that its `forward` asks for."""

    def __init__(self, model: nn.Module, target: str | None) -> None:
        every = inspect.signature(model.forward).parameters.values()
        named = [each for each in every if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
        self._target, self._names = target, {each.name for each in named}
        self._required = [each.name for each in named if each.default is each.empty]
        self._takes_any_key = any(each.kind is each.VAR_KEYWORD for each in every)
        first = f"{named[0].name} {named[0].annotation}".lower() if named else ""
        self.first_name = named[0].name if named else None
        self._takes_whole = len(named) == 1 and not any(each.kind is each.VAR_POSITIONAL for each in every)
        self._wants_dict = first.startswith("batch ") or "dict" in first or "mapping" in first

    def split(self, batch: Any, *, blind: bool = False) -> tuple[tuple[Any, ...], dict[str, Any], Any]:
        """The model's arguments, its keyword arguments, and the target. A batch that has no target is its own.

        `blind` says that the target is only a stand-in.
        """
        if isinstance(batch, Mapping):
            if (key := target_key(batch, self._target)) is None:
                if self._target:
                    advice = suggest(self._target, map(str, batch))
                    raise InputError.at("task", f"a batch has no {self._target!r}, which `target` names. {advice}")
                return *self._by_name(batch), batch
            arguments, options = self._by_name({name: each for name, each in batch.items() if name != key}, key)
            # Hugging Face's models compute their loss from `labels`, and an encoder-decoder its decoder's input.
            wanted = key if key in self._required else "labels" if "labels" in self._names and not blind else None
            return arguments, options | ({wanted: batch[key]} if wanted else {}), batch[key]
        parts = list(batch) if isinstance(batch, tuple | list) else [batch]
        inputs = parts[0] if len(parts) <= 2 else tuple(parts[:-1])
        if isinstance(inputs, Mapping):
            return *self._by_name(inputs), parts[-1]
        spread = type(inputs) in (tuple, list) and not self._takes_whole and not isinstance(inputs[0], str)
        return tuple(inputs) if spread else (inputs,), {}, parts[-1]

    def _by_name(self, inputs: Mapping[str, Any], *others: str) -> tuple[tuple[Any, ...], dict[str, Any]]:
        tensors = [name for name, each in inputs.items() if isinstance(each, Tensor)]
        taken = [name for name in inputs if name in self._names or (self._takes_any_key and name in tensors)]
        missing = [name for name in self._required if name not in inputs and name not in others]
        if taken and not missing:
            return (), {name: inputs[name] for name in taken}
        if len(missing) > 1:
            found = f"the model's forward needs {', '.join(missing)}, and a batch has {', '.join(map(str, inputs))}"
            raise InputError.at("task", f"{found}. Use the same names in both.")
        return (inputs[tensors[0]] if len(tensors) == 1 and not self._wants_dict else inputs,), {}


def describe(tree: Any) -> str:
    """For messages, as in `(float32 [8, 2], int64 [8])`."""
    if isinstance(tree, Tensor):
        return f"{str(tree.dtype).removeprefix('torch.')} {list(tree.shape)}"
    if isinstance(tree, Mapping):
        return "{" + ", ".join(f"{key}: {describe(each)}" for key, each in tree.items()) + "}"
    if isinstance(tree, tuple | list) and len(tree) <= 4:
        return f"({', '.join(map(describe, tree))})"
    return type(tree).__name__

"""What a task's samples look like, so that new data can be put into the same form."""

import json
import math
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from raykiln.errors import InputError
from raykiln.kinds.torch.batches import is_parts, target_key

Layout = Literal["x", "(x,)", "(*x, y)", "((*x), y)", "({x}, y)", "{x, y}"]

PREPARE = "Give it in the form that the task's samples have, or give TorchTask a `prepare` that makes that form."
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_FAR = 5
"""Widths of the range that the samples showed."""


@dataclass(frozen=True)
class Field:
    """One part of a sample, as some of the task's samples showed it."""

    holder: Literal["tensor", "array", "python", "text", "other"]
    dtype: str = ""
    shape: Sequence[int | None] = ()
    """None for an axis whose length varies."""
    low: float = 0.0
    high: float = 0.0
    finite: bool = True
    pixel_divisor: int | None = None
    """255 if all values were 255ths up to 1, and 1 if they were whole numbers up to 255."""

    @classmethod
    def of(cls, values: Sequence[Any]) -> "Field":
        first = values[0]
        if isinstance(first, str):
            return cls("text")
        if not isinstance(first, Tensor | np.ndarray | np.generic | numbers.Real | list | tuple):
            return cls("other")
        try:
            tensors = [each if isinstance(each, Tensor) else torch.from_numpy(np.array(each)) for each in values]
            shape = [axis[0] if len(set(axis)) == 1 else None for axis in zip(*(t.shape for t in tensors), strict=True)]
            every = torch.cat([each.detach().cpu().reshape(-1) for each in tensors])
        except (TypeError, ValueError, RuntimeError):
            return cls("other")
        if every.is_complex():
            return cls("other")
        seen = every.double()[every.isfinite()]
        low, high = (seen.min().item(), seen.max().item()) if len(seen) else (0.0, 0.0)
        fits = (by for by in (1, 255) if low >= 0 and high * by <= 255 and _are_whole(seen * by))
        holder: Any = "tensor" if isinstance(first, Tensor) else "array" if hasattr(first, "dtype") else "python"
        dtype = str(tensors[0].dtype).removeprefix("torch.")
        return cls(holder, dtype, shape, low, high, len(seen) == len(every), next(fits, None))

    @property
    def is_numeric(self) -> bool:
        return bool(self.dtype)

    @property
    def size(self) -> int | None:
        return None if None in self.shape or not self.is_numeric else math.prod(each or 0 for each in self.shape)

    def is_far_from(self, value: Any) -> bool:
        if not (self.is_numeric and "float" in self.dtype and (tensor := torch.as_tensor(value)).numel()):
            return False
        margin = _FAR * (self.high - self.low)
        return bool(margin and (tensor.max() > self.high + margin or tensor.min() < self.low - margin))

    def blank(self, shape: Sequence[int | None]) -> Any:
        """A stand-in for a target that the input lacks."""
        if not self.is_numeric:
            return "" if self.holder == "text" else None
        return self._held(np.full([1 if each is None else each for each in shape], max(0.0, self.low)))

    def examples(self, count: int) -> np.ndarray:
        values = np.linspace(self.low, self.high, count * (self.size or 0))
        dtype = "float32" if self.dtype == "bfloat16" else self.dtype
        return values.reshape(count, *(each or 0 for each in self.shape)).astype(dtype)

    def value(self, given: Any, name: str) -> Any:
        """`given`, as a sample would hold it. `name` is for messages."""
        if not self.is_numeric:
            return str(given) if self.holder == "text" else given
        array = self._pixels(given) if isinstance(given, Image.Image) else _as_numbers(given, name)
        if array.dtype == np.uint8 and "float" in self.dtype:
            array = array.astype("float32") / (self.pixel_divisor or 1)
            if self.is_far_from(array):
                found = f"{name} has pixels up to {array.max():g}, and the model learned from {self.range_words()}"
                raise InputError(f"{found}. {PREPARE}")
        if self.finite and not np.isfinite(array).all():
            raise InputError(f"{name} has a value that is empty or not finite. Fill it in, or remove its row.")
        if "float" not in self.dtype and not _fits(array, self.dtype):
            raise InputError(f"{name} has values that are not {self.dtype}, as the task's are. {PREPARE}")
        return self._held(self._shaped(array, name))

    def range_words(self) -> str:
        return f"values of about {self.low:.3g} to {self.high:.3g}"

    def _shaped(self, array: np.ndarray, name: str) -> np.ndarray:
        own, given = list(self.shape), list(array.shape)
        if array.size == self.size:
            if array.ndim <= 1 or [each for each in given if each != 1] == [each for each in own if each != 1]:
                return array.reshape([each or 0 for each in own])
        elif len(given) == len(own) and (len(own) > 1 or None in own or "float" not in self.dtype):
            # A model may well take a larger picture, or a longer text.
            return array
        elif len(given) == len(own) - 1 and own[0] == 1:
            return array[None]
        shape = str(own).replace("None", "any")
        raise InputError(f"{name} has the shape {given} in each row, and the task's has {shape}. {PREPARE}")

    def _pixels(self, image: Image.Image) -> np.ndarray:
        if image.mode.startswith(("I", "F")):
            raise InputError("The image has over 8 bits a pixel. Save it with 8, or give TorchTask a `prepare` for it.")
        if self.pixel_divisor is None:
            found = f"The model learned from {self.range_words()}, so it is not known how to scale this image"
            raise InputError(f"{found}. Give TorchTask a `prepare` that turns an image into an input.")
        planes = self.shape if len(self.shape) == 3 else (1,)
        first = planes[0] in _MODES
        if (mode := _MODES.get(planes[0 if first else -1] or 0)) is None:
            raise InputError(f"The task's samples have the shape {list(self.shape)}, which is no image's. {PREPARE}")
        if mode != "RGBA" and image.has_transparency_data and np.array(image.convert("RGBA"))[..., 3].min() < 255:
            raise InputError("The image is partly transparent, and the model takes no alpha. Give it a background.")
        array = np.array(image.convert(mode))
        if len(self.shape) == 1:
            return array.reshape(-1)
        return array.transpose(2, 0, 1) if first and array.ndim == 3 else array

    def _held(self, array: np.ndarray) -> Any:
        tensor = torch.from_numpy(np.array(array, order="C")).to(getattr(torch, self.dtype))
        if self.holder == "tensor":
            return tensor
        return tensor.numpy()[()] if self.holder == "array" else tensor.tolist()


def _are_whole(values: Tensor) -> bool:
    return bool(((values - values.round()).abs() < 1e-3).all())


def _fits(array: np.ndarray, dtype: str) -> bool:
    with np.errstate(invalid="ignore"):
        return bool((array.astype(dtype) == array).all())


def _as_numbers(given: Any, name: str) -> np.ndarray:
    try:
        if isinstance(given, Tensor):
            given = (given.float() if given.dtype == torch.bfloat16 else given).detach().cpu()
        array = np.asarray(json.loads(given) if isinstance(given, str) else given)
        if array.dtype == object:  # As Parquet gives a list of lists.
            array = np.array([_as_numbers(each, name) for each in array])
        if array.dtype.kind in "biuf":
            return array
    except (ValueError, TypeError):
        pass
    raise InputError(f"{name} has {str(given)[:40]!r}, and the model takes numbers there. {PREPARE}")


@dataclass(frozen=True)
class Form:
    layout: Layout
    inputs: Mapping[str, Field]
    """By key, or by place in a tuple."""
    needed: Sequence[str]
    """The inputs that are known to reach the model."""
    target: Field | None
    target_key: str | None
    target_follows: str | None
    """The input whose length the target has, as a label for each token does."""

    @classmethod
    def of(cls, samples: Sequence[Any], target: str | None, used: Sequence[str] | None) -> "Form":
        """`used` are the keys of a dict that the model takes. None says that it takes all the numbers."""
        layout, key = _layout(samples[0]), None
        if layout == "{x, y}":
            key = target_key(samples[0], target) or target_key(samples[0], None)
        inputs, targets = zip(*(_parts(each, layout, key) for each in samples), strict=True)
        shared = [name for name in inputs[0] if all(name in each for each in inputs)]
        fields = {name: Field.of([each[name] for each in inputs]) for name in shared}
        field = None if targets[0] is None else Field.of(targets)
        uneven = [name for name, each in fields.items() if field and None in field.shape and None in each.shape]
        needed = [
            name
            for name, each in fields.items()
            if "{" not in layout or (each.is_numeric if used is None else name in used)
        ]
        return cls(layout, fields, needed, field, key, next(iter(uneven), None))

    @classmethod
    def from_json(cls, values: Mapping[str, Any]) -> "Form":
        inputs = {name: Field(**each) for name, each in values["inputs"].items()}
        return cls(**{**values, "inputs": inputs, "target": values["target"] and Field(**values["target"])})

    @property
    def is_named(self) -> bool:
        return "{" in self.layout

    def shape_words(self) -> str:
        """For a model that fails on new data, which is let through in any size."""
        shapes = [str(list(each.shape)) for name in self.needed if (each := self.inputs[name]).size]
        return f"In training, each input had the shape {' and '.join(shapes)}. Nothing is resized." * bool(shapes)

    def sample(self, inputs: Mapping[str, Any], target: Any) -> Any:
        """With None for the target it gets a blank one, as the task's `collate` expects one."""
        if target is None and self.target:
            shape = list(self.target.shape)
            if self.target_follows and self.target_follows in inputs:
                shape[shape.index(None)] = len(inputs[self.target_follows])
            target = self.target.blank(shape)
        values = tuple(inputs.values())
        match self.layout:
            case "{x, y}":
                return {**inputs, self.target_key: target} if self.target_key else dict(inputs)
            case "({x}, y)":
                return dict(inputs), target
            case "((*x), y)":
                return values, target
            case "(*x, y)":
                return *values, target
        return values if self.layout == "(x,)" else values[0]

    def named(self, prepared: Any) -> Mapping[str, Any]:
        """What the task's `prepare` gave, by input."""
        if self.is_named:
            return prepared if isinstance(prepared, Mapping) else {self.only_input("`prepare` returns"): prepared}
        return dict(zip(self.inputs, prepared if len(self.inputs) > 1 else [prepared], strict=False))

    def only_input(self, giver: str) -> str:
        if len(names := self.needed or list(self.inputs)) != 1:
            found = f"The model takes {len(names)} inputs ({', '.join(names)}), and {giver} one"
            raise InputError(f"{found}. Give each under its name: in a dict, a .npz or a table.")
        return names[0]


def _layout(sample: Any) -> Layout:
    if isinstance(sample, Mapping):
        return "{x, y}"
    if not is_parts(sample):
        return "x"
    if len(sample) == 2 and isinstance(sample[0], Mapping):
        return "({x}, y)"
    if len(sample) == 2 and isinstance(sample[0], tuple) and not np.isscalar(sample[0][0]):
        return "((*x), y)"
    return "(x,)" if len(sample) == 1 else "(*x, y)"


def _parts(sample: Any, layout: Layout, key: str | None) -> tuple[dict[str, Any], Any]:
    match layout:
        case "{x, y}":
            return {name: each for name, each in sample.items() if name != key}, sample[key] if key else None
        case "({x}, y)":
            return dict(sample[0]), sample[1]
        case "((*x), y)":
            inputs, target = sample
        case "(*x, y)":
            *inputs, target = sample
        case _:
            inputs, target = sample if layout == "(x,)" else [sample], None
    return {f"input {place + 1}": each for place, each in enumerate(inputs)}, target

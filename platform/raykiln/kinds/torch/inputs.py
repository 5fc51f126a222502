"""From arrays, tables and images to samples like the task's own."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas
from PIL import Image
from torch import Tensor

from raykiln.data.columns import numbers, place
from raykiln.data.images import open_image
from raykiln.errors import InputError, suggest
from raykiln.kinds.torch.batches import TARGET_KEYS
from raykiln.kinds.torch.forms import PREPARE, Form
from raykiln.kinds.torch.user_code import UserCode

logger = logging.getLogger(__name__)

IMAGE_ENDINGS = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp")
_UNNAMED = "the input"


class Images(list[Image.Image]):
    """A batch from image files."""

    folder: str
    """Its name is their class."""


def read_image(file: Path) -> Images:
    batch = Images([open_image(file)])
    batch.folder = file.absolute().parent.name
    return batch


@dataclass(frozen=True)
class Choice:
    """Which columns, or arrays of a .npz, are what."""

    columns: Sequence[str] | None
    ignore: Sequence[str] | None
    target: str | None


class Samples:
    def __init__(
        self, form: Form, classes: Sequence[str] | None, prepare: Callable[[Any], Any] | None, code: UserCode
    ) -> None:
        self._form, self._classes, self._prepare, self._code = form, classes, prepare, code
        self._warned: set[str] = set()

    def of(self, batch: Any, choice: Choice, *, with_targets: bool) -> Iterator[Any]:
        if _is_data_set(batch):
            for index in range(len(batch)):
                with self._code.blamed(f"loading sample {index}"):
                    sample = batch[index]
                yield sample
            return
        columns = self._columns(batch)
        target = self._target_name(columns, choice)
        for key, names in (("columns", choice.columns), ("ignore", choice.ignore)):
            _require(columns, names or (), key)
        names = choice.columns or [name for name in columns if name not in (target, *(choice.ignore or ()))]
        if with_targets and self._form.target and target is None:
            raise InputError(_no_target(columns))
        if with_targets and target:
            self._require_plain_classes(batch, target)
        if not names:
            raise InputError(f"There is no input besides the target, {target}. Add what the model takes.")
        inputs: Mapping[str, Any] = {name: columns[name] for name in names}
        inputs = inputs if self._prepare else self._by_input(inputs, batch)
        for row in range(len(next(iter(inputs.values())))):
            try:
                given = self._inputs({name: each[row] for name, each in inputs.items()})
                yield self._form.sample(given, self._target(columns[target][row]) if with_targets and target else None)
            except InputError as error:
                where = f"{place(batch, row)}: " if isinstance(batch, pandas.DataFrame) else ""
                raise InputError(f"{where}{error}") from None

    def _columns(self, batch: Any) -> dict[str, Any]:
        if isinstance(batch, pandas.DataFrame):
            return {str(name): each.to_numpy() for name, each in batch.items()}
        if isinstance(batch, Mapping):
            return dict(batch)
        target = self._form.target_key or TARGET_KEYS[0]
        if isinstance(batch, Images):
            return {_UNNAMED: batch, target: [batch.folder] * len(batch)}
        if isinstance(batch, tuple) and len(batch) == 2:
            return {_UNNAMED: batch[0], target: batch[1]}
        if isinstance(batch, list) and batch and isinstance(batch[0], Mapping):
            return self._columns(pandas.DataFrame(batch))
        return {_UNNAMED: batch}

    def _target_name(self, columns: Mapping[str, Any], choice: Choice) -> str | None:
        if choice.target:
            _require(columns, [choice.target], "target")
            return choice.target
        inputs = (*self._form.inputs, *(choice.columns or ()))
        found = next(
            (each for each in (self._form.target_key, *TARGET_KEYS) if each in columns and each not in inputs), None
        )
        others = columns.keys() - {"x", "y", *(choice.ignore or ())}
        if found == "y" and "x" in columns and others and not (choice.columns or self._form.is_named):
            advice = "Name the target with target=NAME, or the inputs with columns=[…]."
            raise InputError(f"Among {_listed(columns)}, y may be the target or an input like x. {advice}")
        return found

    def _require_plain_classes(self, batch: Any, target: str) -> None:
        """Classes named 1, 10 and 2, as folders are, have the indices 0, 1 and 2."""
        if not (
            isinstance(batch, pandas.DataFrame) and pandas.api.types.is_numeric_dtype(batch.rename(columns=str)[target])
        ):
            return
        for index, name in enumerate(self._classes or ()):
            if name.isdecimal() and int(name) != index:
                found = f"The class named {name} has the index {index}, so the numbers in {target!r} may be either"
                raise InputError(f"{found}. If they are names, add categorical={target}. Give indices in a .npz.")

    def _by_input(self, columns: Mapping[str, Any], batch: Any) -> Mapping[str, Any]:
        form = self._form
        if form.is_named and (found := {name: columns[name] for name in form.inputs if name in columns}):
            if missing := [name for name in form.needed if name not in found]:
                raise InputError(f"The model also takes {', '.join(missing)}, which this input lacks. {PREPARE}")
            return found
        if not form.is_named and len(columns) == len(form.inputs):
            return dict(zip(form.inputs, columns.values(), strict=True))
        if not form.is_named and len(form.inputs) > 1:
            raise InputError(_miscounted(f"{len(form.inputs)} inputs", columns))
        name = form.only_input("this has at most")
        if len(columns) == 1:
            return {name: next(iter(columns.values()))}
        size = form.inputs[name].size
        if not isinstance(batch, pandas.DataFrame) or size != len(columns):
            as_table = isinstance(batch, pandas.DataFrame) and size
            raise InputError(_miscounted(f"{size} numbers" if as_table else "one input", columns))
        return {name: numbers(batch.rename(columns=str), list(columns), allow_empty=not form.inputs[name].finite)}

    def _inputs(self, row: dict[str, Any]) -> Mapping[str, Any]:
        if self._prepare:
            with self._code.blamed("prepare"):
                return self._form.named(self._prepare(row if len(row) > 1 else next(iter(row.values()))))
        values = {}
        for name, given in row.items():
            field, words = self._form.inputs[name], name if len(self._form.inputs) > 1 else _UNNAMED
            values[name] = field.value(given, words)
            if name not in self._warned and field.is_far_from(values[name]):
                self._warned.add(name)
                found = f"Some values of {words} are far from those that the model learned from: {field.range_words()}"
                logger.warning(
                    "%s. If the task scales its data, scale these too, or give TorchTask a `prepare`.", found
                )
        return values

    def _target(self, given: Any) -> Any:
        field, classes = self._form.target, self._classes
        if field is None:
            return None
        if classes and field.is_numeric and isinstance(given, str):
            if given not in classes:
                raise InputError(f"{given!r} is not one of the model's classes. {suggest(given, classes)}")
            given = classes.index(given)
        return field.value(given, "the target")


def _is_data_set(batch: Any) -> bool:
    arrays = list | tuple | Mapping | np.ndarray | Tensor | pandas.DataFrame | pandas.Series
    return not isinstance(batch, arrays) and hasattr(batch, "__getitem__")


def _require(columns: Mapping[str, Any], names: Sequence[str], key: str) -> None:
    for name in names:
        if name not in columns:
            raise InputError.at(key, f"the input has no {name!r}. {suggest(name, columns)}")


def _listed(columns: Mapping[str, Any]) -> str:
    names = list(columns)
    return ", ".join(names if len(names) <= 8 else [*names[:4], "…", *names[-3:]])


def _miscounted(wanted: str, columns: Mapping[str, Any]) -> str:
    advice = "Leave some out with ignore=[…], or name the model's in order with columns=[…]."
    return f"The model takes {wanted}, and this has {len(columns)}: {_listed(columns)}. {advice}"


def _no_target(columns: Mapping[str, Any]) -> str:
    if _UNNAMED in columns:
        return "An array alone has no targets. Save the inputs and `labels` together in a .npz."
    return f"It is not known which of {_listed(columns)} is the target. Name it with target=NAME."

"""A model's input in batches, and its answers as rows."""

import contextlib
import inspect
import itertools
import json
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any, Literal, TypeVar

import numpy as np
import pandas

from raykiln.data.arrays import array_header
from raykiln.data.columns import numbers, place, require_columns
from raykiln.data.reading import read_chunks, read_table
from raykiln.data.settings import TableFormat
from raykiln.errors import InputError
from raykiln.plugins.options import Fields, fields_of

ARRAY_ENDINGS = (".npy", ".npz")
_MOST_BATCH_BYTES = 64 << 20

T = TypeVar("T")


def reading_fields(read: Callable[..., Any]) -> Fields:
    """A `read` that takes `**table` takes the keys of the table reader."""
    passes_on = any(each.kind is each.VAR_KEYWORD for each in inspect.signature(read).parameters.values())
    table = {name: (each.annotation, each) for name, each in TableFormat.model_fields.items()} if passes_on else {}
    return {**table, **fields_of(read)}


def read_batches(
    file: Path, rows: int | None, types: Mapping[str, Literal["number", "text"]], table: Mapping[str, Any]
) -> Iterator[Any]:
    if file.suffix.lower() in ARRAY_ENDINGS:
        yield from _arrays(file, rows)
    elif rows is None:
        yield read_table(file, TableFormat(**table), types=types)
    else:
        yield from read_chunks(file, TableFormat(**table), rows=rows, types=types)


class _Rows:
    """An array in NumPy's format, read from its start. NumPy itself maps no member of a .npz into memory."""

    def __init__(self, stream: IO[bytes]) -> None:
        self.shape, by_columns, self._type = array_header(stream, "The file")
        self._stream, self.row_bytes = stream, self._type.itemsize * int(np.prod(self.shape[1:]))
        self._whole = self._take(self.shape[0], "F") if by_columns else None

    def next(self, start: int, count: int) -> np.ndarray:
        return self._take(count, "C") if self._whole is None else self._whole[start : start + count].copy()

    def _take(self, count: int, order: Literal["C", "F"]) -> np.ndarray:
        values = np.frombuffer(self._stream.read(count * self.row_bytes), self._type)
        return values.reshape((count, *self.shape[1:]), order=order).astype(self._type.newbyteorder("="))


def _arrays(file: Path, rows: int | None) -> Iterator[Any]:
    single = file.suffix.lower() == ".npy"
    try:
        with contextlib.ExitStack() as stack:
            if single:
                arrays = {"the array": _Rows(stack.enter_context(file.open("rb")))}
            else:
                archive = stack.enter_context(zipfile.ZipFile(file))
                members = {name.removesuffix(".npy"): archive.open(name) for name in archive.namelist()}
                arrays = {name: _Rows(stack.enter_context(each)) for name, each in members.items()}
            total = _common_length({name: each.shape for name, each in arrays.items()})
            fitting = _MOST_BATCH_BYTES // max(1, sum(each.row_bytes for each in arrays.values()))
            step = max(1, min(rows, fitting) if rows else total)
            for start in range(0, total, step):
                batch = {name: each.next(start, min(step, total - start)) for name, each in arrays.items()}
                yield batch["the array"] if single else batch
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error):
        raise InputError(f"This is not a whole {file.suffix} file. Save it again with NumPy.") from None


def _common_length(shapes: Mapping[str, tuple[int, ...]]) -> int:
    if len(lengths := {shape[:1] for shape in shapes.values()}) != 1 or () in lengths:
        found = ", ".join(f"{name} is {shape}" for name, shape in shapes.items()) or "it has no array"
        raise InputError(f"Every array needs one row for each sample, and {found}. Save only those that have.")
    return lengths.pop()[0]


def length_of(batch: Any) -> int | None:
    """None for a batch of a kind's own type."""
    if isinstance(batch, Mapping):
        return length_of(next(iter(batch.values()), None))
    return len(batch) if isinstance(batch, pandas.DataFrame | np.ndarray | list) else None


def has_values(batch: Any, name: str) -> bool:
    return isinstance(batch, Mapping | pandas.DataFrame) and (name in batch or f"{name}_0" in batch)


def values_in(batch: Any, name: str) -> np.ndarray:
    """One value for each row: an array of that name, a column whose cells may be lists, or NAME_0, NAME_1 and so on."""
    if not isinstance(batch, pandas.DataFrame):
        if not (isinstance(batch, Mapping) and name in batch):
            found = f"has {', '.join(map(str, batch))}" if isinstance(batch, Mapping) else "is one array with no name"
            raise InputError(f"The input {found}. Give a table or a .npz file that has {name!r}.")
        return as_array(batch[name])
    if name not in batch and f"{name}_0" in batch:
        names = itertools.takewhile(batch.__contains__, (f"{name}_{index}" for index in itertools.count()))
        return numbers(batch, list(names))
    require_columns(batch, [name])
    if pandas.api.types.is_numeric_dtype(batch[name]) and not batch[name].hasnans:
        return np.asarray(batch[name])
    return as_array([_cell(each) for each in batch[name]])


def as_array(rows: Any) -> np.ndarray:
    """Rows that are not all numbers of one shape stay as they are, so that an error can name the one at fault."""
    with contextlib.suppress(ValueError):
        if (array := np.asarray(rows)).dtype.kind in "biuf":
            return array
    return np.fromiter(rows, object)


def _cell(value: Any) -> Any:
    """A table of text holds a list as JSON, and one cell that is no number makes its whole column text."""
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(value) if isinstance(value, str) else None if value is pandas.NA else value
    return value


def row_by_row(batch: Any, function: Callable[..., T], *columns: Sequence[Any] | np.ndarray) -> list[T]:
    """`function` of each row's values in `columns`. An input error gets the row's file and line."""
    if len(lengths := set(map(len, columns))) > 1:
        raise InputError(f"The input's arrays have {' and '.join(map(str, sorted(lengths)))} rows. Give all as many.")
    answers = []
    for index, values in enumerate(zip(*columns, strict=True)):
        try:
            answers.append(function(*values))
        except InputError as error:
            row = place(batch, index) if isinstance(batch, pandas.DataFrame) else f"Row {index + 1}"
            raise InputError(f"{row}: {error}") from None
    return answers


def as_rows(answers: Any, batch: Any) -> pandas.DataFrame:
    """What `predict` gave, as a frame in the batch's order."""
    if isinstance(answers, pandas.Series):
        answers = answers.to_frame("prediction")
    if not isinstance(answers, pandas.DataFrame):
        named = answers if isinstance(answers, Mapping) else {"prediction": answers}
        return pandas.DataFrame({key: each for name in named for key, each in _columns(name, named[name]).items()})
    # A model that sorts or groups the rows gives them back under their own labels.
    labels = batch.index if isinstance(batch, pandas.DataFrame) else None
    alike = labels is not None and (len(labels), labels.nlevels) == (len(answers), answers.index.nlevels)
    if labels is not None and alike and labels.is_unique and labels.isin(answers.index).all():
        answers = answers.reindex(labels)
    return answers.reset_index(drop=True)


def _columns(name: str, values: Any) -> dict[str, Any]:
    if not hasattr(values, "shape"):
        return {name: list(values)}
    array = np.asarray(values)
    if array.ndim == 2 and array.shape[1] != 1:
        return {f"{name}_{index}": column for index, column in enumerate(array.T)}
    return {name: array.tolist() if array.ndim > 2 else array.reshape(-1)}

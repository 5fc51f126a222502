"""The states or observations in a batch that a user hands to a controller."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas
from gymnasium import spaces

from raykiln.data.columns import numbers, origin
from raykiln.errors import InputError
from raykiln.plugins.batches import as_array, has_values, values_in


def observations_in(batch: Any, space: spaces.Space[Any] | None, columns: Sequence[str] | None) -> np.ndarray:
    """One for each row. A finite model has no `space`."""
    name = "state" if space is None else "observation"
    if columns and not isinstance(batch, pandas.DataFrame):
        raise InputError.at("columns", "names columns of a table, and this input is none. Remove it.")
    if isinstance(batch, pandas.DataFrame) and (columns or not has_values(batch, name)):
        rows = numbers(batch, columns or _all_columns(batch, space, name))
    else:
        rows = values_in(batch, name) if isinstance(batch, Mapping | pandas.DataFrame) else as_array(batch)
    if rows.ndim == 0:
        raise InputError(f"The input is one number. Give a list with one {name} for each row.")
    if isinstance(space, spaces.Box):
        return rows
    rows = rows[:, 0] if rows.shape[1:] == (1,) and (space is None or isinstance(space, spaces.Discrete)) else rows
    if rows.dtype.kind != "f" or (np.abs(rows) >= 2**53).any():
        return rows
    # A table's numbers have no type of their own, so 3.0 is the state 3. 3.5 stays, and is refused with its line.
    if (whole := rows == rows.round()).all():
        return rows.astype(np.int64)
    return np.where(whole, np.nan_to_num(rows).astype(np.int64).astype(object), rows.astype(object))


def _all_columns(table: pandas.DataFrame, space: spaces.Space[Any] | None, name: str) -> list[Any]:
    size = 1 if space is None or isinstance(space, spaces.Discrete) else spaces.flatdim(space)
    if table.shape[1] != size:
        found = f"has no column {name!r}, and its {table.shape[1]} columns are not the {size} of one {name}"
        raise InputError(f"{origin(table)} {found}. Name those that are, in order, as in 'columns=[a, b]'.")
    return list(table.columns)

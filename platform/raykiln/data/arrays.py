"""Read the arrays of a NumPy or MATLAB file."""

import math
import tokenize
import zipfile
import zlib
from pathlib import Path
from typing import IO

import numpy as np

from raykiln.errors import InputError

_DAMAGE = (OSError, ValueError, EOFError, TypeError, IndexError, tokenize.TokenError, zipfile.BadZipFile, zlib.error)


def read_arrays(file: Path, most: int) -> dict[str, np.ndarray]:
    """Those of a .npz or .mat file by name, or that of a .npy under the file's own name.

    A file with more than `most` values is refused before it is unpacked.
    """
    ending = file.suffix.lower()
    if ending not in (readers := {".npy": _of_npy, ".npz": _of_npz, ".mat": _of_matlab}):
        raise InputError(f"{file} is no file of arrays. Give one that ends in .npy, .npz or .mat.")
    try:
        arrays = readers[ending](file, most)
    except _DAMAGE as error:
        raise InputError(f"{file} cannot be read as a {ending} file: {error}. Save it again.") from None
    return {name: each.astype(each.dtype.newbyteorder("="), copy=False) for name, each in arrays.items()}


def _of_npy(file: Path, most: int) -> dict[str, np.ndarray]:
    with file.open("rb") as stream:
        _require_at_most(file, _count(file, stream), most)
    return {file.stem: np.load(file)}


def _of_npz(file: Path, most: int) -> dict[str, np.ndarray]:
    with zipfile.ZipFile(file) as archive:
        _require_at_most(file, sum(_count(file, archive.open(name)) for name in archive.namelist()), most)
    with np.load(file) as arrays:
        return dict(arrays)


def _of_matlab(file: Path, most: int) -> dict[str, np.ndarray]:
    from scipy.io import matlab

    try:
        shapes = {name: shape for name, shape, sort in matlab.whosmat(file) if sort not in ("cell", "struct", "sparse")}
    except NotImplementedError:
        raise InputError(f"{file} has MATLAB's format 7.3. Save it with the option -v7.") from None
    except matlab.MatReadError as error:
        raise ValueError(error) from None
    _require_at_most(file, sum(map(math.prod, shapes.values())), most)
    return {name: each for name, each in matlab.loadmat(file, variable_names=list(shapes)).items() if name in shapes}


def array_header(stream: IO[bytes], source: object) -> tuple[tuple[int, ...], bool, np.dtype]:
    """The shape of an array in NumPy's format, whether it is stored by columns, and its type."""
    old = np.lib.format.read_magic(stream) == (1, 0)
    shape, by_columns, sort = (np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0)(
        stream
    )
    if sort.hasobject:
        raise InputError(f"{source} holds Python objects, which could run code. Save arrays of numbers or text.")
    return shape, by_columns, sort


def _count(file: Path, stream: IO[bytes]) -> int:
    return math.prod(array_header(stream, file)[0])


def _require_at_most(file: Path, count: int, most: int) -> None:
    if count > most:
        raise InputError(f"{file} holds {count:,} values, and the limit is {most:,}. Save a smaller part of it.")

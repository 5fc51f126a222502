"""A digest of any value by its content, and of a function by its code. It is the same in every process.

A pickle would not do: it holds addresses and the order of sets, and of a function only the name. Two equal values may
still get different digests, which costs a recomputation. Two that differ never get the same.
"""

import contextlib
import copyreg
import dataclasses
import functools
import hashlib
import importlib.metadata
import importlib.util
import os
import pickle
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from raykiln.errors import InputError
from raykiln.runs.attempt import Attempt
from raykiln.spec.files import files_of, map_paths, match_files
from raykiln.spec.imports import is_installed
from raykiln.spec.job import Job
from raykiln.spec.values import Settings
from raykiln.storage.store import Store, remembered_digest

_PLAIN = frozenset({type(None), bool, int, float, complex, str})
_HOW_A_JOB_RUNS = set(Job.model_fields) - {"kind", "seed", "env"}
_IMPORT = re.compile(r"^[ \t]*(?:from[ \t]+(\w+)[\w.]*[ \t]+import\b|import[ \t]+([\w., \t]+))", re.MULTILINE)
_AT_ONCE, _MOST_PATTERNS = 1024, 1000


def digest_of(*values: Any, outside: bool) -> str:
    """With `outside`, it also covers the files that the values name, and the libraries that their code imports."""
    digest = _Digest(outside)
    for value in values:
        digest.add_given(value)
    return digest.finish()


class _Digest:
    def __init__(self, outside: bool) -> None:
        self._hash, self._outside = hashlib.sha256(), outside
        self._seen: dict[int, tuple[int, object]] = {}
        """By id: each object's number, and the object, as a freed one's id may be used again."""
        self._packages: set[str] = set()

    def finish(self) -> str:
        done: dict[str, object] = {}
        while new := self._packages - done.keys():
            for name in new:
                if name == "raykiln":
                    done[name] = _raykiln(self._outside)
                elif (sources := _sources(name)) is None:
                    done[name] = self._outside and _library(name)
                else:
                    done[name], imported = _read(sources)
                    self._packages |= imported
        self._write(sorted(done.items()))
        return self._hash.hexdigest()[:32]

    def add_given(self, value: Any) -> None:
        """An argument may be a relative path, a folder's, or a setting's patterns. Among data, such texts are words."""
        if self._outside:
            is_few = type(value) in (list, tuple, dict) and len(value) <= _MOST_PATTERNS
            texts = [value] if not is_few else value.values() if type(value) is dict else value
            self._write([_content(path) for text in texts if isinstance(text, str) for path in _named_by(text)])
        self.add(value)

    def add(self, value: Any) -> None:
        kind = type(value)
        if kind in _PLAIN:
            self._add_plain([value])
        elif kind in (list, tuple):
            self._write(kind.__name__, len(value))
            for start in range(0, len(value), _AT_ONCE):
                self._add_each(value[start : start + _AT_ONCE])
        elif kind in (set, frozenset):
            self._write("set", sorted(self._apart(each) for each in value))
        elif kind in (bytes, bytearray, pickle.PickleBuffer):
            self._write("bytes", memoryview(value).nbytes)
            self._hash.update(value.raw() if kind is pickle.PickleBuffer else value)
        elif self._is_new(value):
            self._add_object(value)

    def _write(self, *plain: object) -> None:
        self._hash.update(ascii(plain).encode())

    def _is_new(self, value: object) -> bool:
        if id(value) in self._seen:
            self._write("again", self._seen[id(value)][0])
            return False
        self._seen[id(value)] = len(self._seen), value
        return True

    def _apart(self, value: Any) -> str:
        other = _Digest(self._outside)
        other._packages, other._seen = self._packages, dict(self._seen)
        other.add(value)
        return other._hash.hexdigest()

    def _add_plain(self, values: Iterable[Any]) -> None:
        self._write(*values)
        if self._outside:
            paths = (each for each in values if type(each) is str and each.startswith("/"))
            self._write([remembered_digest(Path(each)) for each in paths if os.path.isfile(each)])

    def _add_each(self, values: Any) -> None:
        if _PLAIN.issuperset(map(type, values)):
            self._add_plain(values)
        else:
            for each in values:
                self.add(each)

    def _add_object(self, value: Any) -> None:
        torch, pandas = sys.modules.get("torch"), sys.modules.get("pandas")
        self._write(type(value).__qualname__)
        if type(value) is dict:
            self.add([list(value), list(value.values())])
        elif type(value) in (np.ndarray, np.memmap):
            self._write(value.shape, repr(value.dtype))
            opaque = value.dtype.hasobject or (self._outside and value.dtype.kind == "U")  # Texts may be paths.
            self.add(value.tolist()) if opaque else self._hash.update(value.ravel().view(np.uint8).data)
        elif torch and isinstance(value, torch.Tensor):
            self._write(tuple(value.shape), str(value.dtype), value.requires_grad)
            self._hash.update(value.detach().cpu().to_dense().contiguous().view(-1).view(torch.uint8).numpy().data)
        elif pandas and isinstance(value, pandas.DataFrame):
            self.add([value.columns, value.index, *(column.array for _, column in value.items())])
        elif pandas and isinstance(value, pandas.arrays.ArrowExtensionArray):  # Arrow's buffers have unused bytes.
            self.add([str(value.dtype), value.to_numpy(object, na_value=None).tolist()])
        elif isinstance(value, Path | Store):
            self._write(_content(value) if self._outside else str(value))
        elif isinstance(value, Attempt):
            self.add([value.job, value.data])
        elif isinstance(value, Settings):
            self._add_settings(value)
        elif isinstance(value, FunctionType | type | ModuleType):
            self._add_code(value)
        elif isinstance(value, CodeType):
            self.add([value.co_code, value.co_consts, value.co_names, value.co_varnames])
        elif isinstance(value, functools.partial):
            for each in (value.func, *value.args, list(value.keywords), *value.keywords.values()):
                self.add_given(each)
        elif dataclasses.is_dataclass(value):
            kept = {name: each for name, each in _attributes(value) if not _is_cached(type(value), name)}
            self.add([type(value), kept])
        else:
            self._add_as_pickled(value)

    def _add_settings(self, settings: Settings) -> None:
        if self._outside:
            contents = {text: repr([_content(each) for each in paths]) for text, paths in files_of(settings).items()}
            self._write(*contents.values())  # Those of its models too.
            settings = map_paths(settings, lambda text, form: contents.get(text, text))
        ignored = _HOW_A_JOB_RUNS if isinstance(settings, Job) else ()
        self.add([type(settings), {name: value for name, value in settings if name not in ignored}])

    def _add_as_pickled(self, value: Any) -> None:
        reducer = copyreg.dispatch_table.get(type(value))
        reduced = reducer(value) if reducer else value.__reduce_ex__(5)
        if isinstance(reduced, str):  # A global, such as a function of C or one behind functools.cache.
            self._note_package(getattr(value, "__module__", None))
            self.add([getattr(value, "__module__", None), reduced, getattr(value, "__wrapped__", None)])
        else:
            self.add([list(each) if isinstance(each, Iterator) else each for each in reduced])

    def _note_package(self, module: str | None) -> str:
        self._packages.add(package := (module or "builtins").partition(".")[0])
        return package

    def _add_code(self, code: Any) -> None:
        """The source files count, and so does what was loaded of them, as a notebook may hold an older version."""
        module = code.__name__ if isinstance(code, ModuleType) else code.__module__
        self._write(module, getattr(code, "__qualname__", None))
        is_users = _is_users(package := self._note_package(module))
        if isinstance(code, type) and is_users:
            members = (getattr(each, "__func__", getattr(each, "fget", each)) for each in vars(code).values())
            self._add_loaded([code.__bases__, *(each for each in members if _is_constant(each))])
        elif isinstance(code, FunctionType) and (is_users or "<" in code.__qualname__):
            self.add([code.__code__, code.__defaults__, code.__kwdefaults__])
            for cell in code.__closure__ or ():
                with contextlib.suppress(ValueError):  # The variable has no value yet.
                    self.add_given(cell.cell_contents)
            if is_users:
                self._add_globals(code, in_a_script=package == "__main__" or not _sources(package))

    def _add_globals(self, function: FunctionType, in_a_script: bool) -> None:
        """A module's lists and dicts may be caches, and its source covers the others. A script's globals are data."""
        names = sorted(_names_in(function.__code__))
        for value in (function.__globals__[name] for name in names if name in function.__globals__):
            self._add_loaded([value] * (in_a_script or _is_constant(value)))
            if isinstance(value, ModuleType) and _is_users(value.__name__):
                self._add_loaded([each for name in names if _is_constant(each := vars(value).get(name))])

    def _add_loaded(self, values: list[Any]) -> None:
        for value in values:
            with contextlib.suppress(
                TypeError, pickle.PicklingError
            ):  # Such as a lock. The source says how it is made.
                self.add_given(value)


def _is_users(module: str) -> bool:
    return (package := module.partition(".")[0]) != "raykiln" and _sources(package) is not None


def _attributes(value: Any) -> Iterable[tuple[str, Any]]:
    named = ((each.name, getattr(value, each.name, None)) for each in dataclasses.fields(value))
    return vars(value).items() if hasattr(value, "__dict__") else named


def _is_cached(owner: type, name: str) -> bool:
    return isinstance(getattr(owner, name, None), functools.cached_property)


def _is_constant(value: Any) -> bool:
    if type(value) in (tuple, frozenset):
        return all(map(_is_constant, value))
    return type(value) in _PLAIN or isinstance(value, FunctionType | type | ModuleType | np.ndarray)


def _names_in(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names_in(each) for each in code.co_consts if isinstance(each, CodeType)))


def _named_by(text: str) -> list[Path]:
    """A word such as `data` or `/` is not taken for the folder of that name."""
    nested = os.sep in text.strip(os.sep)
    if os.path.isfile(text) or (nested and os.path.isdir(text)):
        return [Path(text)]
    with contextlib.suppress(InputError, ValueError):
        return match_files([text], "") if nested and os.path.isabs(text) and "\n" not in text else []
    return []


def _content(place: Path | Store) -> object:
    """Without the folder that it lies in, which differs between machines."""
    if isinstance(place, Store):
        return [(name, place.version(name)) for name in place.files()]
    if place.is_dir():
        return place.name, [(name, remembered_digest(place / name)) for name in Store(place).files()]
    return (place.name, remembered_digest(place)) if place.exists() else str(place)


def _sources(package: str) -> list[Path] | None:
    """Its file or its folders. None for a library, and empty for code that has no file."""
    if package != "__main__" and package in sys.stdlib_module_names:
        return None
    if module := sys.modules.get(package):
        places = getattr(module, "__path__", None) or [getattr(module, "__file__", None)]
    elif spec := importlib.util.find_spec(package):
        places = spec.submodule_search_locations or [spec.origin]
    else:
        return []
    found = tuple(each for each in places if each)
    return None if _any_installed(found) else list(map(Path, found))


@functools.cache
def _any_installed(places: tuple[str, ...]) -> bool:
    return any(is_installed(place) or place.name in _installed_in(place.parent) for place in map(Path, places))


@functools.cache
def _installed_in(folder: Path) -> set[str]:
    """What an installer has put into a folder of any name, as it does for `env.pip`."""
    lines = (line for record in folder.glob("*.dist-info/RECORD") for line in record.read_text("utf-8").splitlines())
    return {line.partition(",")[0].partition("/")[0] for line in lines}


def _read(places: list[Path]) -> tuple[list[tuple[str, str]], set[str]]:
    """The digest of each source file, and the packages that they import."""
    files = [
        (file.relative_to(place.parent).as_posix(), file)
        for place in places
        for file in (sorted(place.rglob("*.py")) if place.is_dir() else [place])
        if file.suffix == ".py" and file.is_file()
    ]
    imports = (each for _, file in files for each in _IMPORT.findall(file.read_text("utf-8", "replace")))
    names = {
        name.strip().partition(".")[0].partition(" ")[0] for found in imports for name in "".join(found).split(",")
    }
    return [(name, remembered_digest(file)) for name, file in files], set(filter(str.isidentifier, names))


@functools.cache
def _raykiln(with_libraries: bool) -> str:
    files, imported = _read([Path(__file__).parents[2]])
    libraries = [_library(name) for name in sorted(imported - {"raykiln"}) if with_libraries]
    return hashlib.sha256(ascii((files, libraries)).encode()).hexdigest()


@functools.cache
def _library(package: str) -> object:
    """An installer's record has each file's hash, so it also tells two builds of one version apart."""
    if package in sys.stdlib_module_names:
        return sys.version_info[:2]
    try:
        found = [importlib.metadata.distribution(package)]
    except importlib.metadata.PackageNotFoundError:
        found = [importlib.metadata.distribution(name) for name in _distributions().get(package, ())]
    return [hashlib.sha256((each.read_text("RECORD") or each.version).encode()).hexdigest() for each in found]


_distributions = functools.cache(importlib.metadata.packages_distributions)

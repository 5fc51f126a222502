"""A model's structure as JSON, so that it loads without the function that built it, and so without its data.

Objects are taken apart as `copy` does it. Code is named, never stored: a class or function by its module, and a lambda
or a local class's method by its place in its module's source. `pickle` refuses those two, and `cloudpickle` would store
their bytecode, which no other version of Python runs. Rebuilding imports the modules and calls what is named.
"""

import base64
import functools
import importlib
import operator
import re
import sys
import types
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from raykiln.engines.gradient.tensor_file import DTYPE_NAMES
from raykiln.spec.imports import plain_module_name

_NOT_OF_A_CLASS = ("__dict__", "__weakref__", "_abc_impl")


class Unsavable(Exception):
    """The message says what was met."""


class Drawing:
    """A node is a JSON scalar, or a list of its sort, its number and its parts. A second mention is `["same", n]`."""

    def __init__(self, barred: Collection[Any] = ()) -> None:
        """`barred` are the data sets, which a model must not carry along."""
        self.tensors: dict[str, Tensor] = {}
        """Those that are no parameters, by their node's number."""
        self.parameters: dict[str, Tensor] = {}
        self._barred = {id(each) for each in barred if each is not None}
        self._seen: dict[int, tuple[int, Any]] = {}

    def node(self, value: Any) -> Any:
        if value is None or type(value) in (bool, int, float, str):
            return value
        if id(value) in self._barred:
            raise Unsavable("the data set itself")
        if id(value) in self._seen and type(value) is not tuple:
            return ["same", self._seen[id(value)][0]]
        number = self._seen.setdefault(id(value), (len(self._seen), value))[0]
        sort, *parts = self._parts(value, str(number))
        return [sort, number, *parts]

    def met(self) -> list[Any]:
        """Every object that has a node."""
        return [value for _, value in self._seen.values()]

    def _all(self, values: Any) -> list[Any]:
        return [self.node(each) for each in values]

    def _cells(self, function: types.FunctionType) -> list[Any]:
        """Each is its number, and its content if it is new. All are numbered first, as a content may use any."""
        cells = function.__closure__ or ()
        new = {id(each) for each in cells} - self._seen.keys()
        numbers = [self._seen.setdefault(id(each), (len(self._seen), each))[0] for each in cells]
        contents = ([self.node(each.cell_contents)] if id(each) in new else [] for each in cells)
        return [[number, *content] for number, content in zip(numbers, contents, strict=True)]

    def _parts(self, value: Any, key: str) -> tuple[Any, ...]:
        kind = type(value)
        if kind in (list, tuple):
            return kind.__name__, self._all(value)
        if kind is dict:
            return "dict", [self._all(pair) for pair in value.items()]
        if kind is bytes:
            return "bytes", base64.b64encode(value).decode()
        if kind is nn.Parameter:
            self.parameters[key] = value
            return "parameter", list(value.shape), self.node(value.dtype), value.requires_grad
        if kind is Tensor and value.layout == torch.strided and value.dtype in DTYPE_NAMES:
            self.tensors[key] = value.detach().cpu().clone(memory_format=torch.contiguous_format)
            return ("tensor",)
        if kind is np.ndarray and value.dtype.name in ("float64", "float32", "int64", "int32", "uint8", "bool"):
            self.tensors[key] = torch.from_numpy(np.array(value, value.dtype.name, order="C"))
            return ("numbers",)
        if (kind is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind in "biufUO":
            return "array", value.dtype.str, list(value.shape), kind is np.ndarray, self._all(value.ravel().tolist())
        if name := _name_of(value):
            return "name", *name
        if kind is types.FunctionType:
            defaults = value.__defaults__, value.__kwdefaults__
            return "function", *_place_of(value), self._cells(value), *self._all(defaults)
        if isinstance(value, type):
            bases, members = self._all(value.__bases__), vars(value).items()
            return (
                "class",
                value.__name__,
                bases,
                {name: self.node(each) for name, each in members if name not in _NOT_OF_A_CLASS},
            )
        if isinstance(value, nn.Module) and not _name_of(kind) and not _reduces_itself(kind):
            # Its class is a local one, or was made for it by a parametrisation, and may mention it.
            base = next(each for each in kind.__mro__ if _name_of(each) and issubclass(each, nn.Module))
            return "module", self.node(base), self.node(kind), self.node(dict(vars(value)))
        maker, arguments, state, items, pairs = (*_reduced(value), None, None, None, None)[:5]
        if maker is None:
            return "name", *_global_name_of(value)
        made = self.node(maker), self._all(arguments), self._all(items or ()), [self._all(each) for each in pairs or ()]
        return "object", *made, self.node(state)


def _reduces_itself(kind: type) -> bool:
    return any("__reduce__" in vars(each) for each in kind.__mro__[:-1])


def _reduced(value: Any) -> tuple[Any, ...]:
    """As `copy` sees an object. It begins with None if that cannot."""
    if isinstance(value, property):
        return property, (value.fget, value.fset, value.fdel)
    if isinstance(value, staticmethod | classmethod):
        return type(value), (value.__func__,)
    if isinstance(value, re.Pattern):
        return re.compile, (value.pattern, value.flags)
    try:
        reduced = value.__reduce_ex__(4)
    except Exception:
        return (None,)
    return (None,) if isinstance(reduced, str) else tuple(reduced)


def _global_name_of(value: Any) -> tuple[str, str]:
    """For an object that cannot be copied, and that importing some module makes."""
    for module, loaded in sorted(sys.modules.items()):
        for name, each in getattr(loaded, "__dict__", {}).items():
            if each is value and module != "__main__":
                return plain_module_name(module), name
    raise Unsavable(f"a {type(value).__qualname__}")


def _name_of(value: Any) -> tuple[str, str] | None:
    if isinstance(value, types.ModuleType):
        return plain_module_name(value.__name__), ""
    if isinstance(value, torch.dtype | torch.memory_format | torch.layout):
        return "torch", str(value).removeprefix("torch.")
    if not callable(value) or isinstance(value, nn.Module) or (module := getattr(value, "__module__", None)) is None:
        return None
    for name in (getattr(value, "__qualname__", ""), getattr(value, "__name__", "")):
        if (
            functools.reduce(lambda at, word: getattr(at, word, None), name.split("."), sys.modules.get(module))
            is value
        ):
            return plain_module_name(module), name
    return None


def _codes(code: types.CodeType, name: str) -> Iterator[types.CodeType]:
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from [inner] * (inner.co_qualname == name)
            yield from _codes(inner, name)


def _codes_in(names: dict[str, Any], name: str) -> list[types.CodeType]:
    """The functions of this name in the source of the module whose globals are `names`."""
    spec = names.get("__spec__")
    code = spec.loader.get_code(spec.name) if spec and hasattr(spec.loader, "get_code") else None
    return list(_codes(code, name)) if code else []


def _place_of(function: types.FunctionType) -> tuple[str, str, int]:
    own = function.__code__
    for index, code in enumerate(_codes_in(function.__globals__, own.co_qualname)):
        if list(code.co_positions()) == list(own.co_positions()):
            return plain_module_name(function.__globals__["__name__"]), own.co_qualname, index
    raise Unsavable(f"the function {own.co_qualname}, which has no source")


class Rebuilding:
    """Parameters are left empty, unless `tensors` has them too."""

    def __init__(self, tensors: dict[str, Tensor], modules: dict[str, types.ModuleType] | None = None) -> None:
        self._tensors, self._modules, self._made = tensors, modules or {}, dict[int, Any]()

    def value(self, node: Any) -> Any:
        if not isinstance(node, list):
            return node
        sort, number, *parts = node
        if sort != "same":
            self._made[number] = getattr(self, f"_make_{sort}")(number, *parts)
        return self._made[number]

    def _all(self, nodes: list[Any]) -> list[Any]:
        return [self.value(each) for each in nodes]

    def _begin(self, number: int, value: Any) -> Any:
        """Its parts may mention it."""
        self._made[number] = value
        return value

    def _module(self, name: str) -> types.ModuleType:
        return self._modules.get(name) or importlib.import_module(name)

    def _make_tuple(self, number: int, items: list[Any]) -> Any:
        return tuple(self._all(items))

    def _make_list(self, number: int, items: list[Any]) -> Any:
        (made := self._begin(number, [])).extend(self._all(items))
        return made

    def _make_dict(self, number: int, pairs: list[Any]) -> Any:
        (made := self._begin(number, {})).update(map(self._all, pairs))
        return made

    def _make_bytes(self, number: int, text: str) -> Any:
        return base64.b64decode(text)

    def _make_parameter(self, number: int, shape: list[int], dtype: Any, trained: bool) -> Any:
        empty = self._tensors.get(str(number), torch.empty(shape, dtype=self.value(dtype)))
        return nn.Parameter(empty.detach(), trained)

    def _make_tensor(self, number: int) -> Any:
        return self._tensors[str(number)].clone()

    def _make_numbers(self, number: int) -> Any:
        return self._make_tensor(number).numpy()

    def _make_array(self, number: int, dtype: str, shape: list[int], is_array: bool, items: list[Any]) -> Any:
        array = np.fromiter(self._all(items), dtype, len(items)).reshape(shape)
        return array if is_array else array[()]

    def _make_name(self, number: int, module: str, name: str) -> Any:
        return operator.attrgetter(name)(self._module(module)) if name else self._module(module)

    def _make_function(self, number: int, module: str, name: str, index: int, cells: Any, *defaults: Any) -> Any:
        names = vars(self._module(module))
        code = _codes_in(names, name)[index]
        # A cell may hold this very function, so the function gets empty ones first.
        closure = tuple(self._made.setdefault(cell[0], types.CellType()) for cell in cells)
        function = self._begin(number, types.FunctionType(code, names, closure=closure))
        for own, (_, *content) in zip(closure, cells, strict=True):
            if content:
                own.cell_contents = self.value(content[0])
        function.__defaults__, function.__kwdefaults__ = self._all(list(defaults))
        return function

    def _make_class(self, number: int, name: str, bases: list[Any], members: dict[str, Any]) -> Any:
        made = self._begin(number, types.new_class(name, tuple(self._all(bases))))
        for key, member in members.items():
            setattr(made, key, self.value(member))
        return made

    def _make_module(self, number: int, base: Any, own: Any, members: Any) -> Any:
        made = self._begin(number, object.__new__(self.value(base)))
        object.__setattr__(made, "__class__", self.value(own))
        vars(made).update(self.value(members))
        return made

    def _make_object(self, number: int, maker: Any, arguments: Any, items: Any, pairs: Any, state: Any) -> Any:
        made = self._begin(number, self.value(maker)(*self._all(arguments)))
        for item in self._all(items):
            made.append(item)
        for key, item in map(self._all, pairs):
            made[key] = item
        if (state := self.value(state)) is not None and hasattr(made, "__setstate__"):
            made.__setstate__(state)
        elif state is not None:
            members, slots = state if isinstance(state, tuple) else (state, None)
            for key, member in {**(members or {}), **(slots or {})}.items():
                object.__setattr__(made, key, member)
        return made

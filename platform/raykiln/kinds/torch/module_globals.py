"""The variables of the user's modules that a task's code reads, each named as `module:name` or `module:Class.name`.

Loading a model imports those modules and does not call the task's function. A variable that the function has filled,
such as a vocabulary, would be as the import leaves it, so its value is saved with the model.
"""

import dis
import functools
import importlib
import inspect
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import CodeType, FunctionType, ModuleType
from typing import Any

from raykiln.spec.imports import plain_module_name


def globals_read_by(values: Iterable[Any], is_users: Callable[[str], bool]) -> dict[str, Any]:
    """By the functions and classes among `values`, and by the user's code that they name. `is_users` takes a file."""
    own = {
        name: vars(module)
        for name, module in list(sys.modules.items())
        if is_users(getattr(module, "__dict__", {}).get("__file__") or "")
    }
    found: dict[str, Any] = {}
    queue, seen = list(values), set[int]()
    for value in queue:
        if id(value) in seen:
            continue
        seen.add(id(value))
        for module, name, each in _variables_of(value, own):
            queue.append(each)
            if "<" not in name and not isinstance(each, ModuleType):  # A local class is saved whole.
                found[f"{plain_module_name(module)}:{name}"] = each
        queue += _code_behind(value)
    return found


def _variables_of(value: Any, own: Mapping[str, dict[str, Any]]) -> Iterator[tuple[str, str, Any]]:
    if isinstance(value, type) and value.__module__ in own:
        members = (each for each in vars(value).items() if not each[0].startswith(("__", "_abc_")))
        yield from ((value.__module__, f"{value.__qualname__}.{name}", each) for name, each in members)
    if isinstance(value, FunctionType) and (module := value.__globals__.get("__name__", "")) in own:
        steps = [each for code in _codes(value.__code__) for each in dis.get_instructions(code)]
        names = {each.argval for each in steps if each.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
        members_named = {each.argval for each in steps if each.opname in ("LOAD_ATTR", "LOAD_METHOD")}
        places = [(module, names)]
        for place, wanted in places:
            for name in sorted(wanted & own[place].keys()):
                yield place, name, (each := own[place][name])
                # As in `config.SCALE`.
                if (
                    isinstance(each, ModuleType)
                    and each.__name__ in own
                    and (each.__name__, members_named) not in places
                ):
                    places.append((each.__name__, members_named))


def _code_behind(value: Any) -> list[Any]:
    if isinstance(value, type):
        return [*value.__bases__, *filter(inspect.isfunction, vars(value).values())]
    if isinstance(value, property):
        return [value.fget]
    if isinstance(value, functools.partial):
        return [value.func]
    if isinstance(value, staticmethod | classmethod):
        return [value.__func__]
    return [type(value), inspect.getattr_static(value, "__wrapped__", None)] if callable(value) else [type(value)]


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for inner in code.co_consts:
        yield from _codes(inner) if isinstance(inner, CodeType) else ()


def _holder(key: str) -> tuple[Any, str]:
    module, _, path = key.partition(":")
    *classes, name = path.split(".")
    renamed = (each for loaded, each in list(sys.modules.items()) if loaded != module == plain_module_name(loaded))
    return functools.reduce(getattr, classes, next(renamed, None) or importlib.import_module(module)), name


def values_of(keys: Iterable[str]) -> dict[str, Any]:
    """Without those that are not set."""
    places = {key: _holder(key) for key in keys}
    return {key: vars(holder)[name] for key, (holder, name) in places.items() if name in vars(holder)}


def set_globals(values: Mapping[str, Any]) -> None:
    for key, value in values.items():
        setattr(*_holder(key), value)

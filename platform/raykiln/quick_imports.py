"""Ways to spend less time on importing a large library."""

import contextlib
import gc
import importlib.abc
import sys
from collections.abc import Iterator
from importlib.machinery import ModuleSpec
from types import ModuleType

FIRST_IMPORT_VARIABLE = "RAYKILN_FIRST_IMPORT"
"""A `module:function` that a Ray process calls before it loads its actor, to import the actor's library its own way."""


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """The garbage collector's passes over the new modules would take a quarter of the time."""
    with contextlib.ExitStack() as stack:
        if gc.isenabled():
            gc.disable()
            stack.callback(gc.enable)
            if not gc.get_freeze_count():  # The pair marks all objects as old, but would thaw what a caller froze.
                stack.callback(gc.unfreeze)
                stack.callback(gc.freeze)
        yield


@contextlib.contextmanager
def hiding(*packages: str) -> Iterator[None]:
    """For a library that imports these if it can. Those not yet imported seem to be missing until the block ends."""
    with contextlib.ExitStack() as stack:
        for package in set(packages) - sys.modules.keys():
            sys.modules[package] = None  # type: ignore[assignment]
            stack.callback(sys.modules.pop, package)
        yield


@contextlib.contextmanager
def standing_in_for(*packages: str) -> Iterator[None]:
    """For a library that insists on these, for features that go unused.

    In the block, every name in them is an empty class. A later import gets the real package, but the library keeps
    what it got. A package that is already imported is left as it is.
    """
    finder = _StandIns(set(packages) - sys.modules.keys())
    sys.meta_path.insert(0, finder)
    try:
        yield
    finally:
        sys.meta_path.remove(finder)
        for name in filter(finder.covers, list(sys.modules)):
            del sys.modules[name]
            parent, _, own = name.rpartition(".")
            if parent in sys.modules:
                vars(sys.modules[parent]).pop(own, None)


class _StandIns(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self, packages: set[str]) -> None:
        self._prefixes = tuple(f"{package}." for package in packages)

    def covers(self, module: str) -> bool:
        return f"{module}.".startswith(self._prefixes)

    def find_spec(self, name: str, *_: object, **__: object) -> ModuleSpec | None:
        return ModuleSpec(name, self, is_package=True) if self.covers(name) else None

    def exec_module(self, module: ModuleType) -> None:
        def empty_class(name: str) -> type:
            if name.startswith("__"):
                raise AttributeError(name)
            return type(name, (), {})

        vars(module)["__getattr__"] = empty_class

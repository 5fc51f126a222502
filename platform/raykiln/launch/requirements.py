"""Find a node that lacks a package before a worker on it does."""

import importlib.util
import socket
from collections.abc import Sequence

from raykiln.errors import InputError
from raykiln.kinds import Kind
from raykiln.launch.cluster import on_each_node

_SECONDS = 60.0


def require_packages(kind: Kind) -> None:
    answers = [lacking(kind.packages), *on_each_node(lacking, kind.packages, seconds=_SECONDS).values()]
    # A node that does not answer is left to the checks for lost workers.
    short: dict[str, list[str]] = dict(each for each in answers if isinstance(each, tuple) and each[1])
    if short:
        modules = ", ".join(dict.fromkeys(module for missing in short.values() for module in missing))
        raise InputError.at("kind", f"needs {modules}, missing on {', '.join(sorted(short))}. {kind.install_advice()}")


def lacking(modules: Sequence[str]) -> tuple[str, list[str]]:
    return socket.gethostname(), [module for module in modules if importlib.util.find_spec(module) is None]

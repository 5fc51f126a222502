"""Find a node that lacks a package before a worker on it does."""

import importlib.util
import os
import socket
from collections.abc import Sequence

from raykiln.cluster.nodes import on_each_node
from raykiln.cluster.packages import PACKAGES_VARIABLE, pip_failure_in
from raykiln.cluster.worker_setup import take_install_failure
from raykiln.errors import InputError
from raykiln.plugins.interface import Kind

_SECONDS = 60.0


def install_packages() -> None:
    """A process installs `env.pip` as it starts, and keeps the modules that Ray has imported by then.

    So this has each node do so in a process of no other use, before any worker's time to start is running.
    """
    if PACKAGES_VARIABLE in os.environ:
        take_install_failure()  # A node that failed in an earlier attempt tries again now.
        on_each_node(lacking, (), seconds=None)
        if failure := take_install_failure():
            raise InputError.at("env.pip", f"on another node than the head, {pip_failure_in(failure) or failure}")


def require_packages(kind: Kind) -> None:
    install_packages()
    answers = [lacking(kind.packages), *on_each_node(lacking, kind.packages, seconds=_SECONDS).values()]
    # A node that does not answer is left to the checks for lost workers.
    short: dict[str, list[str]] = dict(each for each in answers if isinstance(each, tuple) and each[1])
    if short:
        modules = ", ".join(dict.fromkeys(module for missing in short.values() for module in missing))
        raise InputError.at("kind", f"needs {modules}, missing on {', '.join(sorted(short))}. {kind.install_advice()}")


def lacking(modules: Sequence[str]) -> tuple[str, list[str]]:
    return socket.gethostname(), [module for module in modules if importlib.util.find_spec(module) is None]

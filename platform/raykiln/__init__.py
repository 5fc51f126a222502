"""Raykiln trains models on Ray from one short YAML file. Most names here are those of `raykiln.api`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from raykiln.errors import InputError, RaykilnError

if TYPE_CHECKING:
    from raykiln.api import *  # noqa: F403
    from raykiln.script_log import log
    from raykiln.torch_task import TorchTask

__version__ = "0.1.0"

_API = frozenset(
    {"Report", "Run", "RunFailed", "check", "run", "submit", "resume", "open_run", "list_runs", "load_model"}
    | {"up", "down", "ui", "list_kinds", "init", "schema", "export", "tune", "compare", "Comparison", "register"}
    | {"predict", "evaluate", "verify", "Verification", "doctor", "Finding", "emit", "probe"}
    | {"Pipeline", "PipelineFailed", "PipelineReport"}
    | {"add_cluster", "list_clusters", "remove_cluster", "use_cluster"}
    | {"pack", "unpack"}
    | {"remove_runs", "Removal", "gc", "Space"}
)
_HOMES = dict.fromkeys(_API, "raykiln.api") | {"TorchTask": "raykiln.torch_task", "log": "raykiln.script_log"}
__all__ = ["InputError", "RaykilnError", "TorchTask", "log", *sorted(_API)]


def __getattr__(name: str) -> Any:
    # Every Ray worker imports this package, and none of them needs the API.
    if name in _HOMES:
        return getattr(import_module(_HOMES[name]), name)
    raise AttributeError(f"module 'raykiln' has no attribute {name!r}")

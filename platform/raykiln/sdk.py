"""The one import of a kind's author. Names that bring torch, NumPy or RLlib with them are loaded when first used."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from raykiln.engines.gradient.settings import GradientJob
from raykiln.engines.gradient.trainer import train_on_ray
from raykiln.engines.rl.settings import RlJob
from raykiln.errors import Diverged, InputError, Stopped, WorkerLost
from raykiln.plugins.interface import Kind, Objective, Plan, Prepared, Served
from raykiln.reports.parts import Chart, Excerpt, Picture, Report, Table
from raykiln.runs.attempt import Attempt
from raykiln.runs.folder import RunFolder
from raykiln.runs.journal import Progress
from raykiln.runs.trained import model_folder
from raykiln.spec.job import Job
from raykiln.spec.values import Count, FilePath, FullPath, Patterns, Settings
from raykiln.storage.store import Store

if TYPE_CHECKING:
    from raykiln.engines.gradient.sharded import ShardedOptimizer
    from raykiln.engines.gradient.task import Task
    from raykiln.engines.gradient.trained import load_trained, read_weights
    from raykiln.engines.rl.algorithm import built
    from raykiln.engines.tasks.workers import run_on_crew

__all__ = [
    "Attempt",
    "Chart",
    "Count",
    "Diverged",
    "Excerpt",
    "FilePath",
    "FullPath",
    "GradientJob",
    "InputError",
    "Job",
    "Kind",
    "Objective",
    "Patterns",
    "Picture",
    "Plan",
    "Prepared",
    "Progress",
    "Report",
    "RlJob",
    "RunFolder",
    "Served",
    "Settings",
    "ShardedOptimizer",
    "Stopped",
    "Store",
    "Table",
    "Task",
    "WorkerLost",
    "built",
    "load_trained",
    "model_folder",
    "read_weights",
    "run_on_crew",
    "train_on_ray",
]  # fmt: skip

_HEAVY = {
    "ShardedOptimizer": "raykiln.engines.gradient.sharded",
    "Task": "raykiln.engines.gradient.task",
    "load_trained": "raykiln.engines.gradient.trained",
    "read_weights": "raykiln.engines.gradient.trained",
    "built": "raykiln.engines.rl.algorithm",
    "run_on_crew": "raykiln.engines.tasks.workers",
}


def __getattr__(name: str) -> Any:
    if name not in _HEAVY:
        raise AttributeError(f"module 'raykiln.sdk' has no attribute {name!r}")
    return getattr(import_module(_HEAVY[name]), name)

"""The quick check of a `torch` job. It reads the task's file, and runs none of it."""

import ast
import os
import re
from pathlib import Path
from typing import Any

from raykiln.errors import InputError, Problem, nearest, suggest
from raykiln.kinds.torch.settings import TorchJob
from raykiln.plugins.interface import Plan
from raykiln.spec.imports import is_here, is_installed, is_shipped, is_taken, require_findable

_FIRST_TASK = "It needs a function {}(**params) that returns raykiln.TorchTask(model=…, train=…, loss=…)."


def check(job: TorchJob, workers: int) -> Plan:
    module, _, name = job.task.rpartition(":")
    if module.endswith(".py") and not is_shipped(job.task):
        if not (is_here(job.task) and os.path.isfile(module)):
            near = nearest(Path(module).stem, (each.stem for each in Path(module).parent.glob("*.py") if each.exists()))
            advice = f"Did you mean {near}.py?" if near else f"Write it. {_FIRST_TASK.format(name)}"
            raise InputError.at("task", f"there is no file {Path(module)}. {advice}")
        _check_function(Path(module), name, job.params)
    require_findable(job.task, "task", installed_later=bool(job.env.pip))
    train = job.train
    facts = {
        "task": f"{os.path.basename(module)}:{name}",
        **train.length(),
        "batch": train.batch,
        "zero_stage": train.zero,
    }
    return Plan(facts | ({"files": len(files[job.folder])} if (files := job.local_files()) else {}))


def _check_function(file: Path, name: str, params: dict[str, Any]) -> None:
    try:
        tree = ast.parse(source := file.read_bytes())
    except SyntaxError as error:
        raise InputError.at("task", f"{file}:{error.lineno or 1}: {error.msg}. Correct it.") from None
    _require_reachable_siblings(file, tree)
    functions = {each.name: each for each in tree.body if isinstance(each, ast.FunctionDef)}
    if (function := functions.get(name)) is None:
        # It may also be imported, or assigned.
        if not re.search(rf"\b{name.partition('.')[0]}\b|import \*".encode(), source):
            advice = suggest(name, functions) if functions else _FIRST_TASK.format(name)
            raise InputError.at("task", f"{file} has no function {name}. {advice}")
    elif not function.decorator_list and (problems := _unfitting(function, params)):
        raise InputError(*problems)


def _require_reachable_siblings(file: Path, tree: ast.Module) -> None:
    """`python train.py` would find them first. Here the installed modules come first, as Raykiln needs those."""
    for node in ast.walk(tree):
        names = [each.name for each in node.names] if isinstance(node, ast.Import) else []
        names += [node.module or ""] if isinstance(node, ast.ImportFrom) and not node.level else []
        for top in (name.partition(".")[0] for name in names):
            beside = file.with_name(f"{top}.py").is_file() or (file.parent / top / "__init__.py").is_file()
            if beside and is_taken(top) and not is_installed(file) and not file.with_name("__init__.py").exists():
                found = f"{file}:{getattr(node, 'lineno', 1)} would import the installed {top}, and not yours beside it"
                raise InputError.at("task", f"{found}. Rename yours.")


def _unfitting(function: ast.FunctionDef, params: dict[str, Any]) -> list[Problem]:
    given = function.args
    names = [each.arg for each in (*given.args, *given.kwonlyargs)]
    required = given.args[: max(0, len(given.args) - len(given.defaults))]
    required += [each for each, default in zip(given.kwonlyargs, given.kw_defaults, strict=True) if default is None]
    unknown = [
        Problem(f"{function.name} takes no such argument. {suggest(key, names)}", f"params.{key}")
        for key in params
        if key not in names and not given.kwarg
    ]
    missing = (each.arg for each in required if each.arg not in params)
    return unknown or [Problem(f"{function.name} needs {name}. Add params.{name}.", "task") for name in missing]

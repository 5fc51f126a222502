"""The files of a job's tables, and what their first lines show to be wrong. It imports no pandas."""

import os
from pathlib import Path
from typing import Any

from raykiln.data.files import DataFile
from raykiln.data.formats import open_table
from raykiln.data.header import UNNAMED
from raykiln.data.settings import SplitFiles, TableFormat
from raykiln.errors import InputError
from raykiln.spec.files import match_files

_MOST_FILES = 20


def table_files(data: Any) -> dict[str, list[Path]]:
    """By their key in `data`. A file that `val` or `test` names is not trained on, though `train` matches it too."""
    if not isinstance(data, SplitFiles):
        return {"files": _match(data.files, "files")}
    files = {name: _match(getattr(data, name), name) for name in ("train", "val", "test")}
    for name in ("val", "test"):
        held_out = set(map(os.path.realpath, files[name]))
        files["train"] = [path for path in files["train"] if os.path.realpath(path) not in held_out]
        if not files["train"]:
            raise InputError.at(f"data.{name}", "names every training file too. Name other files, or remove it.")
    return {name: paths for name, paths in files.items() if paths}


def _match(patterns: list[str], name: str) -> list[Path]:
    """Excel keeps a lock file such as ~$sales.xlsx beside a workbook that is open."""
    paths = match_files(patterns, f"data.{name}")
    return [path for path in paths if not path.name.startswith("~$")] or paths


def column_names(file: Path, settings: TableFormat, key: str = "") -> list[str]:
    """From the file's first lines. A column without a name, as pandas writes its index, is left out."""
    return [name for name in open_table(DataFile(file, key), settings, []).names if not name.startswith(UNNAMED)]


def check_headers(data: Any) -> dict[str, Any]:
    """Hold the files' headers to the columns that the job names, and return facts for the plan."""
    files, named = table_files(data), data.named_columns()
    wanted = [column for columns in named.values() for column in columns]
    facts: dict[str, Any] = {}
    for name, paths in files.items():
        for path in paths[:_MOST_FILES]:
            table = open_table(DataFile(path, f"data.{name}"), data, wanted)
            facts.setdefault("columns", sum(not each.startswith(UNNAMED) for each in table.names))
            # Held-out files need not have a column that training turns out not to use.
            for key in named if name in ("train", "files") else named.keys() & {"target"}:
                try:
                    table.require(named[key])
                except InputError as error:
                    raise InputError.at(f"data.{key}", error.problems[0].message) from None
    return {"files": sum(map(len, files.values())), **facts}

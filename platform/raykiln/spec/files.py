"""Find the files that a job's patterns name."""

import glob
import os
from collections.abc import Sequence
from pathlib import Path

from raykiln.errors import InputError, Problem


def match_files(patterns: Sequence[str], key: str) -> list[Path]:
    """The files of each pattern in sorted order, each once. A folder stands for all that is under it."""
    found: dict[str, Path] = {}
    for index, pattern in enumerate(patterns):
        paths = []
        for match in glob.glob(pattern, recursive=True):
            under = os.path.isdir(match) and not glob.has_magic(pattern.replace("[[]", ""))
            paths += glob.glob(f"{glob.escape(match)}/**", recursive=True) if under else [match]
        files = sorted(path for path in paths if os.path.isfile(path))
        if not files:
            raise InputError(Problem(_no_match(pattern), f"{key}.{index}" if len(patterns) > 1 else key))
        for path in files:
            if not os.access(path, os.R_OK):
                raise InputError.at(key, f"{path} is not readable. Change its permissions, or leave it out.")
            found.setdefault(os.path.realpath(path), Path(path))
    return list(found.values())


def _no_match(pattern: str) -> str:
    folder = next(parent for parent in Path(os.path.abspath(pattern)).parents if os.path.isdir(parent))
    names = sorted(os.path.basename(path) for path in glob.glob(f"{glob.escape(str(folder))}/*"))
    holds = ", ".join(names[:5]) + (", ..." if len(names) > 5 else "") or "nothing"
    return (
        f"{pattern} matches no file; {folder} holds {holds}. "
        "Relative paths start at the job file, and in an override at the current folder."
    )

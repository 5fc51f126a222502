"""The files of a mesh job, found without reading them."""

import os
from collections.abc import Sequence
from pathlib import Path

from raykiln.errors import InputError
from raykiln.kinds.mesh.data.companions import companions, members
from raykiln.kinds.mesh.data.formats import ARRAY_SUFFIXES, PARTITIONED, SERIES, UNKNOWN_FORMAT, format_of, is_mesh
from raykiln.kinds.mesh.data.layouts import Case, Part, layout_cases, layout_files
from raykiln.kinds.mesh.data.settings import DataSettings
from raykiln.spec.files import files_of, match_files


def list_cases(data: DataSettings) -> list[Case]:
    if data.layout and data.root:
        return layout_cases(data.layout, Path(data.root))
    cases = file_cases(data.train, "train") + file_cases(data.val, "val")
    refuse_pieces([case.paths[0] for case in cases], "data")
    return cases


def file_cases(patterns: Sequence[str], part: Part) -> list[Case]:
    key = f"data.{part}"
    paths = match_files(patterns, key)
    # A folder's or a pattern's other files, such as notes, are not samples. Nor are the files that a mesh is made of.
    meshes = [path for path in paths if is_mesh(path)] or [path for path in paths if format_of(path) == ".dat"]
    if paths and not meshes:
        raise InputError.at(key, f"{paths[0]} {UNKNOWN_FORMAT}")
    return [Case((path,), part) for path in without_companions(meshes)]


def without_companions(paths: list[Path]) -> list[Path]:
    """One file for each mesh. A series yields to its times' own files, which are then a sample each."""
    given = set(map(os.path.realpath, paths))
    paths = [path for path in paths if not _only_lists(path, given)]
    described = {path.with_suffix("") for path in paths if format_of(path) == ".xdmf"}
    markers = {path.parent: path for path in reversed(paths) if format_of(path) == ".foam"}
    claimed: set[str] = set()
    kept = []
    for path in paths:
        if format_of(path) == ".foam":
            belongs = markers[path.parent] != path
        else:
            # Below an OpenFOAM case lie its CAD surfaces, its samples and its exports.
            belongs = not markers.keys().isdisjoint(path.parents[1:])
            belongs |= format_of(path) in ARRAY_SUFFIXES and path.with_suffix("") in described
        if not belongs and os.path.realpath(path) not in claimed:
            claimed.update(map(os.path.realpath, companions(path, members)))
            kept.append(path)
    return [path for path in kept if os.path.realpath(path) not in claimed]


def _only_lists(path: Path, given: set[str]) -> bool:
    """Whether this is a series with one file for each time, and some of those are given too."""
    times = members(path) if format_of(path) in SERIES else []
    one_each = len({each.time for each in times}) == len(times)
    return one_each and any(os.path.realpath(each.path) in given for each in times)


def refuse_pieces(paths: list[Path], key: str = "") -> None:
    """A pattern such as *.vtu can match the pieces of a mesh, and miss their index."""
    given = {os.path.realpath(path) for path in paths}
    folders = {folder for path in paths if path.suffix.lower().startswith(".vt") for folder in path.parents[:2]}
    for index in sorted(
        each for folder in folders for end in (*PARTITIONED, ".vtpd") for each in folder.glob(f"*{end}")
    ):
        if len(pieces := [each for each in companions(index) if os.path.realpath(each) in given]) > 1:
            advice = f"Name the {index.suffix} files instead."
            raise InputError.at(key, f"{pieces[0]} and {pieces[1]} are pieces of one mesh, {index}. {advice}")


def describe_copy(copy: Path, original: Path) -> str:
    return f"{copy} has a sample that is in both" if copy == original else f"{copy} repeats {original}"


def files_to_stage(data: DataSettings) -> dict[str, list[Path]]:
    if data.layout and data.root:
        return files_of(data, known={data.root: layout_files(data.layout, Path(data.root))})
    return {
        text: [each for path in paths for each in Case((path,), "train").files()]
        for text, paths in files_of(data).items()
    }

"""The files of a mesh job, found without reading them."""

from collections.abc import Sequence
from pathlib import Path

from raykiln.errors import InputError
from raykiln.kinds.mesh.data.formats import ARRAY_SUFFIXES, SOLVER_SUFFIXES, UNKNOWN_FORMAT
from raykiln.kinds.mesh.data.layouts import Case, Part, layout_cases, layout_files
from raykiln.kinds.mesh.data.settings import DataSettings
from raykiln.spec.files import files_of, match_files


def list_cases(data: DataSettings) -> list[Case]:
    if data.layout and data.root:
        return layout_cases(data.layout, Path(data.root))
    return file_cases(data.train, "train") + file_cases(data.val, "val")


def file_cases(patterns: Sequence[str], part: Part) -> list[Case]:
    paths = match_files(patterns, f"data.{part}")
    # A folder's or a pattern's other files, such as notes or an XDMF file's arrays, are not samples.
    described = {path.with_suffix("") for path in paths if path.suffix.lower() in (".xdmf", ".xmf")}
    meshes = [
        path
        for path in paths
        if path.suffix.lower() in SOLVER_SUFFIXES
        or (path.suffix.lower() in ARRAY_SUFFIXES and path.with_suffix("") not in described)
    ]
    if paths and not meshes:
        raise InputError.at(f"data.{part}", f"{paths[0]} {UNKNOWN_FORMAT}")
    return [Case((path,), part) for path in meshes]


def files_to_stage(data: DataSettings) -> dict[str, list[Path]]:
    if data.layout and data.root:
        return files_of(data, known={data.root: layout_files(data.layout, Path(data.root))})
    return {
        text: [each for path in paths for each in Case((path,), "train").files()]
        for text, paths in files_of(data).items()
    }

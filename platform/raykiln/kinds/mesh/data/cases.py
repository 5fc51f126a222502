"""The `data` section of a mesh job, and the files that it names, found without reading them."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from raykiln.errors import InputError, suggest
from raykiln.kinds.mesh.data.conditions import Row, read_conditions
from raykiln.kinds.mesh.data.layouts import LAYOUTS, Case, Part, layout_cases, layout_files
from raykiln.kinds.mesh.files.companions import companions, members
from raykiln.kinds.mesh.files.formats import ARRAY_SUFFIXES, PARTITIONED, SERIES, UNKNOWN_FORMAT, format_of, is_mesh
from raykiln.spec.files import files_of, match_files
from raykiln.spec.values import Auto, Delimiter, Encoding, FilePath, Label, Labels, Patterns, Settings

Names = Annotated[Labels, Field(max_length=1000)]


class DataSettings(Settings):
    """The meshes, and which of their fields go in and come out."""

    train: Patterns = Field(default_factory=list)
    """Files, folders or patterns."""
    val: Patterns = Field(default_factory=list)
    """Validation files. Without them, val_fraction of the samples is held out."""
    val_fraction: Annotated[float, Field(gt=0, lt=1)] = 0.1
    """The part of the samples to hold out, spread evenly over their order."""
    layout: str | None = Field(default=None, examples=list(LAYOUTS))
    """A public benchmark's layout, in place of train and val. It brings its own fields and split."""
    root: FilePath | None = None
    """The folder that holds the layout's files."""
    inputs: Names = Field(default_factory=list)
    """Fields that the model is given, beside the coordinates. normals is computed where a surface lacks it."""
    targets: Names = Field(default_factory=list)
    """Fields to predict."""
    conditions: Names = Field(default_factory=list)
    """Numbers that hold for a whole sample, such as its Mach number."""
    conditions_file: FilePath | None = None
    """A CSV table of conditions, whose first column is the mesh file's name."""
    encoding: Encoding = "utf-8"
    """The encoding of conditions_file, if it has no byte-order mark."""
    delimiter: Delimiter = "auto"
    """Between the cells of conditions_file. auto finds it in the header."""
    location: Literal["point", "cell"] | Auto = "auto"
    """Learn on the points, or on the cells' centres. auto is points if all targets are point fields."""
    coordinates: Label | None = None
    """The array of coordinates in .npz and .h5 files, if its name does not tell."""
    blocks: Names = Field(default_factory=list)
    """The blocks, zones or patches to read, by name or pattern. By default the body, without its boundaries."""

    @model_validator(mode="before")
    @classmethod
    def _expand_layout(cls, values: Any) -> Any:
        if not isinstance(values, dict) or values.get("layout") is None:
            return values
        name = str(values["layout"])
        if name not in LAYOUTS:
            raise InputError.at("data.layout", f"there is no layout {name!r}. {suggest(name, LAYOUTS)}")
        usual = {key: list(getattr(LAYOUTS[name], key)) for key in ("inputs", "targets", "conditions")}
        return usual | {key: value for key, value in values.items() if value is not None}

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if self.layout:
            unused = ("train", "val", "val_fraction", "coordinates", "blocks")
            self.refuse_if_set("data", *unused, because="does not apply beside data.layout")
            if not self.root:
                raise InputError.at("data.root", "is required with data.layout. Give the data set's folder.")
        else:
            self.refuse_if_set("data", "root", because="applies only with data.layout")
            if not self.train:
                raise InputError.at("data.train", 'is required. Give files, as in `train: "cases/*.vtu"`.')
        if self.val:
            self.refuse_if_set("data", "val_fraction", because="does not apply beside data.val")
        if not self.conditions:
            self.refuse_if_set("data", "conditions_file", because="needs data.conditions to name its columns")
        if not self.conditions_file:
            self.refuse_if_set("data", "encoding", "delimiter", because="applies only with data.conditions_file")
        if not self.targets:
            raise InputError.at("data.targets", "is required. `raykiln mesh inspect FILE` lists a file's fields.")
        names = [*self.inputs, *self.targets, *self.conditions]
        if repeated := [name for name in names if names.count(name) > 1]:
            advice = "is named twice among the inputs, targets and conditions. Keep one."
            raise InputError.at("data.targets", f"{repeated[0]!r} {advice}")
        return self


def list_cases(data: DataSettings) -> list[Case]:
    if data.layout and data.root:
        return layout_cases(data.layout, Path(data.root))
    cases = file_cases(data.train, "train") + file_cases(data.val, "val")
    refuse_pieces([case.paths[0] for case in cases], "data")
    return cases


def table_conditions(cases: Sequence[Case], data: DataSettings) -> dict[Path, Row]:
    """What the job's table has for each case, by its first file."""
    meshes = [case.paths[0] for case in cases]
    if not data.conditions_file:
        return {mesh: {} for mesh in meshes}
    return read_conditions(Path(data.conditions_file), data.conditions, meshes, data.encoding, data.delimiter)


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
    indexes = (each for folder in folders for end in (*PARTITIONED, ".vtpd") for each in folder.glob(f"*{end}"))
    for index in sorted(indexes):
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

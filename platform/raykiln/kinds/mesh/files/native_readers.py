"""The blocks of a solver's file at its last time, from pyvista's readers. This runs in the reader's process."""

import contextlib
import math
import re
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np

from raykiln.kinds.mesh.files.blocks import Block
from raykiln.kinds.mesh.files.companions import foam_roots, last_members
from raykiln.kinds.mesh.files.formats import CUT_OFF, PARTITIONED, SERIES, UNREADABLE, BadMesh, format_of
from raykiln.kinds.mesh.files.mesh import require
from raykiln.kinds.mesh.files.meshio_files import read_gmsh, read_su2
from raykiln.kinds.mesh.files.tecplot import read_tecplot
from raykiln.kinds.mesh.files.wholeness import (
    ends_inside_data,
    require_whole,
    require_whole_archives,
    require_whole_variables,
)

_XINCLUDE = "http://www.w3.org/2001/XInclude"


def read_blocks(path: Path) -> list[Block]:
    suffix = format_of(path)
    if suffix in (*PARTITIONED, *SERIES, ".exo"):
        return list(_pieces(path, _exodus if suffix == ".exo" else read_blocks))
    require_whole(path)
    try:
        with _heeding_complaints():
            blocks = list(_leaves(_READERS[suffix](path) if suffix in _READERS else _open(path).read()))
    except ValueError:
        if suffix == ".vtk" and ends_inside_data(path):
            raise BadMesh(f"ends early. {CUT_OFF}") from None
        raise
    if suffix == ".case":
        require_whole_variables(path, [block.grid for block in blocks])
    return [replace(block, has_seams=True) for block in blocks] if _is_in_pieces(path) else blocks


def _pieces(path: Path, read: Callable[[Path], list[Block]]) -> Iterator[Block]:
    """One by one, as VTK's parallel readers do not tell which points came from which."""
    if not (members := last_members(path)):
        raise BadMesh(f"is not an index that lists mesh files. {UNREADABLE}")
    several = len({member.block for member in members}) > 1
    for member in members:
        try:
            blocks = read(member.path)
        except BadMesh as error:
            raise error if member.path == path else BadMesh(f"needs {member.path}, which {error}") from None
        for block in blocks:
            yield replace(block, name="/".join(filter(None, (member.block * several, block.name))))


def _is_in_pieces(path: Path) -> bool:
    return format_of(path) == ".foam" and foam_roots(path.parent) != [path.parent]


def _leaves(data: Any, name: str = "") -> Iterator[Block]:
    pyvista = require("pyvista")
    if data is None:
        return
    if data.IsA("vtkDataSet"):
        yield Block(name, pyvista.wrap(data))
        return
    pieces = data.IsA("vtkPartitionedDataSet")
    tree = data.NewTreeIterator()
    tree.TraverseSubTreeOff()
    tree.VisitOnlyLeavesOff()
    tree.InitTraversal()
    index = 0
    while not tree.IsDoneWithTraversal():
        given = tree.HasCurrentMetaData() and tree.GetCurrentMetaData().Get(data.NAME())
        own = name if pieces else f"{name}/{(given or '').strip() or index}".lstrip("/")
        for block in _leaves(tree.GetCurrentDataObject(), own):
            for number in range(data.GetFieldData().GetNumberOfArrays()):
                array = data.GetFieldData().GetAbstractArray(number)
                if not block.grid.GetFieldData().HasArray(array.GetName()):
                    block.grid.GetFieldData().AddArray(array)
            yield block
        tree.GoToNextItem()
        index += 1


def _open(path: Path) -> Any:
    return require("pyvista").get_reader(path, force_ext=format_of(path))


def _at_last_time(reader: Any) -> Any:
    """Of a VTK reader. pyvista's own ways to choose a time differ by format, and fail on a file that has none."""
    reader.UpdateInformation()
    if times := reader.GetOutputInformation(0).Get(reader.GetExecutive().TIME_STEPS()):
        reader.UpdateTimeStep(max(times))
    else:
        reader.Update()
    return reader.GetOutputDataObject(0)


def _series(path: Path) -> Any:
    return _at_last_time(_open(path).reader)


def _collection(path: Path) -> Any:
    reader = require("vtkmodules.vtkIOXML").vtkXMLPartitionedDataSetCollectionReader()
    reader.SetFileName(str(path))
    return _at_last_time(reader)


def _cgns(path: Path) -> Any:
    _require_one_solution(path)
    reader = _open(path)
    reader.enable_all_bases()
    reader.enable_all_families()
    return _at_last_time(reader.reader)


def _require_one_solution(path: Path) -> None:
    """Of several solutions that no pointers put in order, VTK reads the first, which may be the initial state."""
    h5py = require("h5py")

    def children(node: Any, label: str) -> list[Any]:
        return [each for each in node.values() if each is not None and each.attrs.get("label") == label.encode()]

    if not h5py.is_hdf5(path):
        return
    with h5py.File(path, "r") as file:
        for zone in (zone for base in children(file, "CGNSBase_t") for zone in children(base, "Zone_t")):
            if any("Pointers" in name for each in children(zone, "ZoneIterativeData_t") for name in each):
                continue
            owners: dict[tuple[str, bytes], str] = {}
            for solution in children(zone, "FlowSolution_t"):
                place = solution["GridLocation/ data"][()].tobytes() if "GridLocation" in solution else b"Vertex"
                for name in (each.name.rpartition("/")[2] for each in children(solution, "DataArray_t")):
                    if (first := owners.setdefault((name, place), solution.name)) != solution.name:
                        problem = f"has {name!r} in both {first} and {solution.name}, and does not say which is later."
                        raise BadMesh(f"{problem} Export one solution, or write FlowSolutionPointers.")


def _openfoam(path: Path) -> Any:
    if foam_roots(path.parent)[0].name.startswith("processors") and _is_in_pieces(path):
        raise BadMesh("marks a case whose processors' files are collated, which VTK does not read. Run reconstructPar.")
    require_whole_archives(path)
    # pyvista first opens a case as reconstructed, and VTK complains if only the processors have a mesh.
    everything = require("vtkmodules.vtkCommonCore").vtkObject
    everything.GlobalWarningDisplayOff()
    try:
        reader = _open(path)
    finally:
        everything.GlobalWarningDisplayOn()
    reader.case_type = "decomposed" if _is_in_pieces(path) else "reconstructed"
    reader.cell_to_point_creation = False  # The solver's values are the cells'.
    reader.skip_zero_time = False
    reader.enable_all_cell_arrays()
    reader.enable_all_point_arrays()
    for name in reader.patch_array_names:
        # A group repeats its patches.
        reader.reader.SetPatchArrayStatus(name, not re.search(r"(^|/)(group|lagrangian)/", name))
    return _at_last_time(reader.reader)


def _exodus(path: Path) -> list[Block]:
    require_whole(path)
    with _heeding_complaints():
        reader = _open(path).reader
        reader.ApplyDisplacementsOff()  # Moved points would give the model its answer.
        reader.GenerateObjectIdCellArrayOff()
        for sort in (reader.GLOBAL, reader.NODAL, reader.ELEM_BLOCK, reader.SIDE_SET):
            reader.SetAllArrayStatus(sort, 1)
        for index in range(reader.GetNumberOfSideSetArrays()):
            reader.SetSideSetArrayStatus(reader.GetSideSetArrayName(index), 1)
        blocks = list(_leaves(_at_last_time(reader)))
    names = [reader.GetGlobalResultArrayName(index) for index in range(reader.GetNumberOfGlobalResultArrays())]
    for block in blocks:
        # A global variable comes with its value at every time.
        last = {name: np.array(block.grid.field_data[name][-1:]) for name in names if name in block.grid.field_data}
        block.grid.field_data.clear()
        block.grid.field_data.update(last)
    return blocks


def _xdmf(path: Path) -> Any:
    root = ElementTree.parse(path).getroot()
    for item in root.iter("DataItem"):
        # VTK makes up the values that an array in the text lacks.
        if item.get("Format", "XML").upper() == "XML" and not len(item) and "Reference" not in item.attrib:
            found, wanted = len((item.text or "").split()), math.prod(map(int, item.get("Dimensions", "0").split()))
            if found < wanted and not re.search(r"\.\w+:", item.text or ""):
                raise BadMesh(
                    f"has a DataItem of {found:,} values whose Dimensions ask for {wanted:,}. Export it again."
                )
    for element in root.iter():
        # DOLFINx spells the namespace with https, which VTK takes for another.
        element.tag = re.sub(
            r"^\{https://www\.w3\.org/(200\d)/XInclude", r"{http://www.w3.org/\1/XInclude", element.tag
        )
    series = [each for each in root.iter("Grid") if each.get("CollectionType", "").lower() == "temporal"]
    for each in (each for each in series if each.find(".//Time") is None):
        # Of steps that have no times, VTK would read the first.
        for number, step in enumerate(each.findall("Grid")):
            ElementTree.SubElement(step, "Time", Value=str(number))
    # VTK leaves out a series that ends before the others, such as a field that was written once.
    steps = [times for each in series if (times := each.findall("Grid/Time[@Value]"))]
    end = max((time.attrib["Value"] for times in steps for time in times), key=float, default="")
    for times in steps:
        own_end = max(float(time.attrib["Value"]) for time in times)
        for time in times:
            time.set("Value", end if float(time.attrib["Value"]) == own_end else time.attrib["Value"])
    ElementTree.register_namespace("xi", _XINCLUDE)
    reader = require("vtkmodules.vtkIOXdmf2").vtkXdmfReader()
    reader.SetInputString(ElementTree.tostring(root, "unicode"))
    reader.ReadFromInputStringOn()
    with contextlib.chdir(path.parent):
        return _at_last_time(reader)


@contextlib.contextmanager
def _heeding_complaints() -> Iterator[None]:
    """VTK reports a damaged file only in its log, and returns the part that it could read."""
    logger = require("vtkmodules.vtkCommonCore").vtkLogger
    with tempfile.NamedTemporaryFile("r", errors="replace") as log:
        logger.LogToFile(log.name, logger.TRUNCATE, logger.VERBOSITY_WARNING)
        try:
            yield
        finally:
            logger.EndLogToFile(log.name)
            for level, text in re.findall(r"(ERR|WARN)\| (?:vtk\w+ \(\w+\): )?(.*)", log.read()):
                # Information keys are notes on an array, such as its cached range or the reader that it came from.
                if not re.search(r"InformationKey|locate key", text) and (
                    level == "ERR" or re.search(r"error|unexpected|premature|EOF|could not|cannot", text, re.IGNORECASE)
                ):
                    raise ValueError(text)


_READERS: dict[str, Callable[[Path], Any]] = {
    ".vtkhdf": _series,
    ".case": _series,
    ".vtpc": _collection,
    ".cgns": _cgns,
    ".foam": _openfoam,
    ".xdmf": _xdmf,
    ".dat": read_tecplot,
    ".msh": read_gmsh,
    ".su2": read_su2,
}

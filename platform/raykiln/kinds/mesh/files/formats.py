"""The formats that can be read, and what a glance at a file's two ends can tell."""

import re
import zipfile
from pathlib import Path

PARTITIONED = (".pvtu", ".pvtp", ".pvts", ".pvtr", ".pvti")
"""An index of the pieces of one mesh, as a parallel solver writes them."""
SERIES = (".pvd", ".series")
MULTI_BLOCK = (".vtm", ".vtpd", ".vtpc")
_VTK_XML = (".vtu", ".vtp", ".vts", ".vtr", ".vti", ".pvd", *PARTITIONED, *MULTI_BLOCK)
_OTHERS = (".vtk", ".vtkhdf", ".xdmf", ".foam", ".cgns", ".exo", ".case", ".dat", ".msh", ".su2", ".stl", ".ply")
ARRAY_SUFFIXES = (".npz", ".h5")
SUFFIXES = (*_VTK_XML, ".series", *_OTHERS, *ARRAY_SUFFIXES)
_OTHER_SPELLINGS = {
    **dict.fromkeys((".e", ".ex2", ".exii"), ".exo"),
    **dict.fromkeys((".tec", ".tp"), ".dat"),
    ".vtmb": ".vtm",
    ".xmf": ".xdmf",
    ".openfoam": ".foam",
    ".encas": ".case",
    ".hdf5": ".h5",
}
EXODUS_NAME = re.compile(
    r"(?P<stem>.+\.(?:e|exo|ex2|exii))(?:-s\.?(?P<stage>\d+))?(?P<piece>\.\d+\.\d+)?", re.IGNORECASE
)
"""A solver goes on in `a.e-s002` when its mesh changes, and the first of four ranks writes `a.e.4.0`."""
TECPLOT_AXIS = r"(?:coord(?:inate)?[-_ ]?|points[:_])?{}(?:[-_ ]?coord(?:inate)?|/\w+)?\s*(?:\[[^]]*\]|\([^)]*\))?"
"""The name of a coordinate, as in X, CoordinateX, x/c and x [m]."""
UNKNOWN_FORMAT = (
    f"is not of a format that can be read. Those are: {' '.join(SUFFIXES)}. "
    "An OpenFOAM case is named by an empty file case.foam in its folder."
)
CUT_OFF = "It may be cut off: copy or export it again."
UNREADABLE = "If ParaView opens it, save it from there as .vtu."
_HDF5_MARK = b"\x89HDF\r\n\x1a\n"


class BadMesh(Exception):
    """What is wrong with a file and how to mend it, worded to follow the file's name."""


def format_of(path: Path) -> str:
    """The usual ending of the file's format."""
    suffix = path.suffix.lower()
    return ".exo" if EXODUS_NAME.fullmatch(path.name) else _OTHER_SPELLINGS.get(suffix, suffix)


def is_mesh(path: Path) -> bool:
    """Solvers also call their logs and tables .dat, so such a file must start as a Tecplot mesh does."""
    if path.suffix.lower() == ".dat" and path.stat().st_size:
        with path.open(errors="replace") as file:
            listed = re.search(r"(?is)\bVARIABLES\s*=(.*?)\bZONE\b", file.read(1 << 16))
        patterns = (rf"(?i)(?<![^\s,\"']){TECPLOT_AXIS.format(axis)}(?![^\s,\"'])" for axis in "xy")
        return listed is not None and all(re.search(pattern, listed[1]) for pattern in patterns)
    return format_of(path) in SUFFIXES


def ends_early(path: Path) -> bool:
    """The readers of many formats take such a file for a smaller mesh."""
    suffix, size = format_of(path), path.stat().st_size
    with path.open("rb") as file:
        head = file.read(4096)
        file.seek(max(0, size - 4096))
        tail = file.read()
    if not size:
        return suffix != ".foam"
    if head.startswith(_HDF5_MARK):
        start = {0: 40, 1: 44}.get(head[8] if size > 8 else 0, 28)  # Where each version keeps the file's length.
        return size < max(start + 8, int.from_bytes(head[start : start + 8], "little"))
    if suffix in (*_VTK_XML, ".xdmf"):
        begun = re.search(rb"<(?:VTKFile|Xdmf)", head) or re.fullmatch(rb"(?:<\?xml[^<]*)?(?:<[^>]*)?", head)
        return bool(begun) and not re.search(rb"</(?:VTKFile|Xdmf)\s*>", tail)
    if suffix == ".msh":
        return head.lstrip().startswith(b"$") and not re.search(rb"\$End\w+\s*$", tail)
    if suffix == ".stl":
        binary_size = 84 + 50 * int.from_bytes(head[80:84], "little")
        is_text = b"vertex" in head.lower() or (b"\0" not in head and head.lstrip()[:5].lower() == b"solid")
        return b"endsolid" not in tail.lower() if is_text else b"\0" in head and size < binary_size
    return suffix == ".npz" and head.startswith(b"PK") and not zipfile.is_zipfile(path)


def foam_file_ends_early(path: Path) -> bool:
    """VTK passes over a field whose header is cut. A case's folders may hold other files too, which are not judged."""
    with path.open("rb") as file:
        head = file.read(4096)
        file.seek(max(0, path.stat().st_size - 4096))
        tail = re.sub(rb"(?ms)(?:^|(?<=[\s;]))(?://[^\n]*|/\*.*?\*/)", b"", file.read()).rstrip()
    if not head.lstrip().startswith((b"/*-", b"FoamFile")):
        return not head and path.name[0] != "."
    return not re.search(rb"(?:[)};]|^\s*#.*)\Z", tail, re.MULTILINE)


def declared_points(path: Path) -> int | None:
    """The number of points in a VTK file's header."""
    with path.open("rb") as file:
        found = re.search(rb'NumberOfPoints *= *["\'] *(\d+)|^POINTS +(\d+)', file.read(4096), re.MULTILINE)
    return int(found[1] or found[2]) if found else None

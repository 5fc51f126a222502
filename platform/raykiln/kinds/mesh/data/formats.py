"""The formats that can be read, and what a glance at a file's two ends can tell."""

import re
from pathlib import Path

SOLVER_SUFFIXES = (".vtu", ".vtp", ".vtk", ".xdmf", ".xmf", ".msh", ".su2", ".stl", ".ply")
ARRAY_SUFFIXES = (".npz", ".h5", ".hdf5")
UNKNOWN_FORMAT = f"is not of a format that can be read. Those are: {' '.join(SOLVER_SUFFIXES + ARRAY_SUFFIXES)}."
CUT_OFF = "It may be cut off: copy or export it again."


def ending_problem(path: Path) -> str | None:
    """The readers of these formats take a file that ends early for a smaller mesh."""
    suffix, size = path.suffix.lower(), path.stat().st_size
    with path.open("rb") as file:
        head = file.read(4096)
        file.seek(max(0, size - 4096))
        tail = file.read()
    if suffix in (".vtu", ".vtp"):
        whole = b"</VTKFile>" in tail
    elif suffix == ".msh":
        whole = not head.lstrip().startswith(b"$") or re.search(rb"\$End\w+\s*$", tail) is not None
    elif suffix == ".stl":
        binary_size = 84 + 50 * int.from_bytes(head[80:84], "little")
        whole = b"endsolid" in tail.lower() if b"vertex" in head.lower() else size >= binary_size
    else:
        whole = size > 0
    return None if whole else f"ends early. {CUT_OFF}"


def declared_points(path: Path) -> int | None:
    """The number of points in a VTK file's header."""
    with path.open("rb") as file:
        found = re.search(rb'NumberOfPoints *= *["\'] *(\d+)|^POINTS +(\d+)', file.read(4096), re.MULTILINE)
    return int(found[1] or found[2]) if found else None

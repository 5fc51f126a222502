"""Read a Tecplot text file through VTK, which is given a copy in the one spelling that it reads right.

On its own it joins all times, reads zeros for missing values and for coordinates such as `x [m]`, and has no lines.
"""

import math
import re
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from raykiln.kinds.mesh.data.formats import CUT_OFF, TECPLOT_AXIS, UNREADABLE, BadMesh
from raykiln.kinds.mesh.data.mesh import require

_CORNERS = {"LINESEG": 2, "TRIANGLE": 3, "QUADRILATERAL": 4, "TETRAHEDRON": 4, "BRICK": 8}
_SHARING = ("VARSHARELIST", "CONNECTIVITYSHAREZONE", "PASSIVEVARLIST", "D", "FACENEIGHBORCONNECTIONS")
_RECORD = re.compile(r"^[ \t]*(ZONE|VARIABLES|TITLE|FILETYPE|TEXT|GEOMETRY|\w+AUXDATA)\b", re.IGNORECASE | re.MULTILINE)
_SETTING = re.compile(r'[\s,]*(AUXDATA\s+\S+?|[A-Za-z]\w*)\s*=\s*("[^"]*"|\([^)]*\)|[^\s,]+)', re.IGNORECASE)


@dataclass(frozen=True)
class _Zone:
    settings: dict[str, str]
    values: str

    def get(self, *names: str, default: str = "") -> str:
        return next((self.settings[name].upper() for name in names if name in self.settings), default)

    @property
    def element(self) -> str:
        """Empty for an ordered zone."""
        return self.get("ET", "ZONETYPE").removeprefix("FE").removeprefix("ORDERED")

    @property
    def sizes(self) -> list[int]:
        return [int(self.get(axis, default="1")) for axis in "IJK"]

    @property
    def is_line(self) -> bool:
        return self.element == "LINESEG" if self.element else math.prod(self.sizes) == max(self.sizes)


def read_tecplot(path: Path) -> Any:
    """The zones of the last time, as a multi-block data set."""
    pyvista = require("pyvista")
    variables, zones = _parse(path)
    labels = [f"V{index}" for index in range(len(variables))]
    for axis in "XYZ":
        pattern = re.compile(TECPLOT_AXIS.format(axis), re.IGNORECASE)
        if named := [index for index, name in enumerate(variables) if pattern.fullmatch(name)]:
            labels[named[0]] = axis
        elif axis != "Z":
            raise BadMesh(f"has no coordinate {axis} among its variables {', '.join(variables)}. Name one {axis}.")
    with tempfile.NamedTemporaryFile("w", suffix=".dat") as copy:
        copy.write("VARIABLES = " + " ".join(f'"{label}"' for label in labels) + "\n")
        for title, zone in zones:
            copy.writelines(_rewritten(zone, title, len(variables)))
        copy.flush()
        grids = pyvista.TecplotReader(copy.name).read()
    blocks = pyvista.MultiBlock()
    for (title, zone), read in zip(zones, grids, strict=True):
        grid = read
        if zone.is_line:
            grid = pyvista.UnstructuredGrid(
                {pyvista.CellType.LINE: read.cell_connectivity.reshape(-1, 3)[:, :2]}, read.points
            )
        for sort in ("point_data", "cell_data"):
            data = getattr(read, sort)
            fields = {
                name: np.array(data.pop(label)) for name, label in zip(variables, labels, strict=True) if label in data
            }
            getattr(grid, sort).update(fields)
        blocks.append(grid, title)
    return blocks


def _parse(path: Path) -> tuple[list[str], list[tuple[str, _Zone]]]:
    """The variables, and the zones of the last time with their titles."""
    text = re.sub(r"(?m)^[ \t]*#.*", "", path.read_text("utf-8-sig", errors="replace"))
    _, *parts = _RECORD.split(text)
    records = [(name.upper(), body) for name, body in zip(parts[::2], parts[1::2], strict=True)]
    listed = next((body for name, body in records if name == "VARIABLES"), "")
    variables = [name.strip("\"' ") for name in re.findall(r'"[^"]*"|\'[^\']*\'|[^\s,=]+', listed)]
    zones = [_zone(body) for name, body in records if name == "ZONE"]
    if not variables or not zones:
        raise BadMesh("is not a Tecplot text file: it lacks VARIABLES or ZONE. Export it as Tecplot ASCII, or as .vtu.")
    # Strand 0 holds the zones that stay the same at all times.
    timed = [zone for zone in zones if "SOLUTIONTIME" in zone.settings and zone.get("STRANDID") != "0"]
    last = max((float(zone.get("SOLUTIONTIME")) for zone in timed), default=0)
    earlier = {id(zone) for zone in timed if float(zone.get("SOLUTIONTIME")) < last}
    titles = (zone.settings.get("T") or f"zone {number}" for number, zone in enumerate(zones, start=1))
    return variables, [(title, zone) for title, zone in zip(titles, zones, strict=True) if id(zone) not in earlier]


def _zone(body: str) -> _Zone:
    settings, position = {}, 0
    while setting := _SETTING.match(body, position):
        settings[setting[1].upper()], position = setting[2].strip('"'), setting.end()
    return _Zone(settings, body[position:])


def _rewritten(zone: _Zone, title: str, variables: int) -> list[str]:
    element = zone.element
    unread = [name for name in _SHARING if zone.get(name, default="0") != "0"]
    if unread or element not in ("", *_CORNERS):
        advice = "Export it with all values written out in each zone, or as CGNS or .vtu."
        raise BadMesh(f"has {[*unread, element][0]} in the zone {title!r}, which VTK does not read. {advice}")
    if element:
        points, cells = int(zone.get("N", "NODES")), int(zone.get("E", "ELEMENTS"))
    else:
        points, cells = math.prod(zone.sizes), math.prod(max(1, size - 1) for size in zone.sizes)
    if element or zone.is_line:
        header = f"N={points}, E={cells}, ET={'TRIANGLE' if zone.is_line else element}, F=FE"
    else:
        header = "I={}, J={}, K={}, F=".format(*sorted(zone.sizes, key=lambda size: size == 1))
    centred = _cell_centred(zone.get("VARLOCATION"), variables)
    usual = "BLOCK" if centred or "ZONETYPE" in zone.settings else "POINT"
    header += zone.get("F", "DATAPACKING", default=usual).removeprefix("FE")
    if centred:
        header += f", VARLOCATION=([{','.join(map(str, sorted(centred)))}]=CELLCENTERED)"

    # Fortran writes 1.5D+03, which C would read as 1.5.
    values = zone.values.replace(",", " ").replace("D", "E").replace("d", "e")
    if stray := re.search(r"(?i)(?<!\S)(?![-+]?(?:(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?|nan|inf\w*)(?!\S))\S+", values):
        raise BadMesh(f"has {stray[0][:40]!r} in the zone {title!r}, where a number belongs. {UNREADABLE}")
    found = sum(len(line.split()) for line in values.splitlines())
    wanted = points * (variables - len(centred)) + cells * (len(centred) + _CORNERS.get(element, 0))
    if found != wanted:
        advice = CUT_OFF if found < wanted else "Export it again."
        raise BadMesh(f"has {found:,} values in the zone {title!r}, whose header asks for {wanted:,}. {advice}")
    if zone.is_line:  # Each segment goes as a triangle that repeats a corner.
        values, *ends = values.rsplit(maxsplit=2 * cells if element else 0)
        pairs = (
            np.array(ends, int).reshape(-1, 2) if element else np.minimum(np.arange(cells)[:, None] + [1, 2], points)
        )
        values += "".join(f"\n{first} {second} {second}" for first, second in pairs.tolist())
    return [f"ZONE {header}\n", values, "\n"]


def _cell_centred(locations: str, variables: int) -> set[int]:
    """The variables' numbers, from `([3-5,7]=CELLCENTERED)` or `(NODAL, NODAL, CELLCENTERED)`."""
    if "[" not in locations:
        return {number for number, word in enumerate(re.findall(r"\w+", locations), start=1) if word != "NODAL"}
    lists = ",".join(re.findall(r"\[([^]]*)\]\s*=\s*CELLCENTERED", locations))
    spans = [(int(first), int(last or first)) for first, last in re.findall(r"(\d+)(?:\s*-\s*(\d+))?", lists)]
    return {number for number in range(1, variables + 1) if any(first <= number <= last for first, last in spans)}

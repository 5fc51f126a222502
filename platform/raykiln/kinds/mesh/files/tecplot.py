"""Read a Tecplot text file through VTK, which is given a copy in the one spelling that it reads right.

On its own it joins all times, reads zeros for missing values and for coordinates such as `x [m]`, drops fields that
come before the coordinates, and knows neither lines nor values that zones share.
"""

import contextlib
import math
import re
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np

from raykiln.kinds.mesh.files.formats import CUT_OFF, TECPLOT_AXIS, UNREADABLE, BadMesh
from raykiln.kinds.mesh.files.mesh import require

_CORNERS = {"LINESEG": 2, "TRIANGLE": 3, "QUADRILATERAL": 4, "TETRAHEDRON": 4, "BRICK": 8}
_UNREAD = ("PASSIVEVARLIST", "D", "FACENEIGHBORCONNECTIONS")
_RECORD = re.compile(r"^[ \t]*(ZONE|VARIABLES|TITLE|FILETYPE|TEXT|GEOMETRY|\w+AUXDATA)\b", re.IGNORECASE | re.MULTILINE)
_SETTING = re.compile(r'[\s,]*(AUXDATA\s+\S+?|[A-Za-z]\w*)\s*=\s*("[^"]*"|\([^)]*\)|[^\s,]+)', re.IGNORECASE)
_STRAY = re.compile(r"(?i)(?<!\S)(?![-+]?(?:(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?|nan|inf|infinity)(?!\S))\S+")


@dataclass(frozen=True)
class _Zone:
    title: str
    settings: dict[str, str]
    text: str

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
    def points(self) -> int:
        return int(self.get("N", "NODES")) if self.element else math.prod(self.sizes)

    @property
    def cells(self) -> int:
        return int(self.get("E", "ELEMENTS")) if self.element else math.prod(max(1, size - 1) for size in self.sizes)

    @property
    def is_line(self) -> bool:
        return self.element == "LINESEG" if self.element else self.points == max(self.sizes)


@dataclass(frozen=True)
class _Values:
    columns: list[np.ndarray]
    on_cells: set[int]
    """The indices of the variables that are cell-centred."""
    corners: np.ndarray


def read_tecplot(path: Path) -> Any:
    """The zones of the last time, as a multi-block data set."""
    pyvista = require("pyvista")
    variables, zones = _parse(path)
    axes = _axes(variables)
    labels = axes | {index: f"V{index}" for index in range(len(variables)) if index not in axes}
    values: list[_Values] = []
    for zone in zones:
        values.append(_values(zone, len(variables), values))
    last = _at_last_time(zones)
    with tempfile.NamedTemporaryFile("w", suffix=".dat") as copy:
        copy.write("VARIABLES = " + " ".join(f'"{label}"' for label in labels.values()) + "\n")
        for index in last:
            _write(copy, zones[index], values[index], list(labels))
        copy.flush()
        grids = pyvista.TecplotReader(copy.name).read()
    blocks = pyvista.MultiBlock()
    for zone, read in zip((zones[index] for index in last), grids, strict=True):
        grid = read
        if zone.is_line:
            pairs = read.cell_connectivity.reshape(-1, 3)[:, :2]
            grid = pyvista.UnstructuredGrid({pyvista.CellType.LINE: pairs}, read.points)
        for sort in ("point_data", "cell_data"):
            data = getattr(read, sort)
            fields = {variables[index]: np.array(data.pop(label)) for index, label in labels.items() if label in data}
            getattr(grid, sort).update(fields)
        blocks.append(grid, zone.title)
    return blocks


def _parse(path: Path) -> tuple[list[str], list[_Zone]]:
    text = re.sub(r"(?m)^[ \t]*#.*", "", path.read_text("utf-8-sig", errors="replace"))
    _, *parts = _RECORD.split(text)
    records = [(name.upper(), body) for name, body in zip(parts[::2], parts[1::2], strict=True)]
    listed = next((body for name, body in records if name == "VARIABLES"), "")
    variables = [name.strip("\"' ") for name in re.findall(r'"[^"]*"|\'[^\']*\'|[^\s,=]+', listed)]
    zones: list[_Zone] = []
    for body in (body for name, body in records if name == "ZONE"):
        settings, position = {}, 0
        while setting := _SETTING.match(body, position):
            settings[setting[1].upper()], position = setting[2].strip('"'), setting.end()
        zones.append(_Zone(settings.get("T") or f"zone {len(zones) + 1}", settings, body[position:]))
    if not variables or not zones:
        raise BadMesh("is not a Tecplot text file: it lacks VARIABLES or ZONE. Export it as Tecplot ASCII, or as .vtu.")
    return variables, zones


def _axes(variables: list[str]) -> dict[int, str]:
    """The coordinates, by their variables' indices."""
    axes = {}
    for axis in "XYZ":
        pattern = re.compile(TECPLOT_AXIS.format(axis), re.IGNORECASE)
        if named := [index for index, name in enumerate(variables) if pattern.fullmatch(name)]:
            # Beside a true coordinate, a ratio such as x/c or y/delta is a field.
            axes[min(named, key=lambda index: bool(re.match(r"[^[(]*/", variables[index])))] = axis
        elif axis != "Z":
            raise BadMesh(f"has no coordinate {axis} among its variables {', '.join(variables)}. Name one {axis}.")
    return axes


def _at_last_time(zones: list[_Zone]) -> list[int]:
    # Strand 0 holds the zones that stay the same at all times.
    times = {
        index: float(zone.get("SOLUTIONTIME"))
        for index, zone in enumerate(zones)
        if "SOLUTIONTIME" in zone.settings and zone.get("STRANDID") != "0"
    }
    last = max(times.values(), default=0)
    return [index for index in range(len(zones)) if times.get(index, last) == last]


def _values(zone: _Zone, variables: int, earlier: list[_Values]) -> _Values:
    unread = [name for name in _UNREAD if zone.get(name, default="0") != "0"]
    if unread or zone.element not in ("", *_CORNERS):
        advice = "Export it with all values written out in each zone, or as CGNS or .vtu."
        raise BadMesh(f"has {[*unread, zone.element][0]} in the zone {zone.title!r}, which is not read. {advice}")

    def source(number: str) -> _Values:
        if not 1 <= int(number or len(earlier)) <= len(earlier):
            raise BadMesh(f"has a zone {zone.title!r} that shares values with no earlier zone. Export it again.")
        return earlier[int(number or len(earlier)) - 1]

    lists = re.findall(r"\[([^]]*)\](?:\s*=\s*(\d+))?", zone.get("VARSHARELIST"))
    shared = {index: source(number) for listed, number in lists for index in _indices(listed, variables)}
    on_cells = _cell_centred(zone.get("VARLOCATION"), variables)
    on_cells |= {index for index, each in shared.items() if index in each.on_cells}
    own = [index for index in range(variables) if index not in shared]
    sizes = [zone.cells if index in on_cells else zone.points for index in range(variables)]
    lengths, corner_count = [sizes[index] for index in own], zone.cells * _CORNERS.get(zone.element, 0)
    cells_from = zone.get("CONNECTIVITYSHAREZONE").lstrip("0")

    numbers, wanted = _numbers(zone), sum(lengths) + (0 if cells_from else corner_count)
    if len(numbers) != wanted:
        problem = f"has {len(numbers):,} values in the zone {zone.title!r}, whose header asks for {wanted:,}."
        raise BadMesh(f"{problem} {CUT_OFF if len(numbers) < wanted else 'Export it again.'}")
    table, corners = np.split(numbers, [sum(lengths)])
    usual = "BLOCK" if on_cells or "ZONETYPE" in zone.settings else "POINT"
    by_point = zone.get("F", "DATAPACKING", default=usual).endswith("POINT")
    given = iter(table.reshape(zone.points, len(own)).T if by_point else np.split(table, np.cumsum(lengths)))
    columns = [shared[index].columns[index] if index in shared else next(given) for index in range(variables)]
    corners = source(cells_from).corners if cells_from else corners.astype(int)
    if [*map(len, columns), len(corners)] != [*sizes, corner_count]:
        raise BadMesh(f"has a zone {zone.title!r} that shares values with one of another size. Export it again.")
    return _Values(columns, on_cells, corners)


def _numbers(zone: _Zone) -> np.ndarray:
    text = zone.text.replace(",", " ").replace("D", "E").replace("d", "e").strip()  # Fortran writes 1.5D+03.
    with contextlib.suppress(ValueError):
        return np.fromstring(text, sep=" ")
    text = re.sub(r"(?<=\d)(?=[-+]\d{3}(?!\S))", "e", text)  # It also writes 0.1-100, and 3*0.5 for a repeated value.
    text = re.sub(r"(?<!\S)(\d{1,8})\*(\S+)", lambda each: f"{each[2]} " * int(each[1]), text)
    if stray := _STRAY.search(text):
        raise BadMesh(f"has {stray[0][:40]!r} in the zone {zone.title!r}, where a number belongs. {UNREADABLE}")
    return np.fromstring(text, sep=" ")


def _write(copy: IO[str], zone: _Zone, values: _Values, order: list[int]) -> None:
    corners = values.corners
    if zone.is_line:  # Each segment goes as a triangle that repeats a corner.
        pairs = corners if zone.element else np.minimum(np.arange(zone.cells)[:, None] + [1, 2], zone.points)
        corners = pairs.reshape(-1, 2)[:, [0, 1, 1]]
    if zone.element or zone.is_line:
        header = f"N={zone.points}, E={zone.cells}, ET={'TRIANGLE' if zone.is_line else zone.element}, F=FEBLOCK"
    else:
        header = "I={}, J={}, K={}, F=BLOCK".format(*sorted(zone.sizes, key=lambda size: size == 1))
    if centred := [str(number) for number, index in enumerate(order, start=1) if index in values.on_cells]:
        header += f", VARLOCATION=([{','.join(centred)}]=CELLCENTERED)"
    copy.write(f"ZONE {header}\n")
    for column in (*(values.columns[index] for index in order), corners.ravel()):
        # VTK refuses a number that is too small for single precision.
        copy.writelines(f"{each}\n" for each in np.where(np.abs(column) < 1e-37, 0, column).tolist())


def _cell_centred(locations: str, variables: int) -> set[int]:
    """The variables' indices, from `([3-5,7]=CELLCENTERED)` or `(NODAL, NODAL, CELLCENTERED)`."""
    if "[" not in locations:
        return {index for index, word in enumerate(re.findall(r"\w+", locations)) if word != "NODAL"}
    return _indices(",".join(re.findall(r"\[([^]]*)\]\s*=\s*CELLCENTERED", locations)), variables)


def _indices(listed: str, variables: int) -> set[int]:
    """From numbers that count from 1, as in `3-5,7`."""
    spans = [(int(first), int(last or first)) for first, last in re.findall(r"(\d+)(?:\s*-\s*(\d+))?", listed)]
    return {index for index in range(variables) if any(first <= index + 1 <= last for first, last in spans)}

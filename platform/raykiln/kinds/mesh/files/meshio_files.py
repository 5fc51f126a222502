"""Read Gmsh and SU2 files with meshio, which is also how pyvista reads them."""

import io
import mmap
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from raykiln.kinds.mesh.files.formats import CUT_OFF, BadMesh
from raykiln.kinds.mesh.files.mesh import in_3d, require

_SECTION = re.compile(rb"^(?:\xef\xbb\xbf)?\$(\w+)[ \t]*\r?\n", re.MULTILINE)


def read_su2(path: Path) -> Any:
    return _grid(require("meshio").su2.read(str(path)))


def _grid(mesh: Any) -> Any:
    """Only the points and cells. pyvista would take the tags in meshio's sets for cell numbers."""
    if not mesh.cells:
        raise ValueError("its cells are missing")
    try:
        return require("pyvista").from_meshio(require("meshio").Mesh(in_3d(mesh.points), mesh.cells))
    except KeyError as error:
        raise BadMesh(f"has elements of the type {error}, which is not read. Save it with order 1 or 2.") from None


def read_gmsh(path: Path) -> Any:
    """meshio ignores the tags that say which node or element a value belongs to, so the fields are placed here."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        sections = list(_sections(content))
    parts = dict(sections)
    if not {"MeshFormat", "Nodes", "Elements"} <= parts.keys():
        raise BadMesh("is not a Gmsh mesh: it lacks $MeshFormat, $Nodes or $Elements. Save it from Gmsh with its mesh.")
    with tempfile.NamedTemporaryFile() as bare:
        for name in ("MeshFormat", "Nodes", "Elements"):
            bare.writelines([f"${name}\n".encode(), parts[name], f"$End{name}\n".encode()])
        bare.flush()
        mesh = require("meshio").gmsh.read(bare.name)
    grid = _grid(mesh)

    version, binary = parts["MeshFormat"].split()[0].decode(), parts["MeshFormat"].split()[1] == b"1"
    wanted = np.ones(grid.n_cells, bool)
    if node_views := _views(sections, "NodeData", binary):
        tags = _node_tags(parts["Nodes"], version, binary)
        grid.point_data.update({name: _placed(*view, tags) for name, view in node_views.items()})
    if element_views := _views(sections, "ElementData", binary):
        tags = _element_tags(parts["Elements"], version, binary, mesh.cells)
        grid.cell_data.update({name: _placed(*view, tags) for name, view in element_views.items()})
        # Results are usually on the body's elements alone, and not on those that mark its boundary.
        dimensions = np.concatenate([np.full(len(block), block.dim) for block in mesh.cells])
        has_values = np.isin(tags, np.concatenate([given for given, _ in element_views.values()]))
        wanted = has_values | (dimensions == dimensions[has_values].max(initial=0))
    if version.startswith("2"):
        wanted &= _first_mentions(mesh.cells)
    if wanted.all():
        return grid
    return grid.extract_cells(np.flatnonzero(wanted), pass_cell_ids=False, pass_point_ids=False)


def _sections(content: mmap.mmap) -> Iterator[tuple[str, bytes]]:
    position = 0
    while start := _SECTION.search(content, position):
        if (end := content.find(b"$End" + start[1], start.end())) < 0:
            raise BadMesh(f"ends inside ${start[1].decode()}. {CUT_OFF}")
        yield start[1].decode(), content[start.end() : end]
        position = end + 1


def _first_mentions(blocks: list[Any]) -> np.ndarray:
    """Version 2 repeats an element for each physical group that it is in."""
    types = np.concatenate([np.full(len(block), hash(block.type)) for block in blocks])
    first = np.zeros(len(types), bool)
    for name in {block.type for block in blocks}:
        corners = np.sort(np.concatenate([block.data for block in blocks if block.type == name]), axis=1)
        first[np.flatnonzero(types == hash(name))[np.unique(corners, axis=0, return_index=True)[1]]] = True
    return first


def _views(sections: list[tuple[str, bytes]], sort: str, binary: bool) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Each field's tags and values at its last step, which may be spread over several sections."""
    steps: dict[str, dict[int, list[tuple[np.ndarray, np.ndarray]]]] = {}
    for body in (io.BytesIO(body) for name, body in sections if name == sort):
        texts, _, numbers = ([body.readline().strip() for _ in range(int(body.readline()))] for _ in range(3))
        step, components, count = map(int, numbers[:3])
        if binary:
            rows = np.frombuffer(body.read(), [("tag", "i4"), ("values", "f8", (components,))], count)
            view = rows["tag"], rows["values"]
        else:
            table = np.fromstring(body.read(), sep=" ").reshape(count, 1 + components)
            view = table[:, 0].astype(int), table[:, 1:]
        steps.setdefault(texts[0].decode(errors="replace").strip('"'), {}).setdefault(step, []).append(view)
    last = {name: views[max(views)] for name, views in steps.items()}
    return {
        name: (np.concatenate([a for a, _ in views]), np.concatenate([b for _, b in views]))
        for name, views in last.items()
    }


def _placed(given: np.ndarray, values: np.ndarray, tags: np.ndarray) -> np.ndarray:
    """A row for each of `tags`, with NaN where the field has none."""
    order = np.argsort(given, kind="stable")
    rows = order[np.searchsorted(given[order], tags, "right") - 1]
    return np.where((given[rows] == tags)[:, None], values[rows], np.nan)


class _Numbers:
    """The numbers of a section, from text or from bytes."""

    def __init__(self, body: bytes, binary: bool) -> None:
        self._source = np.frombuffer(body, "u1") if binary else np.fromstring(body, sep=" ")
        self._binary, self._position = binary, 0

    def take(self, count: int, dtype: str) -> np.ndarray:
        start = self._position
        self._position += int(count) * (np.dtype(dtype).itemsize if self._binary else 1)
        part = self._source[start : self._position]
        return part.view(dtype) if self._binary else part.astype(dtype)


def _node_tags(body: bytes, version: str, binary: bool) -> np.ndarray:
    if version.startswith("2"):
        count, _, body = body.partition(b"\n")
        return np.frombuffer(body, "i4", 7 * int(count))[::7] if binary else np.fromstring(body, sep=" ")[::4]
    if version in ("4", "4.0"):
        raise BadMesh("has fields in Gmsh's format 4.0. Save it in format 4.1 or 2.2.")
    numbers, tags = _Numbers(body, binary), []
    for _ in range(numbers.take(4, "i8")[0]):
        numbers.take(3, "i4")
        tags.append(numbers.take(numbers.take(1, "i8")[0], "i8"))
        numbers.take(3 * len(tags[-1]), "f8")
    return np.concatenate(tags)


def _element_tags(body: bytes, version: str, binary: bool, blocks: list[Any]) -> np.ndarray:
    tags = []
    if not version.startswith("2"):
        numbers = _Numbers(body, binary)
        numbers.take(4, "i8")
        for block in blocks:
            numbers.take(3, "i4")
            width = 1 + block.data.shape[1]
            tags.append(numbers.take(numbers.take(1, "i8")[0] * width, "i8")[::width])
    elif binary:
        numbers = _Numbers(body.partition(b"\n")[2], binary)
        for block in blocks:
            left = len(block)
            while left > 0:
                _, count, labels = numbers.take(3, "i4")
                width, left = 1 + labels + block.data.shape[1], left - count
                tags.append(numbers.take(count * width, "i4")[::width])
    else:
        tags.append(np.array([int(line.split(maxsplit=1)[0]) for line in body.strip().splitlines()[1:]]))
    return np.concatenate(tags)

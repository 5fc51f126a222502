"""Count what a file holds against what it declares, where its reader would make up the rest or crash."""

import gzip
import math
import mmap
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from raykiln.kinds.mesh.files.companions import companions, ensight_entries
from raykiln.kinds.mesh.files.formats import CUT_OFF, BadMesh, format_of

_NETCDF_SIZES = (0, 1, 1, 2, 4, 4, 8, 1, 2, 4, 8, 8)
_PLY_SIZES = {"char": 1, "int8": 1, "short": 2, "int16": 2, "double": 8, "float64": 8}
_VTK_KEYWORD = re.compile(rb"^[ \t]*(?!(?i:nan|inf)\b)[A-Za-z_][^\n]*", re.MULTILINE)
_VTK_COMPONENTS = {"VECTORS": 3, "NORMALS": 3, "TENSORS": 9, "TENSORS6": 6, "GLOBAL_IDS": 1}
_VTK_CELL_LISTS = ("CELLS", "POLYGONS", "LINES", "VERTICES", "TRIANGLE_STRIPS")


def require_whole(path: Path) -> None:
    checks = {".ply": _ply_is_whole, ".vtk": _legacy_vtk_is_whole, ".su2": _su2_is_whole, ".exo": _netcdf_is_whole}
    checks |= dict.fromkeys((".vtu", ".vtp"), _xml_is_whole)
    if is_whole := checks.get(format_of(path)):
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            if not is_whole(content):
                raise BadMesh(f"holds fewer values than it declares. {CUT_OFF}")


def require_whole_variables(case: Path, grids: Sequence[Any]) -> None:
    """Beyond the end of an EnSight variable's file, VTK makes up the values that these parts need."""
    for key, words, files in ensight_entries(case):
        if not key.endswith((" per node", " per element")) or key.startswith("complex"):
            continue
        name = next(word for word in words if not word.isdecimal())
        sorts = (grid.point_data if key.endswith("node") else grid.cell_data for grid in grids)
        sizes = [data[name].size for data in sorts if name in data]
        content = files[-1].read_bytes()
        if b"partial" in content:
            continue
        if content.isascii() and b"\0" not in content:
            # EnSight 6 packs numbers with no space, and only Gold numbers each part.
            numbers = sum(1 for _ in re.finditer(rb"(?i)[\d.]+(?:e[-+]?\d\d)?|nan|inf", content.partition(b"\n")[2]))
            whole = numbers >= content.count(b"\npart") + (
                sum(sizes) if b"\npart" in content else max(sizes, default=0)
            )
        else:
            parts = len(re.findall(rb"part[ \0]{16}", content[80:]))
            whole = len(content) >= 80 * (1 + 2 * parts) + 4 * (sum(sizes) if parts else max(sizes, default=0))
        if not whole:
            raise BadMesh(f"needs {files[-1]}, which holds fewer values than its parts have. {CUT_OFF}")


def require_whole_archives(case: Path) -> None:
    """VTK passes over a compressed OpenFOAM field that it cannot unpack."""
    for path in (each for each in companions(case) if each.suffix == ".gz"):
        try:
            with gzip.open(path) as file:
                file.seek(0, os.SEEK_END)
        except EOFError:
            raise BadMesh(f"needs {path}, which ends early. {CUT_OFF}") from None


def ends_inside_data(path: Path) -> bool:
    """Of a legacy VTK file that its reader gave up on. Each of its sections ends with a line's end, binary ones too."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return content[:5] == b"# vtk" and not content[-1:].isspace()


def _netcdf_is_whole(content: mmap.mmap) -> bool:
    """The netCDF library reads zeros beyond the end of a file in its classic formats."""
    if content[:3] != b"CDF":
        return True
    version, position = content[3], 4

    def number(size: int = 8 if version == 5 else 4) -> int:
        nonlocal position
        position += size
        if position > len(content):
            raise EOFError
        return int.from_bytes(content[position - size : position], "big")

    def skip(size: int) -> None:
        nonlocal position
        position += size + -size % 4

    def named_items() -> Iterator[None]:
        number(4)
        for _ in range(number()):
            skip(number())
            yield

    def skip_attributes() -> None:
        for _ in named_items():
            skip(_NETCDF_SIZES[number(4)] * number())

    try:
        records, lengths = number(), [number() for _ in named_items()]
        skip_attributes()
        variables = []
        for _ in named_items():
            shape = [lengths[number()] for _ in range(number())]
            skip_attributes()
            size = _NETCDF_SIZES[number(4)] * math.prod(filter(None, shape))
            number()
            variables.append((0 in shape, size, number(4 if version == 1 else 8)))
    except EOFError:
        return False
    earlier = (records - 1) * sum(size for in_records, size, _ in variables if in_records)
    return all(
        start + size + earlier * in_records <= len(content)
        for in_records, size, start in variables
        if records or not in_records
    )


def _xml_is_whole(content: mmap.mmap) -> bool:
    """VTK makes room for what the header declares before it reads. No compression packs a hundred points in a byte."""
    return all(
        int(count) <= 100 * len(content) for count in re.findall(rb'NumberOf[A-Z]\w+ *= *"(\d+)', content[:4096])
    )


def _ply_is_whole(content: mmap.mmap) -> bool:
    if content[:3] != b"ply":
        return True  # Its reader will say what it is not.
    if (end := content.find(b"end_header")) < 0 or not (position := content.find(b"\n", end) + 1):
        return False
    header = content[:end].decode("latin-1")
    elements = [
        (int(part.split()[1]), [line.split()[1:-1] for line in part.splitlines() if line.startswith("property")])
        for part in header.split("\nelement")[1:]
    ]
    if "format ascii" in header:
        rows = content[position:].split(b"\n")
        rows, count = [row for row in rows if row.strip()], sum(count for count, _ in elements)
        if len(rows) != count:
            return len(rows) > count
        last, properties = rows[-1].split(), next(each for count, each in reversed(elements) if count)
        return len(last) >= len(properties) + (int(last[0]) if properties[0][0] == "list" else 0)

    for count, properties in elements:
        sizes = [
            [_PLY_SIZES.get(name.removeprefix("u"), 4) for name in types if name != "list"] for types in properties
        ]
        if all(len(each) == 1 for each in sizes):
            position += count * sum(each[0] for each in sizes)
            continue
        for _ in range(count):
            for first, *item in sizes:
                length = int.from_bytes(
                    content[position : position + first], "big" if "big_endian" in header else "little"
                )
                position += first + (length * item[0] if item else 0)
            if position > len(content):
                return False
    return position <= len(content)


def _legacy_vtk_is_whole(content: mmap.mmap) -> bool:
    """VTK notices binary data that ends early, but not text. A cut can only be in the last section."""
    if not re.search(rb"^\s*ASCII\s*$", content[:1024], re.MULTILINE | re.IGNORECASE):
        return True
    tuples = components = wanted = start = 0
    sizes = [0, 0]
    for match in _VTK_KEYWORD.finditer(content, content.find(b"DATASET")):
        keyword, *words = match[0].decode("latin-1").upper().split()
        numbers, start, wanted = [int(word) for word in words if word.isdecimal()], match.end(), 0
        if keyword in ("POINT_DATA", "CELL_DATA"):
            tuples, wanted = numbers[0], 1
        elif keyword == "SCALARS":
            components = int(words[2]) if len(words) > 2 else 1
            wanted = tuples * components
        elif keyword == "LOOKUP_TABLE":
            wanted = 4 * int(words[1]) if len(words) > 1 else tuples * components
        elif keyword in _VTK_COMPONENTS:
            wanted = tuples * _VTK_COMPONENTS[keyword]
        elif keyword in _VTK_CELL_LISTS:
            sizes, wanted = numbers, numbers[1]
        elif keyword in ("OFFSETS", "CONNECTIVITY"):
            wanted = sizes[0] + sizes[1] if keyword == "OFFSETS" else sizes[1]
        elif keyword in ("POINTS", "CELL_TYPES"):
            wanted = numbers[0] * (3 if keyword == "POINTS" else 1)
        elif len(numbers) == 2 and len(words) == 3 and words[2] != "STRING":  # An array of a FIELD.
            wanted = numbers[0] * numbers[1]
    return len(content[start:].split(maxsplit=wanted)) >= wanted


def _su2_is_whole(content: mmap.mmap) -> bool:
    sections = list(re.finditer(rb"(NELEM|NPOIN|NMARK|MARKER_ELEMS) *= *(\d+)[^\n]*", content))
    markers = sum(int(each[2]) if each[1] == b"NMARK" else -(each[1] == b"MARKER_ELEMS") for each in sections)
    return not sections or (
        markers <= 0 and content[sections[-1].end() :].rstrip().count(b"\n") >= int(sections[-1][2])
    )

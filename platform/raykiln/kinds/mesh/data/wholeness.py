"""Count what a file holds against what it declares, where its reader would make up the rest or crash."""

import mmap
import re
from pathlib import Path
from xml.etree import ElementTree

_PLY_SIZES = {"char": 1, "int8": 1, "short": 2, "int16": 2, "double": 8, "float64": 8}
_VTK_KEYWORD = re.compile(rb"^[ \t]*(?!(?i:nan|inf)\b)[A-Za-z_][^\n]*", re.MULTILINE)
_VTK_COMPONENTS = {"VECTORS": 3, "NORMALS": 3, "TENSORS": 9, "TENSORS6": 6, "GLOBAL_IDS": 1}
_VTK_CELL_LISTS = ("CELLS", "POLYGONS", "LINES", "VERTICES", "TRIANGLE_STRIPS")


def require_whole(path: Path) -> None:
    """Raises an exception that says what is missing."""
    suffix = path.suffix.lower()
    if suffix in (".xdmf", ".xmf"):
        ElementTree.parse(path)
    elif is_whole := {".ply": _ply_is_whole, ".vtk": _legacy_vtk_is_whole, ".su2": _su2_is_whole}.get(suffix):
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            whole = is_whole(content)
        if not whole:
            raise ValueError("it holds fewer values than it declares")


def _ply_is_whole(content: mmap.mmap) -> bool:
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
    return (
        bool(sections) and markers <= 0 and content[sections[-1].end() :].rstrip().count(b"\n") >= int(sections[-1][2])
    )

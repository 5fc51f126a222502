"""The other files that a mesh file stands for: its pieces, its arrays, its times, or the case around it."""

import glob
import importlib
import json
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

from raykiln.kinds.mesh.files.formats import (
    CUT_OFF,
    EXODUS_NAME,
    MULTI_BLOCK,
    PARTITIONED,
    SERIES,
    BadMesh,
    ends_early,
    foam_file_ends_early,
    format_of,
)
from raykiln.kinds.mesh.files.reader_process import in_reader_process

_NO_CASE = "marks an OpenFOAM case, and there is no constant/polyMesh beside it. Put it in the folder of a meshed case."


@dataclass(frozen=True)
class Member:
    path: Path
    time: float = 0.0
    block: str = ""


def members(path: Path) -> list[Member]:
    """The files that this one names, at every time. They may be missing."""
    lister = _LISTERS.get(format_of(path))
    try:
        return list(lister(path)) if lister else []
    except (OSError, ValueError, LookupError, TypeError, BadMesh, ElementTree.ParseError):
        return []  # The file's reader will say what is wrong with it.


def last_members(path: Path) -> list[Member]:
    found = members(path)
    last = max((each.time for each in found), default=0)
    return [each for each in found if each.time == last]


def companions(path: Path, listed: Callable[[Path], list[Member]] = last_members) -> list[Path]:
    """The files that are read with this one, however they are nested. With `members`, those of earlier times too."""
    found, seen = [path], {os.path.realpath(path)}
    for each in found:
        # The pieces of an Exodus file all name each other.
        for member in listed(each) if each == path or format_of(each) != ".exo" else ():
            if (real := os.path.realpath(member.path)) not in seen:
                seen.add(real)
                found.append(member.path)
    return found[1:]


def file_problem(path: Path) -> str | None:
    """What is missing or cut off among a mesh's files, worded to follow its name."""
    if ends_early(path):
        return f"ends early. {CUT_OFF}"
    others = companions(path)
    if format_of(path) == ".foam":
        if not any(each.parent.name == "polyMesh" for each in others):
            return _NO_CASE
        cut = next(filter(foam_file_ends_early, others), None)
        return f"needs {cut}, which ends early. {CUT_OFF}" if cut else None
    for other in others:
        if not os.path.isfile(other):
            return f"needs {other}, which is missing. Put that file there."
        if not os.access(other, os.R_OK):
            return f"needs {other}, which is not readable. Change its permissions."
        if ends_early(other):
            return f"needs {other}, which ends early. {CUT_OFF}"
    return None


def _vtk_index(path: Path) -> Iterator[Member]:
    # Raw data may follow the index, and is no XML.
    index, appended, _ = path.read_bytes().partition(b"<AppendedData")
    for element in ElementTree.fromstring(index + b"</VTKFile>" * bool(appended)).iter():
        if name := element.get("Source") or element.get("file"):
            block = element.get("name") or element.get("group") or element.get("part", "")
            yield Member(path.parent / name.replace("\\", "/"), float(element.get("timestep") or 0), block)


def _json_series(path: Path) -> Iterator[Member]:
    for each in json.loads(path.read_bytes())["files"]:
        yield Member(path.parent / each["name"], float(each["time"]))


def _xdmf(path: Path) -> Iterator[Member]:
    for element in ElementTree.parse(path).iter():
        text = (element.text or "").strip()
        if element.tag.endswith("}include") and element.get("href"):
            yield Member(path.parent / element.attrib["href"])
        elif element.tag == "DataItem" and "Reference" not in element.attrib and text:
            if element.get("Format", "").lower() == "binary":
                yield Member(path.parent / text)
            elif named := re.fullmatch(r"([^:]+\.\w+):[^:]+", text):
                yield Member(path.parent / named[1])


def _ensight(path: Path) -> Iterator[Member]:
    return (Member(each) for _, _, files in ensight_entries(path) for each in files)


def ensight_entries(path: Path) -> Iterator[tuple[str, list[str], list[Path]]]:
    """The key, the words and the files of each line of a case file that names any."""
    for line in path.read_text(errors="replace").splitlines():
        key, _, value = line.partition("#")[0].strip().partition(":")
        if key in ("model", "measured", "match") or key.endswith(" file") or re.match(r"(?!constant).+ per ", key):
            words = [word.strip('"') for word in re.findall(r'"[^"]*"|\S+', value)]
            # Numbers of time sets and a variable's name come first, and options may follow a geometry.
            names = [word for word in words if not word.isdecimal()]
            names = names[1 : 3 if "complex" in key else 2] if " per " in key else names[:1]
            for name in names:
                pattern = glob.escape(str(path.parent / name)).replace("[*]", "[0-9]")
                yield key, words, sorted(map(Path, glob.glob(pattern))) or [path.parent / name]


def _exodus(path: Path) -> Iterator[Member]:
    own = EXODUS_NAME.fullmatch(path.name)
    assert own
    # Listing the folder for each of its files would take minutes in a large set.
    if not own["piece"] and not any(os.path.exists(f"{path}-s{first}") for first in ("002", "0002", ".0002")):
        yield Member(path)
        return
    names = map(EXODUS_NAME.fullmatch, glob.glob(f"{glob.escape(own['stem'])}*", root_dir=path.parent))
    ranks = (own["piece"] or "").rpartition(".")[0]
    family = [each for each in names if each and each["stem"] == own["stem"]]
    stages = {each[0].removesuffix(each["piece"] or ""): int(each["stage"] or 0) for each in family}
    # A later stage that is named by itself stands for itself.
    for name, stage in sorted(stages.items()):
        if not own["stage"] or stage == int(own["stage"]):
            count = min(int(ranks[1:]), len(family) + 1) if ranks else 0
            digits = len((own["piece"] or "").rpartition(".")[2])
            pieces = [f"{ranks}.{rank:0{digits}}" for rank in range(count)] or [""]
            yield from (Member(path.with_name(name + piece), stage) for piece in pieces)


def _hdf5_links(path: Path) -> list[Member]:
    return [Member(path.parent / name) for name in in_reader_process(_linked_names, path.absolute())]


def _linked_names(path: Path) -> list[str]:
    h5py = importlib.import_module("h5py")
    found: list[str] = []

    def note(_name: str, link: object) -> None:
        if isinstance(link, h5py.ExternalLink):
            found.append(link.filename)

    with h5py.File(path, "r") as file:
        file.visititems_links(note)
    return found


def foam_roots(case: Path) -> list[Path]:
    """The case's folder, or its processors' folders if those have a later time."""
    processors = sorted(each for each in case.glob("processor[0-9s]*") if each.is_dir())
    whole, decomposed = (max(_foam_times(root), default=-1.0) for root in (case, [*processors, case][0]))
    meshed = any(case.glob("*/polyMesh")) or any(case.glob("constant/*/polyMesh"))
    return processors if processors and (decomposed > whole or not meshed) else [case]


def _foam_times(root: Path) -> dict[float, Path]:
    times = (each for each in root.iterdir() if re.fullmatch(r"-?\d+(\.\d+)?(e[-+]?\d+)?", each.name))
    return {float(each.name): each for each in times if any(file.is_file() for file in each.rglob("*"))}


def _openfoam(path: Path) -> Iterator[Member]:
    # VTK wants a folder `constant` in a decomposed case too.
    files = [path.parent / "system/controlDict"]
    files += sorted([*path.parent.glob("constant/*Properties"), *path.parent.glob("constant/polyMesh/*")])
    for root in foam_roots(path.parent):
        times = _foam_times(root)
        for folder in (root / "constant", *sorted(times.values())):
            # A mesh that moves or is refined has its newer parts in the folders of the times.
            files += [*sorted(folder.glob("polyMesh/*")), *sorted(folder.glob("*/polyMesh/*"))]
        fields = [each for each in sorted(times[max(times)].rglob("*")) if each.is_file()] if times else []
        for field in fields:
            with field.open("rb") as file:
                names = re.findall(rb'#s?include(?:IfPresent)?\s+"([^"\n]+)"', file.read(1 << 16))
            named = (re.sub(r"^(\$\{?FOAM_CASE\}?|<case>)", "..", os.fsdecode(each)) for each in names)
            included = (Path(os.path.normpath(field.parent / name)) for name in named)
            fields += [each for each in included if each.is_file() and each not in fields]
        files += fields
    return (Member(each) for each in files if each.is_file())


_LISTERS: dict[str, Callable[[Path], Iterator[Member] | list[Member]]] = {
    **dict.fromkeys((*PARTITIONED, *SERIES, *MULTI_BLOCK), _vtk_index),
    ".series": _json_series,
    ".xdmf": _xdmf,
    ".case": _ensight,
    ".exo": _exodus,
    ".cgns": _hdf5_links,
    ".vtkhdf": _hdf5_links,
    ".foam": _openfoam,
}

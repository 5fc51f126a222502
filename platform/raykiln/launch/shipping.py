"""Pack the code that a job needs, so that the cluster's nodes need only the dependencies."""

import importlib.util
import io
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from raykiln.errors import InputError
from raykiln.spec.imports import own_code

_LARGEST_UPLOAD = 100 << 20


def pack_code(kind_path: str, import_paths: Iterable[str] = ()) -> bytes:
    """A zip of Raykiln, the kind's package and the user's. The same code gives the same bytes, which Ray keeps."""
    packages = {name: _places(name) for name in ("raykiln", kind_path.partition(":")[0].partition(".")[0])}
    for place in filter(None, map(own_code, import_paths)):
        packages.setdefault(place.stem, [place])
    files = {name: path for places in packages.values() for place in places for name, path in _files(place)}
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, path in sorted(files.items()):
            archive.writestr(zipfile.ZipInfo(name), path.read_bytes(), zipfile.ZIP_DEFLATED)
    if buffer.tell() > _LARGEST_UPLOAD:
        raise InputError(
            f"The code of {' and '.join(packages)} packs to {buffer.tell() >> 20} MiB, and Ray takes 100 MiB at "
            "most. Move data files out of the package."
        )
    return buffer.getvalue()


def _places(package: str) -> list[Path]:
    spec = importlib.util.find_spec(package)
    assert spec is not None, "the kind was imported from it"
    return [Path(each) for each in spec.submodule_search_locations or [spec.origin or ""]]


def _files(place: Path) -> Iterator[tuple[str, Path]]:
    for path in place.rglob("*") if place.is_dir() else [place]:
        parts = path.relative_to(place.parent).parts
        if path.is_file() and not any(part == "__pycache__" or part.startswith(".") for part in parts):
            yield "/".join(parts), path

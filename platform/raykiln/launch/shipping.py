"""Pack the code that a job needs, so that the cluster's nodes need only the dependencies."""

import importlib.util
import io
import zipfile
from collections.abc import Iterator
from pathlib import Path

from raykiln.errors import InputError

_LARGEST_UPLOAD = 100 << 20


def pack_code(kind_path: str) -> bytes:
    """A zip of Raykiln and of the kind's package. The same code gives the same bytes, which Ray keeps."""
    packages = sorted({"raykiln", kind_path.partition(":")[0].partition(".")[0]})
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, path in sorted(file for package in packages for file in _files(package)):
            archive.writestr(zipfile.ZipInfo(name), path.read_bytes(), zipfile.ZIP_DEFLATED)
    if buffer.tell() > _LARGEST_UPLOAD:
        raise InputError(
            f"The code of {' and '.join(packages)} packs to {buffer.tell() >> 20} MiB, and Ray takes 100 MiB at "
            "most. Move data files out of the package."
        )
    return buffer.getvalue()


def _files(package: str) -> Iterator[tuple[str, Path]]:
    spec = importlib.util.find_spec(package)
    assert spec is not None, "the kind was imported from it"
    if spec.submodule_search_locations is None:
        yield Path(spec.origin or "").name, Path(spec.origin or "")
        return
    for root in map(Path, spec.submodule_search_locations):
        for path in root.rglob("*"):
            parts = path.relative_to(root).parts
            if path.is_file() and not any(part == "__pycache__" or part.startswith(".") for part in parts):
                yield "/".join((package, *parts)), path

"""Pack the code that a job needs, so that the cluster's nodes need only the dependencies."""

import ast
import contextlib
import importlib.util
import io
import re
import subprocess
import zipfile
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from raykiln.errors import InputError
from raykiln.launch.git_ignored import ignored_among
from raykiln.spec.imports import is_installed, is_taken, own_code

NOT_A_ZIP = (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, RuntimeError, ValueError)

_LARGEST_UPLOAD = 100 << 20
_BUILT = re.compile(r".*\.so(\.\d+)*|_version\.py|.*_pb2(_grpc)?\.py")
"""Parts of a package that its build makes, and that git ignores for that reason."""


@dataclass(frozen=True)
class Code:
    files: dict[str, bytes] = field(default_factory=dict)
    left_out: list[str] = field(default_factory=list)
    """The files beside them that git ignores."""


def find_own_code(kind_path: str, import_paths: Iterable[str]) -> Code:
    """The user's modules that a job names, and the kind's package if that is not Raykiln."""
    return _contents([*filter(None, map(own_code, dict.fromkeys(import_paths))), *_plug_in(kind_path)])


def pack_code(kind_path: str, own: bytes | None) -> bytes:
    """A zip of Raykiln and of `own`. The same code gives the same bytes, which Ray keeps."""
    files = unzip(own)
    plug_in = [place for place in _plug_in(kind_path) if place.name not in top_names(files)]
    return zip_files(_contents(plug_in).files | files | _contents(_places("raykiln")).files)


def unzip(code: bytes | None) -> dict[str, bytes]:
    if not code:
        return {}
    with zipfile.ZipFile(io.BytesIO(code)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def top_names(files: Iterable[str]) -> set[str]:
    """The modules and packages that these files make up."""
    return {name.partition("/")[0] for name in files}


def zip_files(files: Mapping[str, bytes]) -> bytes:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in sorted(files.items()):
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)
    if buffer.tell() > _LARGEST_UPLOAD:
        packages = " and ".join(sorted(name.removesuffix(".py") for name in top_names(files)))
        raise InputError(
            f"The code of {packages} packs to {buffer.tell() >> 20} MiB, and Ray takes 100 MiB at "
            "most. Move data files out of the package."
        )
    return buffer.getvalue()


def _plug_in(kind_path: str) -> list[Path]:
    package = kind_path.partition(":")[0].partition(".")[0]
    return [] if package == "raykiln" else _places(package)


def _places(package: str) -> list[Path]:
    spec = importlib.util.find_spec(package)
    assert spec is not None, "the kind was imported from it"
    return [Path(each) for each in spec.submodule_search_locations or [spec.origin or ""]]


def _contents(places: Iterable[Path]) -> Code:
    """The files of these modules and packages, and of those beside them that they import."""
    code, named = Code(), list(dict.fromkeys(places))
    queue, in_scratch = list(named), set[Path]()
    for place in queue:
        is_users = place.name != "raykiln" and not is_installed(place)
        files = dict(_files(place))
        ignored = _ignored(place, files.values()) if is_users else set()
        # Where git ignores even the code that the job names, as in a scratch folder, its rules say nothing of code.
        if place in named and ignored >= {path for path in files.values() if path.suffix == ".py"}:
            in_scratch.add(place.parent)
        for name, path in files.items():
            is_code = _BUILT.fullmatch(path.name) or (path.suffix == ".py" and place.parent in in_scratch)
            if path in ignored and not is_code:
                code.left_out.append(name)
                continue
            content = code.files.setdefault(name, path.read_bytes())
            for module in imports_of(content) if is_users and name.endswith(".py") else ():
                if (found := _beside(place, module)) and found not in queue:
                    queue.append(found)
    return code


def _ignored(place: Path, files: Collection[Path]) -> set[Path]:
    try:
        return ignored_among(files, place)
    except (OSError, subprocess.CalledProcessError):  # With no git to ask, any file may be one that it would ignore.
        return set(files)


def _beside(place: Path, module: str) -> Path | None:
    file, package = place.with_name(f"{module}.py"), place.with_name(module)
    found = file if file.is_file() else package if package.is_dir() and any(package.rglob("*.py")) else None
    # On the cluster it would come first on the path.
    return None if found is None or is_taken(module) else found


def imports_of(source: bytes) -> Iterator[str]:
    with contextlib.suppress(SyntaxError, ValueError):  # Importing it will say so.
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Import):
                yield from (alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                yield node.module.partition(".")[0]


def _files(place: Path) -> Iterator[tuple[str, Path]]:
    for path in place.rglob("*") if place.is_dir() else [place]:
        parts = path.relative_to(place.parent).parts
        if path.is_file() and not any(part == "__pycache__" or part.startswith(".") for part in parts):
            yield "/".join(parts), path

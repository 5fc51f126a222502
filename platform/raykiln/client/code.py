"""Pack the code that a job needs, so that the cluster's nodes need only the dependencies."""

import ast
import contextlib
import importlib.util
import os
import re
import subprocess
import tempfile
import threading
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from raykiln.errors import InputError
from raykiln.runs.stored_code import FOLDER, top_names, unzip, zip_files
from raykiln.spec.imports import is_installed, is_taken, own_code
from raykiln.spec.secrets import holds_secrets, is_secret_file_name

_BUILT = re.compile(r".*\.so(\.\d+)*|_version\.py|.*_pb2(_grpc)?\.py")
"""Parts of a package that its build makes, and that git ignores for that reason."""

_parsing = threading.Lock()


@dataclass(frozen=True)
class Code:
    files: dict[str, bytes] = field(default_factory=dict)
    left_out: list[str] = field(default_factory=list)
    """The files beside them that git ignores."""
    withheld: list[str] = field(default_factory=list)

    def screened(self, secrets: list[str]) -> "Code":
        """Without the files that may hold secrets. `secrets` are values that none may hold."""
        withheld = [
            name
            for name, content in self.files.items()
            if is_secret_file_name(Path(name).name) or holds_secrets(name, content, secrets)
        ]
        if module := next((name for name in withheld if "/" not in name), None):  # It is here as it is imported.
            advice = "Have it read a variable instead, and name that in env.secrets."
            raise InputError(f"{module} seems to hold a secret, and would be saved with the model. {advice}")
        return Code({name: each for name, each in self.files.items() if name not in withheld}, self.left_out, withheld)


def find_own_code(kind_path: str, import_paths: Iterable[str], baselines: Iterable[str] = ()) -> Code:
    """The user's modules that a job names, and the packages of its kind and its baselines' that are not Raykiln."""
    plug_ins = [place for path in (kind_path, *baselines) for place in _plug_in(path)]
    return _contents([*filter(None, map(own_code, dict.fromkeys(import_paths))), *plug_ins])


def pack_code(kind_path: str, own: bytes | None) -> bytes:
    """A zip of Raykiln and of `own`. The same code gives the same bytes, which Ray keeps."""
    files = {name: content for name, content in unzip(own).items() if not name.startswith(FOLDER)}
    plug_in = [place for place in _plug_in(kind_path) if place.name not in top_names(files)]
    return zip_files(_contents(plug_in).files | files | _contents(_places("raykiln")).files)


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
    queue, in_scratch, sources = list(named), set[Path](), dict[str, Path]()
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
            content, first = path.read_bytes(), sources.setdefault(name, path)
            if code.files.setdefault(name, content) != content:
                raise InputError(f"{first} and {path} differ, and a run keeps one module of each name. Rename one.")
            for module in imports_of(content) if is_users and name.endswith(".py") else ():
                if (found := _beside(place, module)) and found not in queue:
                    queue.append(found)
    return code


def _ignored(place: Path, files: Collection[Path]) -> set[Path]:
    """`files` are those of `place`, a module or a package. A link counts as its target too."""
    real, targets = place.resolve(), {path: path.resolve() for path in files}
    outside = [each for each in targets.values() if not each.is_relative_to(real)]
    try:
        ignored = _ignored_in(real).union(*map(_ignored_in, outside))
    except (OSError, subprocess.CalledProcessError):  # With no git to ask, any file may be one that it would ignore.
        return set(files)
    names = {path: (real / path.relative_to(place), target) for path, target in targets.items()}
    return {path for path in files if any(not ignored.isdisjoint((each, *each.parents)) for each in names[path])}


def _beside(place: Path, module: str) -> Path | None:
    file, package = place.with_name(f"{module}.py"), place.with_name(module)
    found = file if file.is_file() else package if package.is_dir() and any(package.rglob("*.py")) else None
    # On the cluster it would come first on the path.
    return None if found is None or is_taken(module) else found


def imports_of(source: bytes) -> Iterator[str]:
    with contextlib.suppress(SyntaxError, ValueError):  # Importing it will say so.
        for node in ast.walk(_parse(source)):
            if isinstance(node, ast.Import):
                yield from (alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                yield node.module.partition(".")[0]


def _files(place: Path) -> Iterator[tuple[str, Path]]:
    for path in place.rglob("*") if place.is_dir() else [place]:
        parts = path.relative_to(place.parent).parts
        if path.is_file() and not any(part == "__pycache__" or part.startswith(".") for part in parts):
            yield "/".join(parts), path


def _ignored_in(place: Path) -> set[Path]:
    """Files, and the folders of whole repositories."""
    inner = [each.parent for each in place.rglob(".git")] if place.is_dir() else []
    repositories = [folder for folder in place.parents if (folder / ".git").exists()]
    # A copy of a checkout, as from rsync or an archive, has the rules and no repository.
    roots = repositories[:1] or [folder for folder in reversed(place.parents) if (folder / ".gitignore").exists()]
    if not roots and place.is_dir() and any(place.rglob(".gitignore")):
        roots = [place.parent]
    return set().union(*(_listed(root, place) for root in roots[:1]), *(_listed(root, root) for root in inner))


def _listed(root: Path, place: Path) -> set[Path]:
    words = ["ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--", str(place.relative_to(root))]
    listing = None
    if (root / ".git").exists():
        with contextlib.suppress(subprocess.CalledProcessError):  # git refuses another account's repository.
            listing = _git(root, *words)
    if listing is None:
        with tempfile.TemporaryDirectory() as empty:
            _git(Path(empty), "init", "--bare")
            listing = _git(root, f"--git-dir={empty}", "--work-tree=.", *words)
    return {root / os.fsdecode(each) for each in listing.split(b"\0") if each}


def _git(folder: Path, *words: str) -> bytes:
    command = ["git", "--literal-pathspecs", *words]
    return subprocess.run(command, cwd=folder, capture_output=True, stdin=subprocess.DEVNULL, check=True).stdout


def _parse(source: str | bytes) -> ast.Module:
    """Python 3.11 raises a SystemError at times if two threads parse at once."""
    with _parsing:
        return ast.parse(source)

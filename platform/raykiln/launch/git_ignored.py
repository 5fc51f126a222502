"""Ask git which of the user's files it ignores. That is where people keep credentials."""

import contextlib
import os
import subprocess
import tempfile
from collections.abc import Collection
from pathlib import Path


def ignored_among(files: Collection[Path], place: Path) -> set[Path]:
    """`files` are those of `place`, a module or a package. Raises OSError if there are rules, and no git."""
    real = place.resolve()
    # A link counts as its target too.
    targets = {path: path.resolve() for path in files}
    ignored = _ignored_in(real).union(
        *(_ignored_in(each) for each in targets.values() if not each.is_relative_to(real))
    )
    names = {path: (real / path.relative_to(place), target) for path, target in targets.items()}
    return {path for path in files if any(not ignored.isdisjoint((each, *each.parents)) for each in names[path])}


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

"""Ask git which of the user's files it ignores. That is where people keep credentials."""

import os
import subprocess
import tempfile
from pathlib import Path


def ignored_files(place: Path) -> set[Path]:
    """Those of a file or a folder. Raises OSError if there are rules that git cannot be asked about."""
    real = place.resolve()
    inner = [each.parent for each in real.rglob(".git")] if real.is_dir() else []
    if any((folder / ".git").exists() for folder in real.parents):
        found = _listed(real.parent, real.name)
    elif (real.parent / ".gitignore").exists() or (real.is_dir() and any(real.rglob(".gitignore"))):
        # A copy of a checkout, as from rsync or an archive, has the rules and no repository.
        with tempfile.TemporaryDirectory() as empty:
            _git(real.parent, "init", "--bare", empty)
            found = _listed(real.parent, real.name, f"--git-dir={empty}", "--work-tree=.")
    else:
        found = []
    found += [path for repository in inner for path in _listed(repository, ".")]
    return {place / path.relative_to(real) for path in found}


def _listed(folder: Path, name: str, *options: str) -> list[Path]:
    words = ["--literal-pathspecs", *options, "ls-files", "-z", "--others", "--ignored", "--exclude-standard"]
    return [folder / os.fsdecode(each) for each in _git(folder, *words, "--", name).split(b"\0") if each]


def _git(folder: Path, *words: str) -> bytes:
    result = subprocess.run(["git", *words], cwd=folder, capture_output=True, stdin=subprocess.DEVNULL)
    if result.returncode:
        raise OSError(result.stderr.decode(errors="replace").strip().partition("\n")[0])
    return result.stdout

"""Pack the folder that travels with a job: all but what git would ignore, and what may hold secrets."""

import contextlib
import os
import subprocess
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pathspec import GitIgnoreSpec

from raykiln.errors import InputError, nearest
from raykiln.runs.folder import RECORD_FILE
from raykiln.spec.job import TravellingFolder
from raykiln.spec.secrets import holds_secrets, is_named_as_secret
from raykiln.storage.home import own_places

MOST_BYTES, MOST_FILES = 50 << 20, 10_000

_OF_TOOLS = {".git", ".hg", ".svn", ".cache", "__pycache__", ".ipynb_checkpoints", ".DS_Store"}
_OF_TOOLS |= {".mypy_cache", ".pytest_cache", ".ruff_cache"}
_MARKS = (("pyvenv.cfg",), ("conda-meta",), (RECORD_FILE, "control"))
"""A folder with these in it is a Python environment, or a run's."""

Rules = list[tuple[Path, GitIgnoreSpec]]
"""Each with the folder that its patterns start from. A later one overrules an earlier one."""


@dataclass(frozen=True)
class Contents:
    files: dict[str, bytes] = field(default_factory=dict)
    ignored: list[str] = field(default_factory=list)
    """A folder stands for all in it, and ends with a slash."""
    withheld: list[str] = field(default_factory=list)


def read_folder(folder: TravellingFolder, secrets: list[str]) -> Contents:
    """`secrets` are values that no file may hold."""
    if not os.path.isdir(folder.path):
        raise InputError.at(folder.key, f"{folder.path} is no folder on this machine. Name the one with your code.")
    root = Path(os.path.realpath(folder.path))
    walk, contents = _Walk(root, folder), Contents()
    try:
        for name, path in _within_limits(walk.files(root, _outer_rules(root), (root,), contents), folder):
            target = path.resolve()
            if any(target.is_relative_to(root / each) for each in contents.ignored if path != target):
                contents.ignored.append(name)
            elif _leads_to_a_secret(target, root) or holds_secrets(name, data := path.read_bytes(), secrets):
                contents.withheld.append(name)
            else:
                contents.files[name] = data
    except OSError as error:
        advice = "Mend that, or list it in .gitignore."
        raise InputError.at(folder.key, f"{error.filename} cannot be read: {error.strerror}. {advice}") from None
    for name, key in folder.needs.items():
        if name not in contents.files:
            raise InputError.at(key, _why_missing(name, folder, contents))
    return contents


def _leads_to_a_secret(target: Path, root: Path) -> bool:
    """For a link, which may have any name."""
    return any(is_named_as_secret(each) for each in (target, *target.parents) if not root.is_relative_to(each))


class _Walk:
    def __init__(self, root: Path, folder: TravellingFolder) -> None:
        self._root, self._key, self._skipped = root, folder.key, {root / name for name in folder.without}
        self._skipped |= {each.resolve() for each in own_places()}

    def files(self, here: Path, rules: Rules, above: tuple[Path, ...], left: Contents) -> Iterator[tuple[str, Path]]:
        """It does not enter what is ignored, however large. `above` ends a loop of links."""
        rules = [*rules, *_rules_in(here / ".gitignore", here)]
        for path in sorted(here.iterdir()):
            is_folder = path.is_dir()
            name = path.relative_to(self._root).as_posix() + "/" * is_folder
            if path.name in _OF_TOOLS or path in self._skipped or (is_folder and _is_marked(path)):
                continue
            if _is_ignored(path, is_folder and not path.is_symlink(), rules) or _is_ignored(path, is_folder, rules):
                left.ignored.append(name)
            elif is_named_as_secret(path):
                left.withheld.append(name)
            elif is_folder and (real := path.resolve()) not in above and real not in self._skipped:
                yield from self.files(path, rules, (*above, real), left)
            elif path.is_file():
                if name != name.encode(errors="replace").decode():
                    advice = "Rename it, or list it in .gitignore."
                    raise InputError.at(self._key, f"the name {os.fsencode(name)!r} is not UTF-8. {advice}")
                yield name, path


def _is_marked(folder: Path) -> bool:
    return any(all(os.path.exists(folder / name) for name in names) for names in _MARKS)


def _is_ignored(path: Path, is_folder: bool, rules: Rules) -> bool:
    answers = (spec.check_file(path.relative_to(base).as_posix() + "/" * is_folder) for base, spec in reversed(rules))
    return next((each.include for each in answers if each.include is not None), False)


def _rules_in(file: Path, base: Path, keeping: Path | None = None) -> Rules:
    """Without the patterns that would ignore `keeping` as a whole: a job may lie in a scratch folder."""
    if not file.is_file():
        return []
    patterns: list[Any] = []
    for line in file.read_text(encoding="utf-8-sig", errors="surrogateescape").splitlines():
        with contextlib.suppress(ValueError):  # git passes over a pattern that makes no sense.
            # To git, `data/**` is what lies in `data`, where a later pattern may take a file back.
            alone = GitIgnoreSpec.from_lines([line.rstrip()[:-1] if line.rstrip().endswith("/**") else line])
            if not (keeping and keeping != base and alone.match_file(f"{keeping.relative_to(base).as_posix()}/")):
                patterns += alone.patterns
    return [(base, GitIgnoreSpec(patterns))]


def _outer_rules(root: Path) -> Rules:
    """Those of the user and of the enclosing repository. A copy of a checkout has the rules and no repository."""
    top = next((each for each in (root, *root.parents) if (each / ".git").exists()), None)
    files = [(_users_rules(root), top), (top / ".git/info/exclude", top)] if top else []
    files += [(each / ".gitignore", each) for each in reversed(root.parents) if not top or each.is_relative_to(top)]
    return [rule for file, base in files for rule in _rules_in(file, base, keeping=root)]


def _users_rules(root: Path) -> Path:
    with contextlib.suppress(OSError, subprocess.CalledProcessError):
        words = ["git", "config", "--path", "core.excludesFile"]
        return Path(subprocess.check_output(words, cwd=root, stderr=subprocess.DEVNULL, text=True).strip())
    return Path(os.environ.get("XDG_CONFIG_HOME") or "~/.config", "git/ignore").expanduser()


def _within_limits(files: Iterator[tuple[str, Path]], folder: TravellingFolder) -> list[tuple[str, Path]]:
    """It stops at the first file beyond them, before any is read."""
    found, total, sizes, counts = [], 0, Counter[str](), Counter[str]()
    for name, path in files:
        found.append((name, path))
        top, size = "".join(name.partition("/")[:2]), path.stat().st_size
        total, sizes[top], counts[top] = total + size, sizes[top] + size, counts[top] + 1
        if total > MOST_BYTES or len(found) > MOST_FILES:
            limit, shares = (
                (f"{MOST_BYTES >> 20} MiB", sizes) if total > MOST_BYTES else (f"{MOST_FILES:,} files", counts)
            )
            raise InputError.at(
                folder.key,
                f"{folder.path} travels with the job, and holds more than {limit}, much of it in "
                f"{shares.most_common(1)[0][0]}. {folder.if_too_large}",
            )
    return found


def _why_missing(name: str, folder: TravellingFolder, contents: Contents) -> str:
    def is_among(names: list[str]) -> bool:
        return any(Path(name).is_relative_to(each) for each in names)

    if is_among(contents.ignored):
        return f"{name} does not travel with the job, as git ignores it. Take it out of .gitignore."
    if is_among(contents.withheld):
        advice = "Have it read a variable instead, and name that in env.secrets."
        return f"{name} does not travel with the job, as it seems to hold a secret. {advice}"
    advice = f"Did you mean {near}?" if (near := nearest(name, contents.files)) else "Write it, or name your script."
    return f"there is no {name} in {folder.path}. {advice}"

"""A job's data files as a node has them: fetched from the cache, and laid out as on the user's machine."""

import glob
import hashlib
import json
import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from raykiln.errors import InputError, StorageError
from raykiln.runs.folder import RunFolder
from raykiln.spec.files import Model, map_paths
from raykiln.spec.values import NamesFiles
from raykiln.storage.home import home
from raykiln.storage.store import Store, open_store, remembered_digest

MANIFEST_FILE = "files.json"
BLOBS = "files"
"""The cache's folder of contents, each named by its SHA-256."""
AT_ONCE = 8
_TREE_FILE = ".raykiln-staged.json"


@dataclass(frozen=True)
class Manifest:
    cache: str
    settings: list[str]
    """The paths and patterns whose files these are."""
    digests: dict[str, str]
    """By full path on the user's machine."""
    links: dict[str, str] = field(default_factory=dict)
    """Further paths of one of those files."""


@dataclass(frozen=True)
class Staged:
    manifest: Manifest
    root: Path
    """It stands for the user's /."""

    @classmethod
    def of(cls, folder: RunFolder) -> "Staged | None":
        if (values := folder.control.read_json(MANIFEST_FILE)) is None:
            return None
        name = hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:24]
        return cls(Manifest(**values), home() / "cache/staged" / name)

    @classmethod
    def holding(cls, paths: Iterable[Path]) -> "Staged | None":
        """The fetched tree that any of these files lie in."""
        for folder in {parent for path in paths for parent in path.parents}:
            if os.path.isfile(folder / _TREE_FILE):
                return cls(Manifest(**Store(folder).read_json(_TREE_FILE)), folder)
        return None

    def only(self, paths: Iterable[Path]) -> "Staged":
        """For a task that needs only these files of the tree."""
        names, whole = {os.path.normpath(path).removeprefix(str(self.root)) for path in paths}, self.manifest
        links = {name: whole.links[name] for name in names & whole.links.keys()}
        digests = {name: whole.digests[name] for name in (names | set(links.values())) & whole.digests.keys()}
        return replace(self, manifest=Manifest(whole.cache, [], digests, links))

    def require(self) -> None:
        """Fetch what this machine lacks."""
        with ThreadPoolExecutor(AT_ONCE) as pool:
            list(pool.map(self._fetch, self.manifest.digests))
        for name, target in self.manifest.links.items():
            with Store(self.root).writing(name.lstrip("/"), durable=False) as path:
                path.symlink_to(f"{self.root}{target}")
        if self.manifest.settings:
            Store(self.root).write_json(_TREE_FILE, asdict(self.manifest), durable=False)

    def relocate(self, job: Model) -> Model:
        def moved(text: str, form: NamesFiles) -> str:
            root = glob.escape(str(self.root)) if form is NamesFiles.PATTERN else str(self.root)
            return root + text if text in self.manifest.settings else text

        return map_paths(job, moved)

    def as_users(self, text: str) -> str:
        """`text`, with the paths that the user knows."""
        return text.replace(str(self.root), "")

    def _fetch(self, path: str) -> None:
        tree, name, digest = Store(self.root), path.lstrip("/"), self.manifest.digests[path]
        if tree.exists(name) and remembered_digest(tree.path(name)) == digest:
            return
        blobs = open_store(self.manifest.cache) / BLOBS
        if not blobs.exists(digest):
            raise InputError(f"The staged copy of {path} is gone from {blobs}. Resume on a machine that has the file.")
        # In a bucket the fault may be this machine's copy's, which the second turn fetches anew.
        for _ in range(2 if blobs.remote else 1):
            copy = Store((source := blobs.path(digest)).parent)
            if copy.digest(source.name) == digest:
                break
            copy.remove(source.name)
        else:
            blobs.remove(digest)
            raise StorageError(f"The staged copy of {path} was damaged. `resume` stages it again.")
        with tree.writing(name, durable=False) as target:
            try:
                os.link(source, target)
            except OSError:
                with target.open("wb") as file:
                    file.writelines(copy.chunks(source.name))

"""Checkpoint folders. One counts only once its manifest, written last, is there."""

import hashlib
import logging
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from raykiln.runs.store import Store

logger = logging.getLogger(__name__)

_MANIFEST = "manifest.json"
_NAME = re.compile(r"step-\d+\.attempt-\d+")


@dataclass(frozen=True)
class Checkpoint:
    store: Store
    step: int
    attempt: int
    files: dict[str, str]
    """File name to SHA-256."""
    state: dict[str, Any]
    """What the kind keeps beside its files."""

    def damaged_files(self) -> list[str]:
        return [
            name
            for name, digest in self.files.items()
            if not self.store.exists(name) or file_digest(self.store.path(name)) != digest
        ]


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@dataclass(frozen=True)
class Checkpoints:
    store: Store

    def folder(self, step: int, attempt: int) -> Store:
        """Where the files of a new checkpoint go, before `commit`."""
        return self.store / f"step-{step:09}.attempt-{attempt:06}"

    def commit(self, step: int, attempt: int, files: Mapping[str, str], state: Mapping[str, Any], keep: int) -> None:
        """Make a checkpoint count, and only then remove the older ones beyond `keep`."""
        folder = self.folder(step, attempt)
        folder.write_json(_MANIFEST, {"step": step, "attempt": attempt, "files": dict(files), "state": dict(state)})
        older = [name for name in self._names() if name < folder.root.name]
        kept = [name for name in older if self.store.exists(f"{name}/{_MANIFEST}")][: keep - 1]
        for name in set(older) - set(kept):
            self.store.remove(f"{name}/{_MANIFEST}")
            self.store.remove(name)

    def committed(self) -> Iterator[Checkpoint]:
        """The checkpoints that have a manifest, newest first."""
        for name in self._names():
            try:
                if manifest := self.store.read_json(f"{name}/{_MANIFEST}"):
                    yield Checkpoint(self.store / name, **manifest)
            except (ValueError, TypeError):
                logger.warning("Skipping checkpoint %s: its manifest is damaged.", name)

    def newest_whole(self) -> Checkpoint | None:
        """The newest checkpoint whose files match their checksums."""
        for checkpoint in self.committed():
            if not (damaged := checkpoint.damaged_files()):
                return checkpoint
            logger.warning("Skipping checkpoint %s: %s is damaged or gone.", checkpoint.store.root.name, damaged[0])
        return None

    def _names(self) -> list[str]:
        return [name for name in reversed(self.store.names()) if _NAME.fullmatch(name)]

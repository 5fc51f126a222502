"""Files under one root. Every write is whole or absent, whenever the writer is killed."""

import contextlib
import json
import os
import secrets
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Store:
    root: Path

    def __truediv__(self, name: str) -> "Store":
        return Store(self.root / name)

    def __str__(self) -> str:
        return str(self.root)

    def path(self, name: str) -> Path:
        """A file that can be opened or memory-mapped on this machine."""
        return self.root / name

    def exists(self, name: str) -> bool:
        return os.path.exists(self.path(name))

    def names(self) -> list[str]:
        """What is directly in the root, sorted, without the writes that are under way."""
        try:
            return sorted(name for name in os.listdir(self.root) if not name.startswith("."))
        except (FileNotFoundError, NotADirectoryError):
            return []

    def read(self, name: str, offset: int = 0) -> bytes:
        with self.path(name).open("rb") as file:
            file.seek(offset)
            return file.read()

    def read_json(self, name: str) -> Any:
        """The file's value, or None if there is no such file."""
        try:
            return json.loads(self.read(name))
        except FileNotFoundError:
            return None

    @contextlib.contextmanager
    def writing(self, name: str, *, durable: bool = True, exclusive: bool = False) -> Iterator[Path]:
        """A temporary file that becomes `name` when the block ends.

        `durable` also survives a power cut. `exclusive` raises FileExistsError rather than replace a file.
        """
        target = self.path(name)
        target.parent.mkdir(parents=True, exist_ok=True)
        temporary = target.with_name(f".{secrets.token_hex(6)}.{target.name}")
        try:
            yield temporary
            if durable:
                with temporary.open("rb") as file:
                    os.fsync(file.fileno())
            (os.link if exclusive else os.replace)(temporary, target)
        finally:
            temporary.unlink(missing_ok=True)

    def write(self, name: str, data: bytes, *, durable: bool = True, exclusive: bool = False) -> None:
        with self.writing(name, durable=durable, exclusive=exclusive) as path:
            path.write_bytes(data)

    def write_json(self, name: str, value: Any, *, durable: bool = True, exclusive: bool = False) -> None:
        self.write(name, f"{json.dumps(value, indent=2)}\n".encode(), durable=durable, exclusive=exclusive)

    def append(self, name: str, data: bytes) -> None:
        self.path(name).parent.mkdir(parents=True, exist_ok=True)
        with self.path(name).open("ab") as file:
            file.write(data)

    def remove(self, name: str) -> None:
        """Delete a file or a folder, if it is there."""
        if self.path(name).is_dir():
            shutil.rmtree(self.path(name), ignore_errors=True)
        else:
            self.path(name).unlink(missing_ok=True)

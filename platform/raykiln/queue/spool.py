"""The jobs that a cluster's queue holds, as files on the head's disk, so that they outlast the head."""

import base64
import hashlib
import json
import logging
import os
import socket
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel, Field

from raykiln.spec.placement import Placement
from raykiln.storage.home import home
from raykiln.storage.store import Store

if TYPE_CHECKING:
    from cryptography.fernet import Fernet

logger = logging.getLogger("raykiln.queue")

QUEUE_VARIABLE = "RAYKILN_QUEUE_DIR"


class Entry(BaseModel, frozen=True):
    """All that it takes to start a run's driver. The queue never opens the run's folder, so it needs no keys."""

    name: str
    """The id of its first Ray job."""
    folder: str
    command: str
    """Starts its driver."""
    closing_command: str
    created_at: float
    queued_at: float
    priority: int = 0
    placements: list[Placement]
    """The preferred one first."""
    has_children: bool = False
    awaits: list[str] = Field(default_factory=list)
    """The folders of the runs that must end first."""
    retries: int = 0
    labels: dict[str, str]
    """Those of its gauges."""
    packages: list[str] = Field(default_factory=list)
    """The URIs of its code."""
    env_vars: dict[str, str] = Field(default_factory=dict)
    private: dict[str, Any] = Field(default_factory=dict, repr=False)
    begun: bool = False
    """Whether Ray was ever asked for its driver."""
    had_a_driver: bool = False
    restarts: int = 0
    deaths: int = 0
    shut_out_since: float | None = None
    """When its drivers began to find no storage."""
    closing: bool = False
    """No driver will work on it again. One last process records that, and tells MLflow and the webhook."""

    @property
    def job_id(self) -> str:
        return _job_id(self.name, self.restarts)

    @property
    def storage(self) -> str:
        return self.folder.rpartition("/")[0]

    def but(self, **changes: Any) -> "Entry":
        return self.model_copy(update=changes)


def entry_name(job_id: str) -> str:
    return job_id.partition("_")[0]


def job_before(job_id: str) -> str:
    name, _, restarts = job_id.partition("_")
    return _job_id(name, int(restarts or 1) - 1)


def _job_id(name: str, restarts: int) -> str:
    """Ray takes no id twice."""
    return f"{name}_{restarts}" if restarts else name


def spool_folder(gcs_address: str) -> Path:
    """Several clusters may share a machine, and several machines a home."""
    own = f"services/queue-{socket.gethostname()}-{gcs_address.rpartition(':')[2]}"
    return Path(os.environ.get(QUEUE_VARIABLE) or home() / own)


@dataclass(frozen=True, repr=False)
class Spool:
    store: Store
    token: str | None
    """Secrets are encrypted with the cluster's, whose holder can read those of every running job anyway."""

    def entries(self) -> list[Entry]:
        from cryptography.fernet import InvalidToken

        found = []
        for name in (name for name in self.store.names() if name.endswith(".json")):
            try:
                values = json.loads(self.store.read(name))
                found.append(
                    Entry.model_validate(values | {"private": json.loads(self._cipher().decrypt(values["private"]))})
                )
            except FileNotFoundError:
                pass
            except (InvalidToken, ValueError, KeyError, TypeError):
                logger.warning("%s is damaged, or was saved under another token. Resume its run.", self.store / name)
        return found

    def save(self, entry: Entry) -> None:
        """A cluster without a token has no key to protect secrets with, so a job that has some stays in memory."""
        if self.token or not entry.private.get("hidden"):
            sealed = self._cipher().encrypt(json.dumps(entry.private).encode()).decode()
            self.store.write_json(f"{entry.name}.json", entry.model_dump(mode="json") | {"private": sealed})
            self.store.settle()

    def remove(self, entry: Entry) -> None:
        self.store.remove(f"{entry.name}.json")

    def clear(self) -> None:
        for name in self.store.names():
            self.store.remove(name)

    def has_package(self, uri: str) -> bool:
        return self.store.exists(_package_file(uri))

    def save_package(self, uri: str, archive: bytes) -> None:
        self.store.write(_package_file(uri), archive)

    def package(self, uri: str) -> bytes:
        return self.store.read(_package_file(uri))

    def keep_packages_of(self, entries: Iterable[Entry]) -> None:
        needed = {_package_file(uri) for entry in entries for uri in entry.packages}
        for name in {f"code/{name}" for name in (self.store / "code").names()} - needed:
            self.store.remove(name)

    def _cipher(self) -> "Fernet":
        from cryptography.fernet import Fernet

        return Fernet(base64.urlsafe_b64encode(hashlib.sha256(f"raykiln queue {self.token}".encode()).digest()))


def _package_file(uri: str) -> str:
    return f"code/{uri.rpartition('/')[2]}"

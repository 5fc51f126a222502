"""Prove that a worker sees the same storage as the driver, and not another folder of the same path."""

import contextlib
import secrets
import socket
from dataclasses import dataclass

from raykiln.errors import InputError, StorageError, StorageUnavailable
from raykiln.storage.outages import START_SECONDS, waiting_up_to
from raykiln.storage.store import Store

STORAGE_SETTING = "--storage"
CACHE_SETTING = "--storage, and RAYKILN_CACHE if you use it,"
_FILE = ".origin"


@dataclass(frozen=True)
class SharedCheck:
    store: Store
    token: bytes | None
    """None for a cache that is only read. Then it is enough that the worker finds something there."""
    setting: str
    """What the user changes to move this store."""

    @classmethod
    def of(cls, store: Store, setting: str) -> "SharedCheck":
        try:
            if not store.exists(_FILE):
                with contextlib.suppress(FileExistsError):
                    store.write(_FILE, secrets.token_hex(8).encode(), exclusive=True)
            return cls(store, store.read(_FILE), setting)
        except StorageUnavailable:
            raise
        except (StorageError, PermissionError):
            return cls(store, None, setting)

    def require(self) -> None:
        """Call this on the worker, before it writes anything."""
        with contextlib.suppress(FileNotFoundError, NotADirectoryError, PermissionError), waiting_up_to(START_SECONDS):
            if self.store.read(_FILE) == self.token if self.token else self.store.names():
                return
        if self.store.remote:
            raise StorageError(f"A worker finds another {self.store} than the driver. Check AWS_ENDPOINT_URL.")
        raise InputError(
            f"A worker on {socket.gethostname()} does not share {self.store} with the driver. "
            f"Set {self.setting} to an s3:// address, or to a folder that every node mounts at the same path."
        )

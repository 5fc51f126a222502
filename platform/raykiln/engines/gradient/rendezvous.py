"""Where Ray Train's workers meet. The first opens the place, and the driver tells the others.

Ray's `TorchTrainer` would do this, but its rendezvous listens on every interface, and it makes the driver import torch.
"""

import ipaddress
import os
import secrets
import socket
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import ray
from ray.train.backend import Backend, BackendConfig
from ray.train.v2._internal.execution.context import get_train_context

if TYPE_CHECKING:
    from torch.distributed import Store  # type: ignore[attr-defined]


@dataclass(frozen=True)
class _Listener:
    host: str
    port: int
    descriptor: int
    """In the first worker's process."""


_place: _Listener | str
"""In a worker, once the backend has started. A text is a file's path."""


class _Rendezvous(Backend):  # type: ignore[misc]
    share_cuda_visible_devices = True  # NCCL needs to see the node's other GPUs to talk to them directly.

    def on_start(self, worker_group: Any, backend_config: BackendConfig) -> None:
        worker_group.execute(_remember, worker_group.execute_single(0, _open))


class RendezvousConfig(BackendConfig):  # type: ignore[misc]
    backend_cls = _Rendezvous


def rendezvous_store(rank: int, size: int) -> "Store":
    from torch.distributed import FileStore, TCPStore  # type: ignore[attr-defined]

    if isinstance(_place, str):
        return FileStore(_place, size)
    descriptor = _place.descriptor if rank == 0 else None
    return TCPStore(_place.host, _place.port, size, is_master=rank == 0, master_listen_fd=descriptor)


def _open() -> _Listener | str:
    context, host = get_train_context(), ray.util.get_node_ip_address()
    if ipaddress.ip_address(host).is_loopback or context.get_local_world_size() == context.get_world_size():
        # Even on loopback, a TCPStore would ask the name server who its peer is.
        os.makedirs(scratch := context.get_storage().local_working_directory, exist_ok=True)
        return os.path.join(scratch, f"rendezvous-{secrets.token_hex(8)}")
    listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    return _Listener(host, listener.getsockname()[1], listener.detach())


def _remember(place: _Listener | str) -> None:
    global _place
    _place = place

"""What each Ray Train worker runs: join the others, build the task, train."""

import ipaddress
import os
import pkgutil
import re
import secrets
import socket
from datetime import timedelta

import psutil
import ray
import ray.train
import torch
import torch.distributed as dist
from ray.train.collective import broadcast_from_rank_zero
from torch.distributed import FileStore, TCPStore  # type: ignore[attr-defined]

from raykiln.engines.gradient.draws import seed_draws
from raykiln.engines.gradient.loop import train
from raykiln.engines.gradient.process_groups import World
from raykiln.engines.gradient.settings import GradientJob
from raykiln.errors import WorkerLost, is_out_of_memory, out_of_memory
from raykiln.runs.attempt import Attempt


def work(task_path: str, attempt: Attempt[GradientJob]) -> None:
    torch.set_num_threads(attempt.placement.cpus_per_worker)
    attempt.require_shared_storage()
    patience = timedelta(seconds=attempt.job.hang_seconds()[1])
    try:
        world = _join_world(attempt.placement.gpus_per_worker > 0, patience).in_groups(attempt.job.shards, patience)
        seed_draws(world.device, attempt.job.seed, "task")
        train(pkgutil.resolve_name(task_path)(attempt, world), attempt, world)
    except (RuntimeError, MemoryError) as error:
        if is_out_of_memory(error):
            raise out_of_memory(attempt.job.MEMORY_ADVICE) from error
        # Gloo reports a dead peer as a plain RuntimeError.
        if isinstance(error, dist.DistError) or "gloo/transport" in str(error):
            if "Timed out" in str(error):
                raise WorkerLost(
                    f"a worker hung, and kept the others waiting for {patience.total_seconds():g} s"
                ) from error
            cause = re.sub(r"^\[.*?\] *", "", str(error)).partition("\n")[0][:120]
            raise WorkerLost(f"a worker lost its connection to another ({cause})") from error
        raise
    dist.destroy_process_group()


def _join_world(uses_gpu: bool, patience: timedelta) -> World:
    # Ray's TorchTrainer would do this, but its rendezvous listens on every interface, and it makes the
    # driver and the controller import torch too.
    context = ray.train.get_context()
    rank, size = context.get_world_rank(), context.get_world_size()
    device = torch.device("cpu")
    if uses_gpu:
        visible = os.environ["CUDA_VISIBLE_DEVICES"].split(",")
        device = torch.device("cuda", visible.index(str(ray.get_gpu_ids()[0])))
        torch.cuda.set_device(device)
    # DeepSpeed takes LOCAL_RANK as the index of its device.
    local_rank = device.index if uses_gpu else context.get_local_rank()
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(size), LOCAL_RANK=str(local_rank))

    # Gloo would use the address of the host's name, which on many systems no other node can reach.
    for interface, addresses in psutil.net_if_addrs().items():
        if any(each.address == ray.util.get_node_ip_address() for each in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    on_loopback = ipaddress.ip_address(ray.util.get_node_ip_address()).is_loopback
    store = _file_store(rank, size) if on_loopback or context.get_local_world_size() == size else _tcp_store(rank, size)
    backend = "nccl" if uses_gpu else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=patience)
    host_group = dist.new_group(backend="gloo", timeout=patience) if uses_gpu else None
    return World(rank, size, device, host_group=host_group, patience=patience)


def _file_store(rank: int, size: int) -> FileStore:
    """For workers on one machine. Even on loopback, a TCPStore would ask the name server who its peer is."""
    path = os.path.abspath(f"rendezvous-{secrets.token_hex(8)}")  # Ray Train has put the worker in a scratch folder.
    return FileStore(broadcast_from_rank_zero(path if rank == 0 else None), size)


def _tcp_store(rank: int, size: int) -> TCPStore:
    address, descriptor = None, None
    if rank == 0:
        host = ray.util.get_node_ip_address()
        listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        address, descriptor = (host, listener.getsockname()[1]), listener.detach()
    host, port = broadcast_from_rank_zero(address)
    return TCPStore(host, port, size, is_master=rank == 0, master_listen_fd=descriptor)

"""Run a function on real processes that form one process group."""

import functools
import gc
import multiprocessing
import os
import pickle
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing

from raykiln.cluster.machine import this_machine
from raykiln.engines.gradient import loop
from raykiln.engines.gradient.process_groups import World
from raykiln.errors import RaykilnError
from raykiln.runs.attempt import Attempt
from raykiln.spec.placement import Placement
from raykiln.testing.simulated_gpu import runtime
from raykiln.testing.simulated_gpu.memory import NAME as SIMULATED


def _main(rank, size, folder, device_type, environment, function, arguments):
    os.environ.update(environment)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size))
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    # Each of the many cases would measure the device again, and have ZeRO-3 search all of torch for garbage.
    loop.peak_flops = functools.cache(loop.peak_flops)
    gc.freeze()
    device = torch.device("cpu")
    if device_type == "cuda":
        torch.cuda.set_device(device := torch.device("cuda", rank))
    elif device_type == SIMULATED:
        os.environ["LOCAL_RANK"] = "0"  # Each process has a device of its own.
        device = runtime.install()
    backend = dist.get_default_backend_for_device(device)
    dist.init_process_group(backend, init_method=f"file://{folder}/store", rank=rank, world_size=size)
    host_group = dist.new_group(backend="gloo") if device_type != "cpu" else None
    result = function(World(rank, size, device, host_group=host_group), *arguments)
    Path(folder, f"{rank}.pickle").write_bytes(pickle.dumps(result))
    dist.barrier()
    os._exit(0)


def on_processes(size, function, *arguments, device_type="cpu"):
    """Each rank's `function(world, *arguments)`. The function must be in an importable module."""
    with tempfile.TemporaryDirectory() as folder:
        # Forking a server that has imported torch saves each process some seconds.
        # DeepSpeed settles on its kind of device when it is imported.
        preloaded = ["torch._dynamo", "raykiln.engines.gradient.loop", *["deepspeed"] * (not this_machine().gpus)]
        multiprocessing.set_forkserver_preload(preloaded)
        given = (size, folder, device_type, dict(os.environ), function, arguments)
        torch.multiprocessing.start_processes(_main, given, nprocs=size, daemon=True, start_method="forkserver")
        return [pickle.loads(Path(folder, f"{rank}.pickle").read_bytes()) for rank in range(size)]


def train_all(world, make_task, cases):
    """Run the real loop on each (job, folder, data, checkpoint), and return each one's error, if any."""
    errors = []
    for job, folder, data, checkpoint in cases:
        attempt, grouped = Attempt(job, folder, 1, Placement(world.size), checkpoint, data), world.in_groups(job.shards)
        try:
            loop.train(make_task(attempt, grouped), attempt, grouped)
            errors.append(None)
        except RaykilnError as error:
            errors.append(str(error))
        dist.barrier()
    return errors

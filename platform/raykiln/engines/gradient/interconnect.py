"""Warn when GPUs on several hosts cannot use RDMA. NCCL then takes TCP, and says so only in its debug log."""

import ctypes
import logging
import os
import re
import resource
import socket
from pathlib import Path

from raykiln.engines.gradient.process_groups import World

logger = logging.getLogger(__name__)

_DEVICE_FILES, _STATUS = Path("/dev/infiniband"), Path("/proc/self/status")
_CAP_IPC_LOCK = 1 << 14
_ENOUGH_LOCKED_BYTES = 1 << 30


def warn_of_missing_rdma(world: World) -> None:
    """All workers call this together."""
    if world.device.type != "cuda" or world.size == 1:
        return
    problems = dict(world.gather_objects([socket.gethostname(), _rdma_problem()]))
    lacking = [host for host, problem in problems.items() if problem]
    if world.leads and len(problems) > 1 and lacking:
        logger.warning(
            "NCCL cannot use RDMA on %d of %d hosts, so it may fall back to TCP, which is slow. %s %s "
            "If the cluster has no RDMA, put NCCL_NET: Socket in env.vars to end this warning.",
            *(len(lacking), len(problems), lacking[0], problems[lacking[0]]),
        )


def _rdma_problem() -> str | None:
    """What this process lacks and how to mend it, worded to follow the host's name."""
    if os.environ.get("NCCL_NET") or os.environ.get("NCCL_IB_DISABLE") == "1":
        return None  # NCCL fails if it cannot have the network that it was told to use.
    if not any(_DEVICE_FILES.glob("uverbs*")):
        return f"has no device in {_DEVICE_FILES}. A pod must ask for its cluster's RDMA resource."
    if not _usable_devices():
        return "has RDMA devices, but no library for them. Install libibverbs1 and ibverbs-providers."
    limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    if limit != resource.RLIM_INFINITY and limit < _ENOUGH_LOCKED_BYTES and not _capabilities() & _CAP_IPC_LOCK:
        return f"may lock only {limit >> 10:,} KiB of memory. Set `ulimit -l` to unlimited."
    return None


def _usable_devices() -> int:
    """As NCCL counts them."""
    try:
        verbs = ctypes.CDLL("libibverbs.so.1")
    except OSError:
        return 0
    count, verbs.ibv_get_device_list.restype = ctypes.c_int(), ctypes.c_void_p
    if devices := verbs.ibv_get_device_list(ctypes.byref(count)):
        verbs.ibv_free_device_list(ctypes.c_void_p(devices))
    return count.value


def _capabilities() -> int:
    found = re.search(r"^CapEff:\s*(\w+)", _STATUS.read_text(), re.MULTILINE)
    return int(found[1], 16) if found else 0

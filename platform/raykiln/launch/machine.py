"""What this machine has, found without importing torch or Ray."""

import functools
import ipaddress
import os
import re
import socket
import subprocess
from pathlib import Path

import psutil

from raykiln.spec.placement import Node


@functools.cache
def this_machine() -> Node:
    names = _gpu_names()
    # Ray takes the second word of the first GPU's name as the node's accelerator type.
    model = re.match(r"\w+\s+([A-Z0-9]+)", names[0]) if names else None
    return Node(_cpus(), len(names), model[1] if model else None)


def _cpus() -> int:
    cores = len(os.sched_getaffinity(0))
    try:
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return max(1, min(cores, int(quota) // int(period)))
    except (OSError, ValueError):  # No container, or no limit.
        return cores


def _gpu_names() -> list[str]:
    try:
        command = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
        names = subprocess.run(command, capture_output=True, text=True, timeout=10, check=True).stdout.splitlines()
    except (OSError, subprocess.SubprocessError):
        return []
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return names if visible is None else names[: len([each for each in visible.split(",") if each not in ("", "-1")])]


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


def is_own_address(ip: str) -> bool:
    interfaces = (each for addresses in psutil.net_if_addrs().values() for each in addresses)
    return is_loopback(ip) or any(each.address == ip and each.family != socket.AF_PACKET for each in interfaces)

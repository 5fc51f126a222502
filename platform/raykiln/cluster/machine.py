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
    return Node(_cpus(), len(names), gpu_type(names[0]) if names else None)


def gpu_type(product: str) -> str:
    """Ray's name for a GPU: the capitals after the maker up to a model number, or else the whole product name."""
    words = product.split()[1:]
    for index, word in enumerate(words):
        if number := re.match(r"[A-Z0-9]*\d[A-Z0-9]*", word):
            return "-".join([*words[:index], number[0]])
        if not word.isupper():
            break
    return product.removeprefix("NVIDIA ").replace(" ", "-")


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

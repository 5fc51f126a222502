"""What this machine has, found without importing torch or Ray, and whether a cluster's versions agree with it."""

import contextlib
import functools
import importlib.metadata
import ipaddress
import os
import platform
import re
import socket
import subprocess
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import psutil

from raykiln.errors import InputError
from raykiln.spec.placement import Node

_OLDEST_PYTHON = (3, 11)
_RECORDED = ("torch", "ray", "deepspeed", "mlflow", "datasets", "tokenizers", "numpy")
_CGROUP = Path("/sys/fs/cgroup")
_QUOTA_FILES = (("cpu.max",), ("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"))
"""Of cgroup v2 and v1."""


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


def usable_part(nodes: Sequence[Node]) -> Node:
    """Of the embedded cluster, which may have been started with more CPUs than there are."""
    machine = this_machine()
    return replace(machine, cpus=min(machine.cpus, sum(node.cpus for node in nodes)))


def _cpus() -> int:
    cores = len(os.sched_getaffinity(0))
    for names in _QUOTA_FILES:
        with contextlib.suppress(OSError, ValueError):  # No container, or no limit.
            quota, period = (int(word) for name in names for word in (_CGROUP / name).read_text().split())
            if quota > 0:
                return max(1, min(cores, quota // period))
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


def installed_versions(packages: Iterable[str] = _RECORDED) -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for package in packages:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return versions


def compare_versions(cluster: Mapping[str, str]) -> list[str]:
    """Raises what would break the job, and returns warnings."""
    here, problems = installed_versions(["ray"]), []
    if minor(cluster["ray"]) != minor(here["ray"]):
        problems.append(
            f"The cluster runs Ray {cluster['ray']}, and this Raykiln runs on Ray {here['ray']}. Install this Raykiln "
            f"on every node, which brings ray=={here['ray']}, and start the cluster again."
        )
    pythons = f"The cluster runs Python {cluster['python']}, and this machine {here['python']}."
    if minor(cluster["python"]) < _OLDEST_PYTHON:
        problems.append(f"{pythons} Raykiln needs 3.11 or later: rebuild the nodes' environment with that.")
    if problems:
        raise InputError(*problems)
    if minor(cluster["python"]) != minor(here["python"]):
        return [f"{pythons} Your own modules must run on both. To be safe, use the cluster's version here."]
    return []


def minor(version: str) -> tuple[int, ...]:
    return tuple(int(part) for part in version.split(".")[:2] if part.isdecimal())

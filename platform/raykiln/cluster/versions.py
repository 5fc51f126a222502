"""Whether a cluster's Python and Ray can run the code that this machine ships."""

import contextlib
import importlib.metadata
import platform
from collections.abc import Iterable, Mapping

from raykiln.errors import InputError

_OLDEST_PYTHON = (3, 11)
_RECORDED = ("torch", "ray", "deepspeed", "mlflow", "datasets", "tokenizers", "numpy")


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

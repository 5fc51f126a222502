"""The Ray job of `raykiln doctor`. It looks around on each node, and prints what it saw."""

import importlib.util
import json
import logging
import os
import re
import shutil
import socket
import sys
import tempfile
from typing import Any

from raykiln.errors import RaykilnError
from raykiln.launch.environment import mask, secret_values
from raykiln.launch.machine import this_machine
from raykiln.launch.versions import installed_versions
from raykiln.runs.storage import require_writable
from raykiln.runs.store import open_store
from raykiln.tracking.follower import TRACKING_URI_VARIABLE
from raykiln.tracking.links import without_passwords

MARK = "Raykiln saw: "
_SECONDS = 120.0


def look_around(order: dict[str, Any]) -> dict[str, Any]:
    return {
        "host": socket.gethostname(),
        "versions": installed_versions(),
        "missing": [module for module in order["modules"] if importlib.util.find_spec(module) is None],
        "gpus_present": this_machine().gpus,
        "gpus_usable": _usable_gpus(),
        "compiler": any(map(shutil.which, (os.environ.get("CXX", "g++"), "c++"))),
        "free_disk_gib": shutil.disk_usage(tempfile.gettempdir()).free / (1 << 30),
        "stores": {name: _store_problem(place, order["probe"]) for name, place in order["stores"].items()},
        "tracking": tracking_problem(os.environ[TRACKING_URI_VARIABLE]),
    }


def _usable_gpus() -> int:
    if not this_machine().gpus or importlib.util.find_spec("torch") is None:
        return 0
    import torch

    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def _store_problem(place: str, probe: str) -> str | None:
    try:
        if not (store := open_store(place)).exists(probe):
            return f"It does not see what this machine wrote to {place}."
        require_writable(store)
    except (RaykilnError, OSError, ImportError) as error:
        return str(error)
    return None


def tracking_problem(uri: str) -> str | None:
    try:
        from raykiln.tracking.mirror import MlflowClient  # type: ignore[attr-defined]

        MlflowClient(uri).search_experiments(max_results=1)
    except Exception as error:  # MLflow lets through the errors of requests, SQLAlchemy and the OS.
        if re.search("NewConnectionError|NameResolutionError|Timeout", str(error)):
            return "It does not answer."
        return without_passwords(" ".join(str(error).split()))[:200]
    return None


def main(order: str) -> None:
    import ray

    from raykiln.launch.cluster import on_each_node

    ray.init(address="auto", logging_level=logging.ERROR, log_to_driver=False)
    seen = on_each_node(look_around, json.loads(order), seconds=_SECONDS)
    nodes = [
        {
            "host": node["NodeManagerHostname"],
            "head": "node:__internal_head__" in node["Resources"],
            "cpus": node["Resources"].get("CPU", 0),
            "gpus": node["Resources"].get("GPU", 0),
            **(each if isinstance(each, dict) else {"error": str(each).strip().rpartition("\n")[2]}),
        }
        for node in ray.nodes()
        if (each := seen.get(node["NodeID"])) is not None
    ]
    print(MARK + mask(json.dumps(nodes), secret_values((), os.environ)), flush=True)


if __name__ == "__main__":
    main(sys.argv[1])

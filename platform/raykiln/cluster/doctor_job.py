"""The Ray job of `raykiln doctor`. It looks around on each node, and prints what it saw."""

import importlib.util
import json
import logging
import os
import shutil
import socket
import sys
import tempfile
from typing import Any

from raykiln.cluster.environment import secret_values
from raykiln.cluster.machine import installed_versions, this_machine
from raykiln.cluster.worker_setup import forget_variables
from raykiln.errors import RaykilnError
from raykiln.runs.lookup import require_writable
from raykiln.spec.secrets import mask
from raykiln.storage.store import open_store
from raykiln.tracking.follower import TRACKING_URI_VARIABLE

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


def _tracking_problem(order: dict[str, Any]) -> dict[str, str] | None:
    """From the driver's node, as a run's mirror is started there."""
    try:
        from raykiln.tracking.server import NoAnswer, Server, try_writing
    except ImportError as error:
        return {"cause": str(error), "fix": "Install Raykiln there, with its dependencies."}
    fault = try_writing(Server(os.environ[TRACKING_URI_VARIABLE], **order["mlflow"]))
    if fault is None:
        return None
    elsewhere = "Set MLFLOW_TRACKING_URI, or a profile's --nodes-tracking-uri, to an address that the head reaches."
    usual = elsewhere if isinstance(fault, NoAnswer) else "Look for the cause in the server's log."
    return {"cause": fault.cause, "fix": fault.fix or usual}


def main(order: str) -> None:
    import ray

    from raykiln.cluster.nodes import on_each_node

    ray.init(address="auto", logging_level=logging.ERROR, log_to_driver=False)
    try:
        seen = on_each_node(look_around, json.loads(order), seconds=_SECONDS)
    finally:
        forget_variables()
    nodes = [
        {
            "host": node["NodeManagerHostname"],
            "cpus": node["Resources"].get("CPU", 0),
            "gpus": node["Resources"].get("GPU", 0),
            **(each if isinstance(each, dict) else {"error": str(each).strip().rpartition("\n")[2]}),
        }
        for node in ray.nodes()
        if (each := seen.get(node["NodeID"])) is not None
    ]
    report = {"nodes": nodes, "tracking": _tracking_problem(json.loads(order))}
    print(MARK + mask(json.dumps(report), secret_values((), os.environ)), flush=True)


if __name__ == "__main__":
    main(sys.argv[1])

"""Runs first in every Ray process of a job, also in the one that starts the driver."""

import gc
import json
import os
import shlex
import sys

from raykiln.launch.packages import PACKAGES_VARIABLE, use_packages
from raykiln.runs.aws_credentials import prefer_the_nodes

PYTHON_VARIABLE = "RAYKILN_PYTHON"
KEY_VARIABLE = "RAYKILN_VARIABLES_KEY"
"""Says where in Ray's key-value store the job's variables are. Reading them takes the cluster's token."""
HOME_VARIABLE = "RAYKILN_USERS_HOME"
"""A head has a HOME of its own. Jobs get this one back, with its logins and caches."""
ROLL = "raykiln-workers"
"""A namespace of Ray's key-value store."""


def hook_variables(key: str) -> dict[str, str]:
    """Runtime-environment variables that install this hook, and have it set the variables stored under `key`."""
    # The public `worker_process_setup_hook` key is turned into this only once a driver runs.
    return {"__RAY_WORKER_PROCESS_SETUP_HOOK_ENV_VAR": f"{__name__}.prepare_process", KEY_VARIABLE: key}


def python_command(module: str, *arguments: str) -> str:
    """A Ray job's entry point that runs this module."""
    return f'exec "${{{PYTHON_VARIABLE}:-python}}" -m {shlex.join([module, *arguments])}'


def prepare_process() -> None:
    from ray.experimental.internal_kv import _internal_kv_get

    if users_home := os.environ.get(HOME_VARIABLE):
        os.environ["HOME"] = users_home
    # They are gone once the job has ended, when Ray may still restart an actor that jobs share.
    stored = json.loads(_internal_kv_get(os.environ[KEY_VARIABLE]) or "{}")
    os.environ.update(stored.get("variables", {}))
    # The `python` on a node's PATH need not be the one that runs Ray.
    installs = stored and PACKAGES_VARIABLE in os.environ
    os.environ[PYTHON_VARIABLE] = use_packages(stored["hidden"]) if installs else sys.executable
    prefer_the_nodes()
    collect_garbage_less_often()
    _enrol()


def forget_variables() -> None:
    """Take the job's secrets off the cluster. Its driver calls this once it starts no more processes."""
    from ray.experimental.internal_kv import _internal_kv_del

    _internal_kv_del(os.environ[KEY_VARIABLE])


def _enrol() -> None:
    """Ray's table of workers names a worker's job only once it is dead, so each leaves its id for the driver."""
    import ray
    from ray.experimental.internal_kv import _internal_kv_put

    context = ray.get_runtime_context()
    _internal_kv_put(f"{context.get_job_id()}/{context.get_worker_id()}", b"", namespace=ROLL)


def collect_garbage_less_often() -> None:
    # At the default of 700 new objects, the collector takes a tenth of the time to import torch or Ray Train.
    gc.set_threshold(20_000)

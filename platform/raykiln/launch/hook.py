"""Runs first in every Ray process of a job, also in the one that starts the driver."""

import base64
import gc
import json
import os
import shlex
import sys
from collections.abc import Mapping

PYTHON_VARIABLE = "RAYKILN_PYTHON"
PACKED_VARIABLE = "RAYKILN_PACKED_ENV"
HOME_VARIABLE = "RAYKILN_USERS_HOME"
"""A head has a HOME of its own. Jobs get this one back, with its logins and caches."""
ROLL = "raykiln-workers"
"""A namespace of Ray's key-value store."""


def hook_variables(verbatim: Mapping[str, str]) -> dict[str, str]:
    """Runtime-environment variables that install this hook, and have it set `verbatim` exactly."""
    return {
        # The public `worker_process_setup_hook` key is turned into this only once a driver runs.
        "__RAY_WORKER_PROCESS_SETUP_HOOK_ENV_VAR": f"{__name__}.prepare_process",
        # Ray expands $NAME in a variable's value, which would change a password that holds a $.
        PACKED_VARIABLE: base64.b64encode(json.dumps(dict(verbatim)).encode()).decode(),
    }


def python_command(module: str, *arguments: str) -> str:
    """A Ray job's entry point that runs this module."""
    return f'exec "${{{PYTHON_VARIABLE}:-python}}" -m {shlex.join([module, *arguments])}'


def prepare_process() -> None:
    if users_home := os.environ.get(HOME_VARIABLE):
        os.environ["HOME"] = users_home
    os.environ.update(json.loads(base64.b64decode(os.environ[PACKED_VARIABLE])))
    # The `python` on a node's PATH need not be the one that runs Ray.
    os.environ[PYTHON_VARIABLE] = sys.executable
    collect_garbage_less_often()
    _enrol()


def _enrol() -> None:
    """Ray's table of workers names a worker's job only once it is dead, so each leaves its id for the driver."""
    import ray
    from ray.experimental.internal_kv import _internal_kv_put

    context = ray.get_runtime_context()
    _internal_kv_put(f"{context.get_job_id()}/{context.get_worker_id()}", b"", namespace=ROLL)


def collect_garbage_less_often() -> None:
    # At the default of 700 new objects, the collector takes a tenth of the time to import torch or Ray Train.
    gc.set_threshold(20_000)

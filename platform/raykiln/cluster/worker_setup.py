"""Runs first in every Ray process of a job, also in the one that starts the driver."""

import gc
import json
import os
import pkgutil
import shlex
import sys
from typing import Any

from raykiln.cluster.packages import PACKAGES_VARIABLE, use_packages
from raykiln.quick_imports import FIRST_IMPORT_VARIABLE
from raykiln.storage.aws_credentials import prefer_the_nodes

PYTHON_VARIABLE = "RAYKILN_PYTHON"
HOME_VARIABLE = "RAYKILN_USERS_HOME"
"""A head has a HOME of its own. Jobs get this one back, with its logins and caches."""
ROLL = "raykiln-workers"
"""A namespace of Ray's key-value store."""
_JOB_PREFIX, _JOBS = b"_ray_internal_job_info_", "job"
"""Where in that store Ray keeps its records of jobs."""
_FAILURES = "raykiln-install-failures"
_JOB_VARIABLE = "RAYKILN_RAY_JOB"
_KEY_PREFIX = "gcs://raykiln-variables-"
"""Where in that store the jobs' private variables are. Reading them takes the cluster's token."""


def variables_key(job_id: str) -> str:
    return f"{_KEY_PREFIX}{job_id}.zip"


def hook_variables(job_id: str) -> dict[str, str]:
    """Runtime-environment variables that install this hook, and have it set the job's private variables."""
    # The public `worker_process_setup_hook` key is turned into this only once a driver runs.
    return {"__RAY_WORKER_PROCESS_SETUP_HOOK_ENV_VAR": f"{__name__}.prepare_process", _JOB_VARIABLE: job_id}


def python_command(module: str, *arguments: str) -> str:
    """A Ray job's entry point that runs this module."""
    return f'exec "${{{PYTHON_VARIABLE}:-python}}" -m {shlex.join([module, *arguments])}'


def prepare_process() -> None:
    from ray.experimental.internal_kv import _internal_kv_get, _internal_kv_put

    if users_home := os.environ.get(HOME_VARIABLE):
        os.environ["HOME"] = users_home
    # They are gone once the job has ended, when Ray may still restart an actor that jobs share.
    stored = json.loads(_internal_kv_get(variables_key(own_job_id())) or "{}")
    os.environ.update(stored.get("variables", {}))
    # The `python` on a node's PATH need not be the one that runs Ray.
    installs = stored and PACKAGES_VARIABLE in os.environ
    try:
        os.environ[PYTHON_VARIABLE] = use_packages(stored["hidden"]) if installs else sys.executable
    except Exception as error:
        if _status(own_job_id()) == "PENDING":  # No driver will start.
            forget_variables()
            raise
        # After an exception, Ray would hide the cause from the driver, and might still run a task here.
        _internal_kv_put(own_job_id(), str(error), namespace=_FAILURES)
        os._exit(1)
    prefer_the_nodes()
    collect_garbage_less_often()
    _enrol()
    if first_import := os.environ.get(FIRST_IMPORT_VARIABLE):
        pkgutil.resolve_name(first_import)()


def take_install_failure() -> str | None:
    """Why a process of this job could not install `env.pip`, if one has failed since the last call."""
    from ray.experimental.internal_kv import _internal_kv_del, _internal_kv_get

    failure = _internal_kv_get(own_job_id(), namespace=_FAILURES)
    _internal_kv_del(own_job_id(), namespace=_FAILURES)
    return failure.decode() if failure else None


def forget_variables() -> None:
    """Take this job's secrets off the cluster, and those of jobs whose drivers were killed.

    A driver calls it once it starts no more processes.
    """
    from ray.experimental.internal_kv import _internal_kv_del, _internal_kv_list

    for key in _internal_kv_list(_KEY_PREFIX):
        job_id = key.decode().removeprefix(_KEY_PREFIX).removesuffix(".zip")
        if job_id == own_job_id() or _status(job_id) in ("SUCCEEDED", "FAILED", "STOPPED"):
            _internal_kv_del(key)


def own_job_id() -> str:
    return os.environ[_JOB_VARIABLE]


def job_record(job_id: str) -> dict[str, Any] | None:
    """Ray's own."""
    from ray.experimental.internal_kv import _internal_kv_get

    record = _internal_kv_get(_JOB_PREFIX + job_id.encode(), namespace=_JOBS)
    return dict(json.loads(record)) if record else None


def _status(job_id: str) -> str | None:
    return (job_record(job_id) or {}).get("status")


def _enrol() -> None:
    """Ray's table of workers names a worker's job only once it is dead, so each leaves its id for the driver."""
    import ray
    from ray.experimental.internal_kv import _internal_kv_put

    context = ray.get_runtime_context()
    _internal_kv_put(f"{context.get_job_id()}/{context.get_worker_id()}", b"", namespace=ROLL)


def collect_garbage_less_often() -> None:
    # At the default of 700 new objects, the collector takes a tenth of the time to import torch or Ray Train.
    gc.set_threshold(20_000)

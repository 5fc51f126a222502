"""The environment of a job's processes, and the secrets in it."""

import contextlib
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from raykiln.errors import Problem
from raykiln.launch.hook import PACKED_VARIABLE, hook_variables
from raykiln.launch.profiles import NODES_S3_VARIABLE
from raykiln.offline import SWITCHES
from raykiln.runs import aws_variables
from raykiln.runs.home import home
from raykiln.spec.job import Job
from raykiln.tracking import variables as mlflow_variables
from raykiln.tracking.follower import TRACKING_URI_VARIABLE
from raykiln.tracking.links import passwords_in

_KNOWN_SECRETS = (*mlflow_variables.SECRETS, *aws_variables.SECRETS, "RAY_AUTH_TOKEN")
_SECRET_ENDINGS = ("_TOKEN", "_PASSWORD", "_SECRET", "_API_KEY")
_SHORTEST_MASKED = 4


def missing_secrets(job: Job) -> list[Problem]:
    return [
        Problem(f"{name} is not set in this shell. Export it, or remove it here.", f"env.secrets.{index}")
        for index, name in enumerate(job.env.secrets)
        if name not in os.environ
    ]


def exposed_secrets(job: Job) -> list[Problem]:
    """What looks like a secret in a place that is saved with the run."""
    advice = "is saved in the run folder and in MLflow. Put it in a variable, and name that in env.secrets."
    names = [
        name
        for name, value in job.env.vars.items()
        if name in _KNOWN_SECRETS or name.endswith(_SECRET_ENDINGS) or passwords_in(value)
    ]
    packages = [index for index, each in enumerate(job.env.pip) if "${" not in each and passwords_in(each)]
    keys = [*(f"env.vars.{name}" for name in names), *(f"env.pip.{index}" for index in packages)]
    return [Problem(f"holds a secret, and {advice}", key) for key in keys]


def runtime_env(job: Job, code_uri: str, tracking_uri: str, *, embedded: bool, s3: bool = False) -> dict[str, Any]:
    passed = mlflow_variables.for_nodes(embedded=embedded)
    if s3 or mlflow_variables.needs_aws():
        passed |= aws_variables.for_nodes(embedded=embedded)
    passed |= {name: os.environ[name] for name in job.env.secrets}
    # The embedded head has a HOME of its own. Jobs get the user's back, with its logins and caches.
    variables = {"HOME": os.path.expanduser("~"), "RAYKILN_HOME": str(home())} if embedded else {}
    variables |= job.env.vars
    verbatim = {
        **variables,
        **passed,
        TRACKING_URI_VARIABLE: tracking_uri,
    }
    if s3 and not embedded and (endpoint := os.environ.get(NODES_S3_VARIABLE)):
        verbatim |= {"AWS_ENDPOINT_URL": endpoint, "AWS_ENDPOINT_URL_S3": endpoint}
    env_vars = {
        **SWITCHES,
        "RAY_DEDUP_LOGS": "0",
        "RAY_COLOR_PREFIX": "0",
        "RAY_JOB_STOP_WAIT_TIME_S": "30",
        "RAY_OVERRIDE_JOB_RUNTIME_ENV": "1",  # The driver's RAY_ADDRESS wins over one in `env.vars`.
        "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5",
        # The driver watches for preemption notices and frozen workers, for every kind.
        "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
        "RAY_TRAIN_WORKER_HEALTH_CHECK_TIMEOUT_S": str(600 + job.hang_seconds()[0]),
        # Some variables, such as LD_LIBRARY_PATH, count only if they are there when a process starts.
        **{name: value for name, value in variables.items() if "$" not in value},
        **hook_variables(verbatim),
    }
    return {"py_modules": [code_uri], "env_vars": env_vars, **({"pip": job.env.pip} if job.env.pip else {})}


def secret_values(names: Iterable[str], env: Mapping[str, str]) -> list[str]:
    """The texts to keep out of logs and messages, longest first."""
    values = [env.get(name, "") for name in (*names, *_KNOWN_SECRETS, PACKED_VARIABLE)]
    values += passwords_in(f"{env.get(TRACKING_URI_VARIABLE, '')} {env.get('MLFLOW_TRACKING_URI', '')}")
    with contextlib.suppress(OSError, ValueError):
        values.append(Path(env.get("RAY_AUTH_TOKEN_PATH") or "~/.ray/auth_token").expanduser().read_text())
    lines = {line.strip() for value in values for line in value.splitlines()}
    return sorted((line for line in lines if len(line) >= _SHORTEST_MASKED), key=len, reverse=True)


def mask(text: str, secrets: Iterable[str]) -> str:
    for secret in secrets:
        text = text.replace(secret, "***")
    return text

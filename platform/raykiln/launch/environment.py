"""The environment of a job's processes, and the secrets in it."""

import os
from collections.abc import Iterable, Mapping
from typing import Any
from urllib.parse import unquote, urlsplit

from raykiln.errors import Problem
from raykiln.launch.hook import hook_variables
from raykiln.offline import SWITCHES
from raykiln.spec.job import Job
from raykiln.tracking.follower import TRACKING_URI_VARIABLE

_MLFLOW_SECRETS = ("MLFLOW_TRACKING_PASSWORD", "MLFLOW_TRACKING_TOKEN", "DATABRICKS_TOKEN")
_MLFLOW_SETTINGS = ("MLFLOW_TRACKING_USERNAME", "MLFLOW_TRACKING_INSECURE_TLS", "DATABRICKS_HOST")
_SHORTEST_MASKED = 4


def missing_secrets(job: Job) -> list[Problem]:
    return [
        Problem(f"{name} is not set in this shell. Export it, or remove it here.", f"env.secrets.{index}")
        for index, name in enumerate(job.env.secrets)
        if name not in os.environ
    ]


def runtime_env(job: Job, code_uri: str, tracking_uri: str, *, embedded: bool) -> dict[str, Any]:
    passed = [*job.env.secrets, *(name for name in _MLFLOW_SECRETS + _MLFLOW_SETTINGS if name in os.environ)]
    # The embedded head has a HOME of its own. Jobs get the user's back, with its logins and caches.
    variables = {"HOME": os.path.expanduser("~")} if embedded else {}
    variables |= job.env.vars
    verbatim = {
        **variables,
        **{name: os.environ[name] for name in passed},
        TRACKING_URI_VARIABLE: tracking_uri,
    }
    env_vars = {
        **SWITCHES,
        "RAY_DEDUP_LOGS": "0",
        "RAY_COLOR_PREFIX": "0",
        "RAY_JOB_STOP_WAIT_TIME_S": "30",
        "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5",
        # Some variables, such as LD_LIBRARY_PATH, count only if they are there when a process starts.
        **{name: value for name, value in variables.items() if "$" not in value},
        **hook_variables(verbatim),
    }
    return {"py_modules": [code_uri], "env_vars": env_vars, **({"pip": job.env.pip} if job.env.pip else {})}


def secret_values(names: Iterable[str], env: Mapping[str, str]) -> list[str]:
    """The texts to keep out of logs and messages, longest first."""
    password = urlsplit(env.get(TRACKING_URI_VARIABLE, "")).password or ""
    values = [env.get(name, "") for name in (*names, *_MLFLOW_SECRETS, "RAY_AUTH_TOKEN")]
    lines = {line.strip() for value in (*values, password, unquote(password)) for line in value.splitlines()}
    return sorted((line for line in lines if len(line) >= _SHORTEST_MASKED), key=len, reverse=True)


def mask(text: str, secrets: Iterable[str]) -> str:
    for secret in secrets:
        text = text.replace(secret, "***")
    return text

"""The environment of a job's processes, and the secrets in it."""

import contextlib
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from raykiln.cluster.jobs_client import JobEnvironment
from raykiln.cluster.packages import ORDER_FILE, PACKAGES_VARIABLE, order
from raykiln.cluster.profiles import NODES_S3_VARIABLE
from raykiln.errors import Problem
from raykiln.offline import SWITCHES
from raykiln.runs.stored_code import zip_files
from raykiln.spec.job import Job
from raykiln.spec.secrets import WITHHELD, is_secret, is_secret_throughout, secrets_in
from raykiln.storage import aws_credentials
from raykiln.storage.home import home
from raykiln.tracking import variables as mlflow_variables
from raykiln.tracking.follower import TRACKING_URI_VARIABLE

_KNOWN_SECRETS = (*mlflow_variables.SECRETS, *aws_credentials.SECRETS, "RAY_AUTH_TOKEN")
_SHORTEST_MASKED, _SHORTEST_MASKED_PATH = 4, 16
_WEB_ADDRESS = re.compile(r"https?://[^/\s]+(?P<path>/\S*)?", re.IGNORECASE)


def missing_secrets(job: Job) -> list[Problem]:
    unset = [
        Problem(f"{name} is not set in this shell. Export it, or remove it here.", f"env.secrets.{index}")
        for index, name in enumerate(job.env.secrets)
        if name not in os.environ
    ]
    # The embedded head would hide this mistake, as it has the variables of the shell that started it.
    unnamed = [
        Problem(f"uses {name} of your shell, which the nodes lack. Add it to env.secrets.", f"env.pip.{index}")
        for index, line in enumerate(job.env.pip)
        for name in re.findall(r"\$\{(\w+)\}", line.partition("://")[2])
        if name in os.environ and name not in (*job.env.secrets, *job.env.vars) and "file://" not in line
    ]
    withheld = [
        Problem(f"did not come with the run. Give its value, as in {key}=VALUE, or remove it with {key}=null.", key)
        for key in (f"env.vars.{name}" for name, value in job.env.vars.items() if value == WITHHELD)
    ]
    return unset + unnamed + withheld + _unusable_webhook(job.notify)


def _unusable_webhook(name: str | None) -> list[Problem]:
    if name is None or _WEB_ADDRESS.fullmatch(os.environ.get(name, "").strip()):
        return []
    fault = (
        "holds no address that starts with https:// or http://" if name in os.environ else "is not set in this shell"
    )
    return [Problem(f"{name} {fault}. Export the webhook's address in it, or give notify=null.", "notify")]


def runtime_env(job: Job, code_uri: str, tracking_uri: str, *, embedded: bool, s3: bool = False) -> JobEnvironment:
    passed = mlflow_variables.for_nodes(embedded=embedded)
    if s3 or mlflow_variables.needs_aws():
        passed |= aws_credentials.for_nodes(embedded=embedded)
    elif embedded:  # For the user's own code. The head has none of these.
        passed |= {name: value for name, value in os.environ.items() if name.startswith("AWS_")}
    passed |= {name: os.environ[name] for name in job.secret_names()}
    # The embedded head has a HOME of its own. Jobs get the user's back, with its logins and caches.
    variables = {"HOME": os.path.expanduser("~"), "RAYKILN_HOME": str(home())} if embedded else {}
    variables |= job.env.vars
    verbatim = variables | passed | {TRACKING_URI_VARIABLE: tracking_uri}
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
        # Ray expands $NAME in these, and shows them on command lines. An earlier release may have stored a secret.
        **{name: value for name, value in variables.items() if "$" not in value and not is_secret(name, value)},
        **({PACKAGES_VARIABLE: "1"} if job.env.pip else {}),
    }
    modules = [zip_files({ORDER_FILE: order(job.env.pip, verbatim)})] if job.env.pip else []
    hidden = secret_values(job.secret_names(), verbatim)
    return JobEnvironment(code_uri, modules, env_vars, {"variables": verbatim, "hidden": hidden})


def secret_values(names: Iterable[str], env: Mapping[str, str]) -> list[str]:
    """The texts to keep out of logs and messages, longest first."""
    values = [env.get(name, "") for name in (*names, *_KNOWN_SECRETS)]
    # An HTTP client's messages quote an address's path apart from its host.
    paths = (found["path"] or "" for value in values if (found := _WEB_ADDRESS.fullmatch(value.strip())))
    values += [path for path in paths if len(path) >= _SHORTEST_MASKED_PATH]
    values += [secret for value in env.values() for secret in secrets_in(value)]
    # Only its name says so, and a short one may be a word that the log needs.
    values += [value for name, value in env.items() if is_secret_throughout(name, value) and len(value) >= 8]
    with contextlib.suppress(OSError, ValueError):
        values.append(Path(env.get("RAY_AUTH_TOKEN_PATH") or "~/.ray/auth_token").expanduser().read_text())
    lines = {line.strip() for value in values for line in value.splitlines()}
    return sorted((line for line in lines if len(line) >= _SHORTEST_MASKED), key=len, reverse=True)

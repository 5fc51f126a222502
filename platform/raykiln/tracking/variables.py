"""The variables of MLflow's client that a job takes from the user's shell."""

import configparser
import contextlib
import functools
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import IO

from raykiln.errors import InputError, ServiceError
from raykiln.tracking.links import without_password

SIGV4 = "MLFLOW_TRACKING_AWS_SIGV4"
AUTH = "MLFLOW_TRACKING_AUTH"
WORKSPACE = "MLFLOW_WORKSPACE"
REGISTRY = "MLFLOW_REGISTRY_URI"
_S3_ENDPOINT = "MLFLOW_S3_ENDPOINT_URL"
_LOGIN = ("MLFLOW_TRACKING_USERNAME", "MLFLOW_TRACKING_PASSWORD")
_CERTIFICATES = {
    "MLFLOW_TRACKING_SERVER_CERT_PATH": "RAYKILN_MLFLOW_SERVER_CERT",
    "MLFLOW_TRACKING_CLIENT_CERT_PATH": "RAYKILN_MLFLOW_CLIENT_CERT",
}
"""For each path, the variable that carries the file to other machines. Further parts are NAME_1, NAME_2 and so on."""
_PART_LENGTH = 60_000
"""Linux starts no program with a variable of more than 128 KiB, and a system's bundle of authorities is larger."""

SECRETS = (
    "MLFLOW_TRACKING_PASSWORD",
    "MLFLOW_TRACKING_TOKEN",
    "MLFLOW_S3_UPLOAD_EXTRA_ARGS",  # It may hold a key for encryption.
    "RAYKILN_MLFLOW_CLIENT_CERT",
    "DATABRICKS_TOKEN",
    "DATABRICKS_CLIENT_SECRET",
)
_OF_S3 = (
    _S3_ENDPOINT,
    "MLFLOW_S3_IGNORE_TLS",
    "MLFLOW_S3_EXPECTED_BUCKET_OWNER",
    "MLFLOW_BOTO_CLIENT_ADDRESSING_STYLE",
)
_SETTINGS = (
    *(SIGV4, AUTH, WORKSPACE, REGISTRY, *_OF_S3),
    "MLFLOW_ENABLE_WORKSPACES",
    "MLFLOW_TRACKING_INSECURE_TLS",
    "MLFLOW_HTTP_REQUEST_TIMEOUT",
    "MLFLOW_ENABLE_PROXY_MULTIPART_UPLOAD",
    "DATABRICKS_HOST",
)
_NAMES = ("MLFLOW_TRACKING_USERNAME", "DATABRICKS_CLIENT_ID", "DATABRICKS_CONFIG_PROFILE")


def swap(changes: Mapping[str, str | None]) -> dict[str, str | None]:
    """Set these variables, or with None unset them, and return the changes that undo it."""
    before = {name: os.environ.get(name) for name in changes}
    for name, value in changes.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
    return before


def workspace() -> str | None:
    return os.environ.get(WORKSPACE, "").strip() or None


def registry() -> str | None:
    """The shell's registry, as it may be stored."""
    uri = without_password(os.environ.get(REGISTRY, "")).rstrip("/")
    return f"sqlite:///{os.path.abspath(uri[10:])}" if uri.startswith("sqlite:///") else uri or None


def shareable() -> dict[str, str]:
    """The settings that may be written into a script: no login, and no path of this machine."""
    return {name: without_password(os.environ[name]) for name in _SETTINGS if os.environ.get(name)}


def for_nodes(*, embedded: bool) -> dict[str, str]:
    variables = _saved_login() | shareable()
    variables |= {name: os.environ[name] for name in (*SECRETS, *_NAMES) if os.environ.get(name)}
    for name, carrier in _CERTIFICATES.items():
        if path := os.environ.get(name):
            variables[name] = os.path.abspath(path)
            if not embedded and os.path.isfile(path):
                variables |= _carrying(name, carrier)
    # Behind a tunnel or a published port, the nodes know the storage's server by another address.
    for_them = not embedded and os.environ.get("RAYKILN_NODES_S3_ENDPOINT")
    if for_them and variables.get(_S3_ENDPOINT, "").rstrip("/") == os.environ.get("AWS_ENDPOINT_URL", "-").rstrip("/"):
        variables[_S3_ENDPOINT] = for_them
    return variables


def needs_aws() -> bool:
    """Whether MLflow's client signs its calls with AWS keys, or sends artifacts straight to S3."""
    if os.environ.get(SIGV4, "").lower() in ("true", "1") or any(map(os.environ.get, _OF_S3)):
        return True
    uri = os.environ.get("MLFLOW_TRACKING_URI")
    if not (uri and any(map(os.environ.get, ("AWS_ACCESS_KEY_ID", "AWS_PROFILE")))):
        return False
    # A bucket at Amazon takes no variable, so only the server can tell.
    from raykiln.tracking.server import Server

    with contextlib.suppress(ServiceError), Server(uri, workspace()).client(seconds=5) as client:
        return any(each.artifact_location.startswith("s3://") for each in client.search_experiments(max_results=100))
    return False


def carried_certificates() -> dict[str, str]:
    """The variables that lead MLflow to the certificates that came from the user's machine."""
    paths = {}
    for name, carrier in _CERTIFICATES.items():
        parts: list[str] = []
        while part := os.environ.get(_part_name(carrier, len(parts))):
            parts.append(part)
        if parts:
            paths[name] = f"/proc/self/fd/{_unnamed_file(''.join(parts)).fileno()}"
    return paths


def _carrying(name: str, carrier: str) -> dict[str, str]:
    try:
        text = Path(os.environ[name]).read_text(errors="replace")
    except OSError as error:
        raise InputError(f"{name} is {os.environ[name]}, which cannot be read: {error.strerror}. Correct it.") from None
    starts = range(0, len(text), _PART_LENGTH)
    return {_part_name(carrier, index): text[start : start + _PART_LENGTH] for index, start in enumerate(starts)}


def _part_name(carrier: str, index: int) -> str:
    return f"{carrier}_{index}" if index else carrier


@functools.cache
def _unnamed_file(text: str) -> IO[str]:
    """The cache keeps it open. It is in no folder, so a process that is killed leaves no key behind."""
    file = tempfile.TemporaryFile("w", encoding="utf-8")  # noqa: SIM115
    file.write(text)
    file.flush()
    return file


def _saved_login() -> dict[str, str]:
    """MLflow also reads a login from this file, which the nodes lack."""
    saved = configparser.ConfigParser()
    with contextlib.suppress(configparser.Error, UnicodeError):
        saved.read(os.path.expanduser("~/.mlflow/credentials"))
        return {name: value for name in _LOGIN if (value := saved.get("mlflow", name, fallback=None))}
    return {}

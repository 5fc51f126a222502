"""Find a version in MLflow's model registry, and download it."""

import contextlib
import hashlib
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from raykiln.errors import InputError, ServiceError, suggest
from raykiln.storage.store import Store
from raykiln.tracking.links import without_password
from raykiln.tracking.registry import quietly
from raykiln.tracking.server import Fault, MlflowException, Server

_RUN_TAG = "raykiln.run_id"


@dataclass(frozen=True)
class Version:
    name: str
    number: int
    key: str
    """No other version has it, on any server, even after this one is deleted."""


def find_version(server: Server, name: str, alias: str | None, number: int | None) -> Version:
    """By its alias or its number. With neither, the newest."""
    with _asking(server, name) as client:
        try:
            if alias:
                found = client.get_model_version_by_alias(name, alias)
            else:
                newest = max(_numbers(client, name), default=1) if number is None else number
                found = client.get_model_version(name, str(newest))
        except MlflowException as error:
            if error.error_code not in ("RESOURCE_DOES_NOT_EXIST", "INVALID_PARAMETER_VALUE"):
                raise
            found = _not_there(client, name, alias, number)
    if isinstance(found, str):
        raise InputError(f"In MLflow at {_address(server)}, {found}")
    if _RUN_TAG not in found.tags:
        advice = "Load it with mlflow.pyfunc.load_model."
        raise InputError(f"Version {found.version} of {name} was not registered by Raykiln. {advice}")
    # Not the address, as the embedded server's port may change.
    identity = [name, str(found.version), found.creation_timestamp, found.run_id, found.tags[_RUN_TAG]]
    return Version(name, int(found.version), hashlib.sha256(repr(identity).encode()).hexdigest()[:32])


def download(server: Server, version: Version, path: str, target: Store) -> None:
    """That folder of the version's files. `target` is a folder on this machine that is not there yet."""
    import mlflow.artifacts

    uris = {"tracking_uri": server.uri, "registry_uri": server.registry_uri or server.uri}
    with tempfile.TemporaryDirectory(prefix=".raykiln-", dir=target.root.parent) as scratch:
        with _asking(server, version.name) as client:
            source = client.get_model_version_download_uri(version.name, str(version.number))
            folder = mlflow.artifacts.download_artifacts(f"{source}/{path}", dst_path=scratch, **uris)
        Path(folder).rename(target.root)


@contextlib.contextmanager
def _asking(server: Server, name: str) -> Iterator[Any]:
    try:
        with server.client(seconds=60, retries=1) as client, quietly():
            yield client
    except Fault as fault:
        cause = fault.advising("Check that it is up, and try again.")
        raise ServiceError(f"MLflow at {_address(server)} did not give the model {name}: {cause}") from None


def _address(server: Server) -> str:
    return without_password(server.registry_uri or server.uri)


def _numbers(client: Any, name: str) -> list[int]:
    return sorted(int(each.version) for each in client.search_model_versions(f"name = '{name}'"))


def _not_there(client: Any, name: str, alias: str | None, number: int | None) -> str:
    if not (numbers := _numbers(client, name)):
        return f"there is no model {name!r}. {suggest(name, [each.name for each in client.search_registered_models()])}"
    if alias:
        return f"{name} has no alias {alias!r}. {suggest(alias, client.get_registered_model(name).aliases)}"
    return f"{name} has no version {number}. Its newest is {numbers[-1]}."

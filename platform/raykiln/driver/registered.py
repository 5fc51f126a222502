"""Fetch a version of a registered model into a cache."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from raykiln.cluster.jobs_client import require_well_formed
from raykiln.runs.folder import RunFolder
from raykiln.runs.references import RUN_IN_REGISTERED, parse_registered
from raykiln.services.embedded import Embedded
from raykiln.storage.cache import cached
from raykiln.storage.store import Store
from raykiln.tracking import variables
from raykiln.tracking.follower import TRACKING_URI_VARIABLE
from raykiln.tracking.links import without_password

if TYPE_CHECKING:
    from raykiln.tracking.server import Server

Notify = Callable[[str], None]


def fetch_registered(text: str, cache: Store, notify: Notify, asker: RunFolder | None = None) -> tuple[str, RunFolder]:
    """The version that `text` means today, as `models:/NAME/3`, and its copy of the run. `asker` names it."""
    wanted = parse_registered(text)
    from raykiln.tracking.versions import download, find_version  # They import MLflow.

    with _registry(asker, notify) as server:
        version = find_version(server, *wanted)
        fill = functools.partial(download, server, version, RUN_IN_REGISTERED)
        return f"models:/{version.name}/{version.number}", RunFolder(cached(cache / "registered", version.key, fill))


def variables_to_reach(tracking_uri: str, registry_uri: str, workspace: str | None) -> dict[str, str]:
    """What this shell has to change for `models:/` to mean that registry. An empty value unsets."""
    uri = without_password(os.environ.get("MLFLOW_TRACKING_URI", "")).rstrip("/")
    same_server = uri == tracking_uri or (Embedded().is_mlflow(tracking_uri) and (not uri or Embedded().is_mlflow(uri)))
    changes = {} if same_server else {"MLFLOW_TRACKING_URI": tracking_uri}
    if (variables.registry() or tracking_uri) != registry_uri:
        changes[variables.REGISTRY] = registry_uri
    if variables.workspace() != workspace:
        changes[variables.WORKSPACE] = workspace or ""
    return changes


@contextlib.contextmanager
def _registry(asker: RunFolder | None, notify: Notify) -> Iterator["Server"]:
    """On a cluster, the run's own MLflow. Else the one that the shell names, or the embedded one, which is then up."""
    from raykiln.tracking.server import Server

    if asker and not (submission := asker.record().submission).local:
        yield Server.of(asker, os.environ.get(TRACKING_URI_VARIABLE) or submission.tracking_uri)
        return
    uri, apart = (os.environ.get(name, "").rstrip("/") for name in ("MLFLOW_TRACKING_URI", variables.REGISTRY))
    require_well_formed(uri, "MLFLOW_TRACKING_URI")
    if uri and not Embedded().is_mlflow(uri):
        yield Server(uri, variables.workspace(), apart or None)
        return
    with (embedded := Embedded()).in_use():
        embedded.start(["mlflow"], keep=False, notify=notify)
        yield Server(embedded.tracking_uri, None, apart or None, embedded=True)

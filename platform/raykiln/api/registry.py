"""Put a run's model in MLflow's registry."""

import hashlib
import json
import pkgutil
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from raykiln.api.jobs import log_notice
from raykiln.api.models import load_model
from raykiln.api.runs import Run, open_run
from raykiln.client.submission import Notify
from raykiln.errors import InputError, ServiceError
from raykiln.plugins.interface import Served, load_kind
from raykiln.plugins.models import checked_files, modules_of
from raykiln.runs.folder import CODE_FILE, JOB_FILE, RunFolder
from raykiln.runs.lookup import PathLike
from raykiln.runs.trained import model_folder, read_checksums, seal_model, step_words, steps_of
from raykiln.storage.store import Store
from raykiln.tracking.links import without_password
from raykiln.tracking.withheld import Withheld

if TYPE_CHECKING:
    from raykiln.tracking.registry import Model


def register(
    run: Run | PathLike,
    name: str,
    *,
    aliases: Sequence[str] = (),
    storage: PathLike | None = None,
    notify: Notify = log_notice,
) -> dict[str, Any]:
    """Add the run's model to the model `name`, unless a version holds it already. The embedded MLflow stays up."""
    aliases = [aliases] if isinstance(aliases, str) else list(aliases)
    if not re.fullmatch(r"\w[\w\-. ]{0,199}", name):
        raise InputError(f"{name!r} cannot name a model. Use letters, digits, spaces and _ - .")
    for alias in aliases:
        if not re.fullmatch(r"[\w\-]{1,200}", alias, re.ASCII) or re.fullmatch(r"latest|v\d+", alias, re.IGNORECASE):
            raise InputError(f"{alias!r} cannot be an alias. Use letters, digits, _ and -, and not latest or v1.")
    opened = open_run(run, storage=storage).with_model()
    kind = load_kind(opened.record.entry)
    if kind.serve is None:
        raise InputError(f"Runs of kind {kind.name} have no model to register.")
    if opened.status != "succeeded":
        state = f"Run {opened.id} is {opened.status} at {step_words(**steps_of(opened.folder))}"
        raise InputError(f"{state}, and only a finished model is registered. Let it finish, or export it as it is.")
    served: Served = pkgutil.resolve_name(kind.serve)(load_model(opened))

    # These import MLflow.
    from raykiln.tracking.registry import add_version, tracked_id
    from raykiln.tracking.server import Fault, Server

    try:
        with opened.tracking(keep=True, notify=notify) as uri:
            run_id = tracked_id(server := Server.of(opened.folder, uri), opened.folder, notify)
        opened.refresh()
        with tempfile.TemporaryDirectory(prefix="raykiln-register-") as scratch:
            version, new = add_version(server, run_id, name, aliases, _model(opened, served, Path(scratch)))
    except Fault as fault:
        places = dict.fromkeys(without_password(uri) for uri in (server.uri, server.registry_uri) if uri)
        cause = fault.advising("Check that it is up, and register again.")
        raise ServiceError(f"MLflow at {' and '.join(places)} did not take the model: {cause}") from None
    return {
        "name": name,
        "version": version,
        "new": new,
        "aliases": aliases,
        "uri": f"models:/{name}@{aliases[0]}" if aliases else f"models:/{name}/{version}",
        "run": opened.id,
        **steps_of(opened.folder),
        "tracking_uri": without_password(server.uri),
        "registry_uri": without_password(server.registry_uri or server.uri),
        "workspace": server.workspace,
    }


def copy_model(run: RunFolder, copy: RunFolder) -> None:
    """As much of a finished run's folder as it takes to load the model, with checksums even if the run has none."""
    files = checked_files(load_kind(run.record().entry), run)
    model_folder(copy).copy_from(files)
    seal_model(copy)
    withheld = Withheld.of(run) if run.store.exists(JOB_FILE) else Withheld({})
    copy.write_record(withheld.from_record(run.record()))
    if modules_of(run):
        copy.control.copy_from(run.control, [CODE_FILE])


def _model(run: Run, served: Served, scratch: Path) -> "Model":
    from raykiln.api.model_packages import packages_of
    from raykiln.tracking.registry import Model

    copy_model(run.folder, copy := RunFolder(Store(scratch / "run")))
    output = served.predict(served.example, **served.params)
    packages = packages_of(run.folder, served.extra, scratch)
    contents = [read_checksums(model_folder(copy)), run.record.code_digest, [each.name for each in packages.wheels]]
    return Model(
        digest=hashlib.sha256(json.dumps(contents, sort_keys=True).encode()).hexdigest(),
        example=(served.example, output, served.params),
        script=Path(__file__).with_name("registered_model.py"),
        artifacts={"run": str(copy.store)},
        wheels=packages.wheels,
        pins=packages.pins,
        tags={"raykiln.run_id": run.id, "raykiln.kind": run.kind},
    )

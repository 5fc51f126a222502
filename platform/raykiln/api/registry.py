"""Put a run's model in MLflow's registry."""

import importlib.metadata
import pkgutil
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import raykiln
from raykiln.api.jobs import log_notice
from raykiln.api.model_code import modules_of
from raykiln.api.models import checked_files, load_model
from raykiln.api.runs import Run, open_run
from raykiln.errors import InputError, ServiceError
from raykiln.kinds import Served, load_kind
from raykiln.launch.embedded import Embedded
from raykiln.launch.submission import Notify
from raykiln.launch.target import Target
from raykiln.runs.folder import CODE_FILE, RECORD_FILE, RunFolder
from raykiln.runs.storage import PathLike
from raykiln.runs.store import Store
from raykiln.runs.trained import model_folder, seal_model, step_words, steps_of
from raykiln.tracking.links import without_password, without_passwords


def register(
    run: Run | PathLike,
    name: str,
    *,
    aliases: Sequence[str] = (),
    storage: PathLike | None = None,
    notify: Notify = log_notice,
) -> dict[str, Any]:
    """Add a version to the model `name`, in the MLflow that tracked the run. The embedded one stays up."""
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

    target = Target.choose("local", opened.record.submission)
    if target.tracking_uri is None:
        Embedded().start(["mlflow"], keep=True, notify=notify)
    if opened.mirror.error or not opened.mirror.run_id:
        opened.sync()
    version = _add_version(opened, name, aliases, served, target.tracking())
    return {
        "name": name,
        "version": version,
        "aliases": aliases,
        "uri": f"models:/{name}@{aliases[0]}" if aliases else f"models:/{name}/{version}",
        "run": opened.id,
        **steps_of(opened.folder),
        "tracking_uri": without_password(target.tracking()),
    }


def copy_model(run: RunFolder, copy: RunFolder) -> None:
    """As much of a finished run's folder as it takes to load the model, with checksums even if the run has none."""
    files = checked_files(load_kind(run.record().entry), run)
    model_folder(copy).copy_from(files)
    seal_model(copy)
    copy.store.copy_from(run.store, [RECORD_FILE])
    if modules_of(run):
        copy.control.copy_from(run.control, [CODE_FILE])


def _add_version(run: Run, name: str, aliases: Sequence[str], served: Served, tracking_uri: str) -> int:
    from raykiln.tracking.registry import MlflowException, add_version

    extra = f"[{served.extra}]" if served.extra else ""
    requirements = [f"raykiln{extra}=={raykiln.__version__}", f"mlflow=={importlib.metadata.version('mlflow')}"]
    with tempfile.TemporaryDirectory(prefix="raykiln-register-") as scratch:
        copy = Path(scratch, "run")
        copy_model(run.folder, RunFolder(Store(copy)))
        output = served.predict(served.example, **served.params)
        script = Path(__file__).with_name("registered_model.py")
        tags = {"raykiln.run_id": run.id, "raykiln.kind": run.kind}
        try:
            return add_version(
                tracking_uri,
                run.mirror.run_id or "",
                name,
                aliases,
                tags,
                example=(served.example, output, served.params),
                script=script,
                artifacts={"run": str(copy)},
                requirements=requirements,
            )
        except MlflowException as error:
            cause = without_passwords(str(error))[:300]
            raise ServiceError(f"MLflow at {without_password(tracking_uri)} did not take the model: {cause}") from None

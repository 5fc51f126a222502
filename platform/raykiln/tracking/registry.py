"""The calls that add a version to MLflow's model registry."""

import contextlib
import logging
import shutil
import tempfile
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from raykiln.runs.folder import RunFolder
from raykiln.tracking.mirror import Mirror, sync_once
from raykiln.tracking.server import Fault, MlflowException, Server

_DIGEST_TAG = "raykiln.digest"


@dataclass(frozen=True)
class Model:
    digest: str
    """Of its weights and its code. Two models with one digest are the same."""
    example: tuple[Any, Any, Mapping[str, Any]]
    """An input, its output and the parameters."""
    script: Path
    """Defines the model."""
    artifacts: Mapping[str, str]
    wheels: Sequence[Path]
    pins: Sequence[str]
    tags: Mapping[str, str]


def tracked_id(server: Server, run: RunFolder, notify: Callable[[str], None]) -> str:
    """A version needs a run in MLflow, but not all of that run's metrics and artifacts."""
    if not _is_tracked(server, run) or run.mirror_state().error:
        error = sync_once(Mirror(run, server.uri), run, run.state())
        if error and not _is_tracked(server, run):
            raise Fault(error)
        if error:
            notify(f"warning: MLflow is behind the run folder: {error}")
    return run.mirror_state().run_id or ""


def _is_tracked(server: Server, folder: RunFolder) -> bool:
    """Raises `Deleted` for a run that is in MLflow's bin."""
    with server.client() as client:
        if run := server.find_run(client, folder.mirror_state().run_id):
            server.require_undeleted(client, run)
        return run is not None


def add_version(server: Server, run_id: str, name: str, aliases: Sequence[str], model: Model) -> tuple[int, bool]:
    """The number of the version that holds `model`, and whether it is new."""
    tags = {**model.tags, _DIGEST_TAG: model.digest}
    with server.client(seconds=120, retries=1) as client, quietly():
        versions = client.search_model_versions(f"name = '{name}'")
        same = [
            int(each.version)
            for each in versions
            if each.run_id == run_id and each.tags.get(_DIGEST_TAG) == model.digest
        ]
        if same:
            version = max(same)
        else:
            source = _upload(server, client, run_id, model)
            _create_name(client, name)
            version = int(client.create_model_version(name, source, run_id, tags=tags).version)
        for alias in aliases:
            client.set_registered_model_alias(name, alias, str(version))
    return version, not same


def _upload(server: Server, client: Any, run_id: str, model: Model) -> str:
    """Each model has a folder of its own, so that a later one changes no version that is in use."""
    import mlflow.pyfunc

    path = f"models/{model.digest[:12]}"
    with tempfile.TemporaryDirectory(prefix="raykiln-model-") as scratch:
        folder = Path(scratch, "model")
        mlflow.pyfunc.save_model(
            str(folder),
            python_model=str(model.script),
            artifacts=model.artifacts,
            signature=_signature(*model.example),
            # MLflow runs pip in the model's folder.
            pip_requirements=[*(f"wheels/{wheel.name}" for wheel in model.wheels), *model.pins],
        )
        (folder / "wheels").mkdir()
        for wheel in model.wheels:
            shutil.copy(wheel, folder / "wheels")
        client.log_artifacts(run_id, str(folder), path)
    # Another server refuses a path among artifacts that it does not keep.
    root = client.get_run(run_id).info.artifact_uri if server.is_its_own_registry else f"runs:/{run_id}"
    return f"{root}/{path}"


def _signature(example: Any, output: Any, params: Mapping[str, Any]) -> Any:
    import mlflow.models

    return mlflow.models.infer_signature(example, output, params or None) if params or example is not None else False


def _create_name(client: Any, name: str) -> None:
    try:
        client.create_registered_model(name)
    except MlflowException as error:
        if error.error_code != "RESOURCE_ALREADY_EXISTS":
            raise


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """MLflow's advice is for those who write a model's class."""
    logger = logging.getLogger("mlflow")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(record=True):
            yield
    finally:
        logger.setLevel(level)

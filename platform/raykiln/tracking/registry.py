"""The calls that add a version to MLflow's model registry."""

import logging
import os
import tempfile
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from raykiln.offline import silence_telemetry

silence_telemetry()
os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "1")
os.environ.setdefault("MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR", "false")
os.environ.setdefault("MLFLOW_UV_AUTO_DETECT", "false")

import mlflow  # noqa: E402
from mlflow.exceptions import MlflowException  # noqa: E402

__all__ = ["MlflowException", "add_version"]


def add_version(
    tracking_uri: str,
    run_id: str,
    name: str,
    aliases: Sequence[str],
    tags: Mapping[str, str],
    *,
    example: tuple[Any, Any, Mapping[str, Any]],
    script: Path,
    artifacts: Mapping[str, str],
    requirements: Sequence[str],
) -> int:
    """`example` is an input, its output and the parameters. `script` defines the model."""
    client = mlflow.MlflowClient(tracking_uri, tracking_uri)
    logging.getLogger("mlflow").setLevel(logging.ERROR)
    run = client.get_run(run_id)
    with tempfile.TemporaryDirectory(prefix="raykiln-model-") as scratch, warnings.catch_warnings(action="ignore"):
        folder, signature = (
            os.path.join(scratch, "model"),
            mlflow.models.infer_signature(*example[:2], example[2] or None),
        )
        mlflow.pyfunc.save_model(
            folder, python_model=str(script), artifacts=artifacts, signature=signature, pip_requirements=requirements
        )
        client.log_artifacts(run_id, folder, "model")
    try:
        client.create_registered_model(name)
    except MlflowException as error:
        if error.error_code != "RESOURCE_ALREADY_EXISTS":
            raise
    version = client.create_model_version(name, f"{run.info.artifact_uri}/model", run_id, tags=tags).version
    for alias in aliases:
        client.set_registered_model_alias(name, alias, version)
    return int(version)

"""What `doctor` asks of MLflow."""

import contextlib

from raykiln.spec.job import Job
from raykiln.tracking.server import Fault, Server

_NAME = "raykiln-doctor"


def try_reading(server: Server, *, registry: bool = False) -> Fault | None:
    try:
        with server.client() as client:
            (client.search_registered_models if registry else client.search_experiments)(max_results=1)
    except Fault as fault:
        return fault
    return None


def try_writing(server: Server) -> Fault | None:
    """Do what the mirror does for a job that names no experiment, in a run that is deleted again."""
    step = "a run"
    try:
        with server.client() as client:
            experiment = server.experiment_id(client, Job.model_fields["experiment"].default)
            run = client.create_run(experiment, run_name=_NAME).info
            try:
                step = "a metric"
                client.log_metric(run.run_id, _NAME, 1.0)
                step = "an artifact"
                client.log_text(run.run_id, "", f"{_NAME}.txt")
                _delete_artifact(server, run.artifact_uri)
            finally:
                # Jobs need no right to delete.
                with contextlib.suppress(Fault), server.client() as again:
                    again.set_terminated(run.run_id)
                    again.delete_run(run.run_id)
    except Fault as fault:
        return type(fault)(f"{step} was not written: {fault.cause}", fault.fix)
    return None


def _delete_artifact(server: Server, artifact_uri: str) -> None:
    """MLflow keeps a deleted run's artifacts."""
    from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

    with contextlib.suppress(Fault), server.client():
        get_artifact_repository(artifact_uri, tracking_uri=server.uri).delete_artifacts(f"{_NAME}.txt")
